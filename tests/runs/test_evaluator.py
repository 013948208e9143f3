"""Evaluation on the host, with a CPU in the role of the accelerator."""

import threading

import jax
import pytest
from commands import read_checkpoint, read_metrics
from probes import assert_trees_close, make_small_algorithm

import mosopi_jax as mosopi
from mosopi_jax.runs.execution import evaluator
from mosopi_jax.runs.execution.batch import RunBatch
from mosopi_jax.training.scoring import evaluate_policy


@pytest.mark.slow
def test_host_evaluation_overlaps_training_and_changes_no_result(
    trace_for_accelerator, monkeypatch, tmp_path
):
    env = mosopi.make("garnet:20x4", episode_length=10)
    options = {"steps": 640, "seeds": 2, "eval_every": 320, "progress": False}
    trace_for_accelerator()
    with monkeypatch.context() as patch:
        patch.setattr(evaluator, "MAX_HOST_EPISODES", 0)
        mosopi.sweep(make_small_algorithm("ppo", env), env, out=tmp_path / "device", **options)

    compute_metrics, train_until = evaluator.Evaluator._compute_metrics, RunBatch.train_until
    has_trained_further = threading.Event()

    def train_and_notify(batch, stop_iteration):
        train_until(batch, stop_iteration)
        if stop_iteration >= 15:  # the first evaluation starts at iteration 10
            has_trained_further.set()

    def compute_metrics_after_training(*arguments):
        assert has_trained_further.wait(timeout=60)
        return compute_metrics(*arguments)

    monkeypatch.setattr(RunBatch, "train_until", train_and_notify)
    monkeypatch.setattr(evaluator.Evaluator, "_compute_metrics", compute_metrics_after_training)
    mosopi.sweep(make_small_algorithm("ppo", env), env, out=tmp_path / "host", **options)
    for row, expected in zip(
        read_metrics(tmp_path / "host"), read_metrics(tmp_path / "device"), strict=True
    ):
        assert row == pytest.approx(expected, abs=1e-5)
    assert_trees_close(
        read_checkpoint(tmp_path / "host"), read_checkpoint(tmp_path / "device"), 1e-5
    )


def test_host_env_uses_native_engine_with_training_solver_options(monkeypatch):
    env = mosopi.make("Humanoid-v5+mass=0.5..2", engine="mjx", episode_length=7)
    assert evaluator.select_host_env(env, 10) is None
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    host_env = evaluator.select_host_env(env, 10)
    assert (host_env.engine, host_env.episode_length) == ("native", 7)
    assert host_env.randomisation_ranges == env.randomisation_ranges
    assert host_env._engine.model.mj.opt.iterations == 8 != env.model.opt.iterations
    assert host_env.to_host()._engine is host_env._engine
    assert evaluator.select_host_env(env, evaluator.MAX_HOST_EPISODES + 1) is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["InvertedPendulum-v5", "playground:CartpoleBalance"])
def test_default_gpu_run_trains_on_warp_and_evaluates_on_native(name, trace_for_accelerator):
    pytest.importorskip("mujoco_playground")
    trace_for_accelerator()
    env = mosopi.make(name, episode_length=30)
    [run] = mosopi.sweep(make_small_algorithm("moppo", env), env, steps=320, progress=False).runs
    assert (env.engine, env.to_host().engine) == ("warp", "native")
    warp_returns = evaluate_policy(run.policy, env, jax.random.key(0), 50).episode_return
    assert run.eval_return == pytest.approx(
        float(warp_returns.mean()), abs=1.5 * float(warp_returns.std())
    )
