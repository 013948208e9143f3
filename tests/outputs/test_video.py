import imageio.v2 as imageio
import jax
import numpy as np
import pytest
from commands import start_process, wait_for_exit
from probes import TargetTrackingEnv, make_small_algorithm

import mosopi_jax as mosopi
from mosopi_jax.cli import main
from mosopi_jax.outputs import renderer


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    env = mosopi.make("HalfCheetah-v5", engine="native", episode_length=20)  # one second
    output_directory = tmp_path_factory.mktemp("video")
    mosopi.sweep(
        make_small_algorithm("ppo", env, greedy__learning_rate=0.1),
        env,
        steps=64,
        out=output_directory,
    )
    return output_directory


def test_render_writes_real_time_mp4_without_display(run_directory, tmp_path, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    _, stderr = wait_for_exit(
        start_process("render", run_directory, "--out", tmp_path / "video.mp4", "--size", "90x60")
    )
    monkeypatch.setenv("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")  # avoid forking this process
    frames = np.array(imageio.mimread(tmp_path / "video.mp4"), float)
    assert stderr == ""
    assert frames.shape == (25, 60, 90, 3)
    assert frames[0].std() > 10
    assert abs(frames[-1] - frames[0]).mean() > 1


def test_render_truncates_gif_at_requested_seconds(run_directory, tmp_path):
    mosopi.render(run_directory, tmp_path / "video.GIF", seconds=0.4, size=(64, 48))
    with imageio.get_reader(tmp_path / "video.GIF") as reader:
        assert reader.get_data(0).shape[:2] == (48, 64)
        assert sum(reader.get_meta_data(i)["duration"] for i in range(len(reader))) == 400


@pytest.mark.slow
def test_render_in_gymnasium_needs_no_display(run_directory, tmp_path, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.chdir(tmp_path)  # MuJoCo logs its warnings to a file there
    flags = "--env", "gymnasium:HalfCheetah-v5", "--seconds", "0.2"
    wait_for_exit(start_process("render", run_directory, "--out", "video.gif", *flags))
    frames = np.array(imageio.mimread("video.gif"), float)
    assert frames.shape[1:3] == (480, 480) and frames[0].std() > 10
    assert abs(frames[-1] - frames[0]).mean() > 0


def test_render_error_names_package_when_opengl_is_missing(
    run_directory, tmp_path, monkeypatch, capsys
):
    def raise_loader_error():
        raise AttributeError("'NoneType' object has no attribute 'glGetError'")

    monkeypatch.setattr(renderer, "_get_gl_context_class", raise_loader_error)
    assert main(["render", str(run_directory), "--out", str(tmp_path / "video.mp4")]) == 1
    assert "libegl1" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "481x360"}, "two even integers"),
        ({"seconds": 0}, "above 0"),
        ({"camera": "side"}, "unknown camera 'side'; choose from track, follow"),
        ({"camera": 1}, "unknown camera '1'"),
        ({"camera": 0.5}, "camera must be a name or an index"),
        ({"env": TargetTrackingEnv()}, "no MuJoCo model"),
        (
            {"env": mosopi.make("HalfCheetah-v5"), "size": "4096x4096"},
            "at most 1,000,000,000 pixels",
        ),
        ({"env": mosopi.make("Hopper-v5")}, "does not fit"),
    ],
)
def test_render_rejects_invalid_arguments(run_directory, tmp_path, options, message):
    with pytest.raises(mosopi.InputError, match=message):
        mosopi.render(run_directory, tmp_path / "video.gif", **options)


@pytest.mark.parametrize("name", ["brax:inverted_pendulum:spring", "playground:CartpoleBalance"])
@pytest.mark.slow
def test_scene_pose_matches_observation_in_third_party_environment(name):
    if name.startswith("playground"):
        pytest.importorskip("mujoco_playground")
    env, key = mosopi.make(name), jax.random.key(0)
    state, outcome = env.step(env.reset(key)[0], np.ones(1, "float32"), key)
    qpos = env.scene.pose(state)["qpos"]
    assert qpos.shape == (env.scene.model.nq,)
    assert qpos[0] == pytest.approx(outcome.observation[0]) != 0
