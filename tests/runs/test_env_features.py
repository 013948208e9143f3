"""An environment's metrics, curriculum and arguments, through the commands of a stored run."""

import json
import shutil

import probes
import pytest
from commands import build_train_argv, read_checkpoint, read_metrics, start_process, wait_for_exit
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mosopi_jax as mosopi
from mosopi_jax.cli import main
from mosopi_jax.runs import sweep

ENV_NAME = f"{probes.__file__}:make_curriculum_env"
# An iteration is one episode of 8 steps in each of 4 environments, and a run has 10 iterations.
FLAGS = ["--env", ENV_NAME, "--steps", "320", "--stagger", "false", "--env-arg", "increment=2"]


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("curriculum")
    flags = "--seeds 2 --checkpoint-every 192 --tensorboard --env-arg label=null".split()
    assert main(build_train_argv("ppo", directory, *FLAGS, *flags)) == 0
    return directory


@pytest.fixture
def copied_directory(run_directory, tmp_path):
    return shutil.copytree(run_directory, tmp_path / "copy")


def assert_rows_follow_curriculum(rows):
    assert {row["step"] for row in rows} == set(range(32, 321, 32))
    for row in rows:
        iteration = row["step"] // 32 - 1
        expected = {
            "env/level": 8 * 2 * iteration,
            "env/progress": 8 * iteration / 10,
            "env/reward/constant": 16,
            "env/success": 1,
            "eval/level": 0,
            "eval/progress": 8,
            "eval/reward/constant": 16,
            "eval/success": 1,
        }
        assert {name: row[name] for name in row if "/" in name} == pytest.approx(expected)


def test_metrics_follow_curriculum_in_training_only(run_directory):
    assert_rows_follow_curriculum(read_metrics(run_directory))


@pytest.mark.slow
def test_metrics_are_summed_across_devices(tmp_path):
    wait_for_exit(start_process(*build_train_argv("ppo", tmp_path, *FLAGS), devices=2))
    assert_rows_follow_curriculum(read_metrics(tmp_path))


@pytest.mark.slow
def test_metrics_reach_tensorboard_and_plot(run_directory, tmp_path):
    expected = list(range(0, 160, 16))
    events = EventAccumulator(str(run_directory / "tensorboard" / "run1")).Reload()
    assert [event.value for event in events.Scalars("env/level")] == expected
    panels = mosopi.plot(run_directory, tmp_path / "level.svg", metric="env/level")
    assert panels[ENV_NAME]["ppo"].centre.tolist() == expected


def test_resume_restores_curriculum_progress_and_arguments(run_directory, copied_directory):
    shutil.rmtree(copied_directory / "checkpoints" / "320")
    callback_rows = []
    mosopi.resume(copied_directory, callback=callback_rows.append, progress=False)
    assert callback_rows[0]["env/level"] == 8 * 2 * 6
    assert read_metrics(copied_directory) == read_metrics(run_directory)
    probes.assert_trees_close(
        read_checkpoint(copied_directory)[1][1], read_checkpoint(run_directory)[1][1]
    )


@pytest.mark.slow
def test_resume_stores_new_arguments_and_load_metrics_labels_them(run_directory, copied_directory):
    assert main(["resume", str(copied_directory), "--steps=352", "--env-arg", "Increment=3"]) == 0
    assert read_metrics(copied_directory)[-1]["env/reward/constant"] == 24
    config = json.loads((copied_directory / "config.json").read_text())
    assert config["env_args"] == {"increment": 3, "label": None}
    assert (
        len({row["env_args"] for row in mosopi.load_metrics(run_directory, copied_directory)}) == 2
    )


class ExtraMetricEnv(probes.CurriculumEnv):
    def step(self, state, action, key):
        state, outcome = super().step(state, action, key)
        metrics = outcome.metrics | {"steps": 1}
        return state, mosopi.Outcome(outcome.observation, outcome.reward, metrics=metrics)


@pytest.mark.slow
def test_metric_added_before_resume_omits_episodes_in_progress(copied_directory):
    env = ExtraMetricEnv(episode_length=8)
    rows = mosopi.resume(copied_directory, steps=384, env=env, progress=False).runs[0].metrics
    assert [row.get("env/steps") for row in rows[-2:]] == [None, 8]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], 16),
        (["--env-arg", "increment=0.5"], 4),
        (["--env", "probes:make_curriculum_env"], 16),
        (["--env", "probes:CurriculumEnv"], 8),
    ],
)
def test_eval_reports_metrics_under_stored_or_given_arguments(
    run_directory, capsys, flags, expected
):
    assert main(["eval", str(run_directory), "--json", *flags]) == 0
    report = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (report["eval/reward/constant"], report["eval/undefined"]) == (expected, None)


def test_eval_prints_metrics(run_directory, capsys):
    assert main(["eval", str(run_directory)]) == 0
    assert "\n  eval/success: 1\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], {"increment": 2, "label": None}),
        (["--env-arg", "label=a:b"], {"increment": 2, "label": "a:b"}),
        (["--env", "probes:make_curriculum_env"], {"increment": 2, "label": None}),
        (["--env", "probes:make_target_tracking_env"], {}),
    ],
)
def test_flags_merge_over_arguments_of_config_file(
    run_directory, monkeypatch, tmp_path, flags, expected
):
    def exit_with_arguments(algo, env, **_):
        raise SystemExit(env.make_arguments)

    monkeypatch.setattr(sweep, "sweep", exit_with_arguments)
    with pytest.raises(SystemExit) as raised:
        main(["train", "--config", str(run_directory), "--out", str(tmp_path), *flags])
    assert raised.value.code == expected


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("increment", "--env-arg takes NAME=VALUE; got 'increment'"),
        ("increment=fast", "increment must be a number; got 'fast'"),
        ("episode-length=5", "set it with --episode-length"),
    ],
)
def test_invalid_env_arg_exits_before_creating_directory(tmp_path, capsys, argument, message):
    assert main(build_train_argv("ppo", tmp_path / "run", *FLAGS, "--env-arg", argument)) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_built_in_task_keeps_arguments_in_render_and_export(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = "--env Hopper-v5 --episode-length 3 --steps 32 --env-arg healthy_reward=1000"
    flags += " --env-arg exclude_current_positions_from_observation=false"
    assert main(build_train_argv("ppo", "run", *flags.split())) == 0
    assert read_metrics("run")[-1]["eval_return"] == pytest.approx(3000, abs=1)
    assert main(["export", "run", "--out", "new/policy.onnx"]) == 0
    assert mosopi.load_policy("run").observation_normaliser.space.shape == (12,)
    render_argv = ["render", "run", "--out", "video.gif", "--size", "32x32", "--seconds", "0.01"]
    assert main([*render_argv, "--camera", "track", "--env-arg", "healthy_reward=2"]) == 0
    assert main([*render_argv, "--camera", "missing"]) == 2
    assert "unknown camera 'missing'" in capsys.readouterr().err
    assert main([*render_argv, "--env-arg", "exclude_current_positions_from_observation=1"]) == 2
    assert "its observations were" in capsys.readouterr().err
