"""Robot models, downloaded from a local Git repository that replaces MuJoCo Menagerie."""

import concurrent.futures
import re
import subprocess
from pathlib import Path

import pytest

from mosopi_jax.envs import make
from mosopi_jax.envs.adapters import import_adapter, menagerie
from mosopi_jax.errors import InputError

ROBOTS = ("unitree_go1", "franka_emika_panda", "robotiq_2f85_v4")


@pytest.fixture
def commit(tmp_path, monkeypatch):
    """The first of two commits of the repository. The cache starts empty."""
    repository = tmp_path / "repository"

    def run_git(*arguments):
        command = ["git", "-C", repository, "-c", "user.name=a", "-c", "user.email=a@b", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    for robot in ROBOTS:
        (repository / robot / "assets").mkdir(parents=True)
    run_git("init")
    run_git("config", "uploadpack.allowFilter", "true")
    for content in ("pinned", "later"):
        for robot in ROBOTS:
            (repository / robot / "assets" / "mesh.stl").write_text(f"{content} {robot}")
        run_git("add", ".")
        run_git("commit", "-m", content)
    monkeypatch.setattr(menagerie, "REPOSITORY_URL", repository.as_uri())
    monkeypatch.setattr(menagerie.platformdirs, "user_cache_path", lambda _: tmp_path / "cache")
    return run_git("rev-parse", "HEAD~")


@pytest.fixture
def robots(commit, tmp_path, monkeypatch):
    """The module `playground_robots`, where Playground has no clone of its own."""
    pytest.importorskip("mujoco_playground")
    mjx_env = import_adapter("playground").playground_internals.mjx_env
    from mosopi_jax.envs.adapters import playground_robots

    monkeypatch.setattr(mjx_env, "MENAGERIE_PATH", tmp_path / "playground_clone")
    monkeypatch.setattr(mjx_env, "_clone_with_progress", lambda *_: pytest.fail("a full clone"))
    monkeypatch.setattr(playground_robots, "MENAGERIE_COMMIT", commit)
    monkeypatch.delenv("MENAGERIE_ROOT", raising=False)
    return playground_robots


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_concurrent_downloads_store_one_robot_at_pinned_commit(commit, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "other_repository"))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(menagerie.download_robot, ["unitree_go1"] * 3, [commit] * 3))
    cache_directory = menagerie.get_cache_directory(commit)
    assert list_names(cache_directory) == ["unitree_go1"]
    assert (cache_directory / "unitree_go1/assets/mesh.stl").read_text() == "pinned unitree_go1"
    assert not (tmp_path / "other_repository").exists()


@pytest.mark.parametrize("missing", ["repository", "git"])
def test_failed_download_names_remedy_and_leaves_nothing(commit, tmp_path, monkeypatch, missing):
    menagerie.download_robot("unitree_go1", commit)
    if missing == "git":
        monkeypatch.setenv("PATH", str(tmp_path))
    else:
        (tmp_path / "repository").rename(tmp_path / "moved")
    menagerie.download_robot("unitree_go1", commit)  # cached
    with pytest.raises(InputError, match=r"franka_emika_panda \(.*git.*set MENAGERIE_ROOT"):
        menagerie.download_robot("franka_emika_panda", commit)
    assert list_names(menagerie.get_cache_directory(commit)) == ["unitree_go1"]


def test_make_downloads_robots_of_task_and_loads_from_them(robots, commit):
    cache_directory = menagerie.get_cache_directory(commit)
    with pytest.raises(InputError, match="argument 'no_such_key'"):
        make("playground:PandaRobotiqPushCube", no_such_key=1)
    assert not cache_directory.exists()
    with pytest.raises(InputError, match=f"robot models in {re.escape(str(cache_directory))}"):
        make("playground:PandaRobotiqPushCube")  # the repository's files are not a model
    assert list_names(cache_directory) == ["franka_emika_panda", "robotiq_2f85_v4"]
    assert robots.playground_internals.get_menagerie_directory() == cache_directory


def test_menagerie_root_precedes_playground_clone_which_precedes_cache(
    robots, tmp_path, monkeypatch
):
    for name in ("playground_clone", "root"):
        (tmp_path / name / "unitree_go1").mkdir(parents=True)
    assert robots.provide_robots("Go1Getup") == tmp_path / "playground_clone"
    monkeypatch.setenv("MENAGERIE_ROOT", str(tmp_path / "root"))
    assert robots.provide_robots("Go1Getup") == tmp_path / "root"
    with pytest.raises(InputError, match=r"franka_emika_panda, which does not exist\. Unset"):
        robots.provide_robots("PandaPickCube")
    assert not (tmp_path / "cache").exists()


def test_robots_are_listed_for_exactly_the_tasks_that_read_menagerie(robots):
    playground = pytest.importorskip("mujoco_playground")
    source_paths = Path(playground.__file__).parent.rglob("*.py")
    source = "".join(path.read_text() for path in source_paths)
    for name in playground.registry.ALL_ENVS:
        assert bool(robots.list_robots(name)) == (name not in playground.dm_control_suite.ALL_ENVS)
        assert all(f'"{robot}"' in source for robot in robots.list_robots(name))
