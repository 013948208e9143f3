"""Training from a dataset: through `init`, `sweep` and the command, and from another run."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import read_checkpoint, read_metrics
from probes import TargetTrackingEnv, assert_trees_close, get_small_overrides, make_small_algorithm

import mosopi_jax as mosopi
from mosopi_jax.cli import main

COMBINATION = np.random.default_rng(0).integers(0, 4, 10)
ENV = TargetTrackingEnv(termination_step=4.0)


class CombinationLockEnv(mosopi.Environment):
    """Rewards ten correct actions, which chance finds once in a million episodes.

    A wrong action leads to an absorbing state. A termination would reveal the correct actions.
    """

    action_space = mosopi.Discrete(4)
    observation_space = mosopi.Discrete(len(COMBINATION) + 1)

    def reset(self, key):
        return jnp.zeros((), int), jnp.zeros((), int)

    def step(self, state, action, key):
        length = len(COMBINATION)
        is_correct = (state < length) & (action == jnp.asarray(COMBINATION)[state])
        is_open = is_correct & (state + 1 == length)
        next_state = jnp.where(is_correct, state + 1, length)
        return next_state, mosopi.Outcome(next_state, is_open, terminated=is_open)


def make_lock_env():
    return CombinationLockEnv(episode_length=len(COMBINATION))


def make_tracking_arrays(step_count=70):
    """Return episodes of seven steps, whose rewards are above any that the environment pays."""
    generator = np.random.default_rng(0)
    observations = generator.normal([5, -3, 0], [1, 2, 3], (step_count + 1, 3))
    return {
        "observations": observations[:-1],
        "actions": generator.uniform(-0.4, 2, step_count),
        "rewards": 100.0 + np.arange(step_count),
        "next_observations": observations[1:],
        "terminals": np.arange(step_count) % 7 == 6,
    }


@pytest.mark.parametrize(
    ("preset", "overrides", "options", "message"),
    [
        ("ppo", {}, {}, "a dataset needs a replay buffer"),
        ("moppo", {"evaluation__estimator": "retrace"}, {}, "the dataset has no log_probs"),
        ("moppo", {"source__capacity": 64}, {}, "has 70 steps, and the replay buffer holds 64"),
        ("moppo", {}, {"grid": {"source.capacity": [512, 32]}}, "raise source.capacity"),
        ("moppo", {}, {"dataset": None, "dataset_run": 0}, "dataset_run needs dataset"),
    ],
)
def test_unusable_dataset_is_refused_before_compiling(
    preset, overrides, options, message, tmp_path, compiled
):
    algo = make_small_algorithm(preset, ENV, **overrides)
    options = {"dataset": make_tracking_arrays()} | options
    with pytest.raises(mosopi.InputError, match=message):
        mosopi.sweep(algo, ENV, out=tmp_path / "run", **options)
    assert not any("runs" in name for name in compiled)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_init_merges_dataset_into_statistics_and_recurrent_buffer():
    arrays = make_tracking_arrays()
    algo = make_small_algorithm("moppo", ENV, policy__network="gru")
    dataset = mosopi.load_dataset(arrays, ENV)
    state = jax.device_get(mosopi.init(algo, ENV, jax.random.key(0), 100, dataset=dataset))

    moments = state.observation_normaliser.features.moments
    assert moments.count == 70
    np.testing.assert_allclose(moments.mean, arrays["observations"].mean(0), rtol=1e-4)
    np.testing.assert_allclose(moments.variance, arrays["observations"].var(0), rtol=1e-4)
    discounts = np.tril(algo.gamma ** (np.arange(7.0)[:, None] - np.arange(7)))
    returns = arrays["rewards"].reshape(-1, 7) @ discounts.T
    assert state.return_statistics.moments.mean == pytest.approx(returns.mean())
    assert not state.return_statistics.discounted_return.any()

    buffer = state.replay_buffer
    assert buffer.reward.T[buffer.valid.T].tolist() == arrays["rewards"].tolist()
    np.testing.assert_allclose(np.tanh(buffer.action), buffer.normalised_action, atol=1e-5)
    assert not buffer.hidden_states["policy"].any()


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["moppo", "dqn"])
def test_demonstrations_solve_a_task_before_exploration_does(preset, tmp_path):
    positions = np.tile(np.arange(len(COMBINATION)), 200)
    is_last = positions == len(COMBINATION) - 1
    np.savez(
        tmp_path / "lock.npz",
        observations=positions,
        actions=COMBINATION[positions],
        rewards=is_last,
        terminals=is_last,
        timeouts=np.zeros_like(is_last),
    )
    overrides = get_small_overrides("moppo") | {"gamma": 0.9, "source.capacity": 20_000}
    argv = ["train", preset, "--env", f"{__file__}:make_lock_env", "--steps", "6400"]
    argv += [f"--{path}={value}" for path, value in overrides.items()]
    assert main([*argv, f"--out={tmp_path}/with", f"--dataset={tmp_path}/lock.npz"]) == 0
    assert main([*argv, f"--out={tmp_path}/without"]) == 0
    assert read_metrics(tmp_path / "without")[-1]["eval_return"] == 0
    final_row = read_metrics(tmp_path / "with")[-1]
    assert final_row["eval_return"] == 1
    if preset == "dqn":
        assert final_row["value_estimate"] == pytest.approx(0.9**9, abs=0.05)


@pytest.mark.slow
def test_resume_needs_no_file_and_buffer_serves_as_dataset(tmp_path):
    arrays, path = make_tracking_arrays(), tmp_path / "data.npz"
    np.savez(path, **arrays)
    algo = make_small_algorithm("moppo", ENV)
    options = {"seeds": 2, "horizon": 640, "eval_every": 320, "dataset": path, "progress": False}
    mosopi.sweep(algo, ENV, steps=640, out=tmp_path / "whole", **options)
    mosopi.sweep(algo, ENV, steps=320, out=tmp_path / "staged", **options)
    assert json.loads((tmp_path / "whole/config.json").read_text())["dataset"] == str(path)
    path.unlink()

    # After 320 steps the buffer of 512 holds the dataset too, and after 640 it does not.
    with pytest.raises(mosopi.InputError, match="2 runs; choose one with --dataset-run"):
        mosopi.load_dataset(tmp_path / "staged", ENV)
    mixed = mosopi.load_dataset(tmp_path / "staged", ENV, run=1)
    assert (mixed.step_count, mixed.log_probs) == (390, None)
    np.testing.assert_allclose(mixed.actions[mixed.rewards > 1, 0], arrays["actions"], atol=1e-6)
    assert mixed.timeouts[mixed.rewards == 117].all()  # the first environment's share ends there
    own = mosopi.load_dataset(tmp_path / "whole", ENV, run=1)
    assert own.step_count == len(own.log_probs) == 512
    expected_rewards = 1 - (own.actions[:, 0] - own.observations[:, 0]) ** 2
    np.testing.assert_allclose(own.rewards, expected_rewards, atol=1e-5)
    np.testing.assert_array_equal(own.terminals, own.next_observations[:, 1] == 4)
    assert own.timeouts.sum() <= algo.num_envs

    shutil.copytree(tmp_path / "staged", tmp_path / "killed", ignore=lambda *_: ["checkpoints"])
    (tmp_path / "staged/dataset.npz").unlink()
    for name in ("staged", "killed"):
        mosopi.resume(tmp_path / name, env=ENV, steps=640, progress=False)
        assert_trees_close(*(read_checkpoint(tmp_path / x)[1][0] for x in (name, "whole")))

    algo = mosopi.configure(algo, {"evaluation.estimator": "retrace", "num_envs": 2})
    options = {"dataset": tmp_path / "whole", "dataset_run": 1, "progress": False}
    [run] = mosopi.sweep(algo, ENV, steps=640, **options).runs
    assert run.eval_return > 3.8
