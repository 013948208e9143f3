"""Training, resuming, evaluating, exporting and rendering on Gymnasium environments."""

import json
import os
import signal
import time

import gymnasium_probes
import imageio.v2 as imageio
import jax
import numpy as np
import pytest
from commands import (
    build_train_argv,
    read_checkpoint,
    read_metrics,
    start_process,
    wait_for_exit,
)
from gymnasium_probes import CheckedEnv, ImageTargetEnv, MaskedCueEnv
from probes import assert_trees_close, make_small_algorithm

import mosopi_jax as mosopi
from mosopi_jax.cli import main

pytestmark = pytest.mark.slow

MASKED_CUE_ENV = f"{gymnasium_probes.__file__}:make_masked_cue_env"
CHECKED_ENV = f"{gymnasium_probes.__file__}:make_checked_env"


@pytest.fixture(scope="module", params=["ppo", "moppo"])
def run_directory(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("gymnasium") / "run"
    assert main(build_train_argv(request.param, directory, "--env", MASKED_CUE_ENV)) == 0
    return directory


def test_eval_reports_the_optimal_return(run_directory, capsys):
    assert main(["eval", str(run_directory), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_return"] == 5


def test_loaded_and_exported_policies_take_raw_observations(run_directory, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    mosopi.export(run_directory, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    policy, env = mosopi.load_policy(run_directory), MaskedCueEnv()
    for seed in range(10):
        observation, info = env.reset(seed=seed)
        inputs = {
            "action_mask": np.array([info["action_mask"]], bool),
            "cue.0": np.array([observation["cue"][0]], "int32"),
            "cue.1": np.array([observation["cue"][1]], "int32"),
            "noise.bits": np.array([observation["noise"]["bits"]], bool),
            "noise.matrix": np.array([observation["noise"]["matrix"]], "float32"),
        }
        assert policy(observation | info) == session.run(None, inputs)[0][0] == env.cue


@pytest.mark.parametrize(("size", "shape"), [(None, (22, 30)), ("32x16", (16, 32))])
def test_render_writes_the_environment_frames_in_real_time(run_directory, tmp_path, size, shape):
    assert mosopi.render(run_directory, tmp_path / "video.mp4", size=size) == 5
    frames = np.array(imageio.mimread(tmp_path / "video.mp4"), float)
    assert frames.shape[1:3] == shape
    expected_steps = np.round(np.arange(24) / 5)  # 5 steps and 25 frames a second
    np.testing.assert_allclose(frames.mean((1, 2, 3)), 50 * expected_steps, atol=4)
    with pytest.raises(mosopi.InputError, match="selects its own camera"):
        mosopi.render(run_directory, tmp_path / "video.mp4", camera=0)


def test_resume_starts_new_episodes_and_keeps_the_learner(run_directory, capsys):
    _, (old_arrays, _) = read_checkpoint(run_directory)
    assert main(["resume", str(run_directory), "--steps", "1632"]) == 0
    assert "with new episodes" in capsys.readouterr().out
    step, (arrays, _) = read_checkpoint(run_directory)
    rows = read_metrics(run_directory)
    assert (step, rows[-1]["eval_return"]) == (1632, 5)
    assert not any(row["blow_ups"] for row in rows)
    # Of the iteration's 8 steps, one is discarded and 5 complete an episode.
    assert arrays["state.rollout_state.envs.episode.step_count"].tolist() == [[2] * 4]
    if (valid := arrays.get("state.replay_buffer.valid")) is not None:
        assert (~valid[0]).sum(0).tolist() == [1] * 4
        rewards, old_rewards = (x["state.replay_buffer.reward"][0] for x in (arrays, old_arrays))
        assert (rewards != old_rewards).any(1).sum() <= 8


@pytest.mark.parametrize("terminates", [False, True])
def test_critic_bootstraps_after_truncation_only(terminates):
    """The step count is hidden, so a termination has probability 1/5: v = 1 / (1 - 0.9 * 0.8)."""
    env = mosopi.make(CheckedEnv, terminates=terminates)
    algo = make_small_algorithm("ppo", env, gamma=0.9, evaluation__estimator="one_step")
    with env.manage_instances() as env:
        state, _ = mosopi.train(algo, env, jax.random.key(0), 8000)
        metrics = mosopi.evaluate(algo, env, state, jax.random.key(1))
    expected_value = 1 / (1 - 0.9 * (0.8 if terminates else 1))
    assert metrics["value_estimate"] == pytest.approx(expected_value, rel=0.05)


def test_sweep_trains_runs_in_turn_and_each_equals_the_run_alone():
    instances = []

    def create():
        instances.append(ImageTargetEnv())
        return instances[-1]

    env = mosopi.make(create)
    algo = make_small_algorithm("ppo", env, policy__network="mlp", critic__network="mlp")
    runs = mosopi.sweep(algo, env, steps=6400, seeds=2, eval_episodes=4).runs
    assert all(run.eval_return > 4.7 for run in runs)
    # A probe, and then each run's training and evaluation instances.
    expected_step_counts = [1] + 2 * (4 * [1600] + 4 * [50])
    assert [instance.total_step_count for instance in instances] == expected_step_counts
    assert all(instance.is_closed for instance in instances)
    assert len({instance.seeds[0] for instance in instances}) == len(instances)
    (alone,) = mosopi.sweep(algo, env, steps=6400, seed=1, eval_episodes=4).runs
    assert_trees_close(alone.policy, runs[1].policy)


def test_exception_is_one_line_and_leaves_the_last_checkpoint(tmp_path):
    flags = "--env", CHECKED_ENV, "--env-arg", "failing_step=250", "--checkpoint-every", "320"
    process = start_process(*build_train_argv("ppo", tmp_path, *flags, "--seeds=2"), devices=2)
    _, stderr = wait_for_exit(process, expected_status=2)
    assert stderr.startswith("mosopi: step failed at gymnasium_probes.py:")
    assert stderr.count("\n") == 1
    assert read_checkpoint(tmp_path)[0] == 960


def test_async_engine_equals_sync_and_survives_interrupt(tmp_path):
    flags = "--env", MASKED_CUE_ENV, "--eval-episodes=1", "--horizon=1600"
    argv = build_train_argv("ppo", tmp_path / "async", *flags, "--engine=async", "--steps=1e7")
    process = start_process(*argv, start_new_session=True)
    metrics_path = tmp_path / "async" / "metrics.jsonl"
    while not (metrics_path.exists() and metrics_path.read_text().count("\n") > 20):
        assert process.poll() is None, process.communicate()
        time.sleep(0.2)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal sends it
    stdout, stderr = wait_for_exit(process, expected_status=130)
    assert "Saved at step" in stdout and not stderr
    wait_for_exit(start_process(*build_train_argv("ppo", tmp_path / "sync", *flags)))
    assert read_metrics(tmp_path / "async")[:20] == read_metrics(tmp_path / "sync")[:20]


def test_ppo_solves_cartpole():
    env = mosopi.make("gymnasium:CartPole-v1")
    result = mosopi.sweep(mosopi.presets.ppo(env), env, steps=100_000, eval_every=100_000)
    assert result.runs[0].eval_return >= 475  # Gymnasium's reward threshold
