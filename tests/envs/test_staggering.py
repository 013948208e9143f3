"""Staggered episodes, and the reset cache behind them."""

import jax
import numpy as np
import pytest
from probes import ConstantRewardEnv, TargetTrackingEnv, make_small_algorithm

import mosopi_jax as mosopi
from mosopi_jax.training.rollout import collect_rollout

RESET_CALLS = []


class ResetCountingEnv(ConstantRewardEnv):
    """Records each batched call of `reset`."""

    def reset(self, key):
        state, _ = super().reset(key)
        state = jax.pure_callback(
            lambda x: RESET_CALLS.append(1) or x, state, state, vmap_method="broadcast_all"
        )
        return state, state

    def step(self, state, action, key):
        return ConstantRewardEnv().step(state, action, key)


def collect_staggered_rollout(env, env_count, rollout_length, **overrides):
    algo = make_small_algorithm(
        "ppo", env, num_envs=env_count, rollout_length=rollout_length, stagger=True, **overrides
    )
    state = mosopi.init(algo, env, jax.random.key(0), steps=1)
    arguments = algo, env, state.policy, state.rollout_state, 0.0, jax.random.key(1)
    return jax.device_get(jax.jit(collect_rollout)(*arguments, algo.compute_time_limit(0.0)))


def test_initial_time_limit_truncates_staggered_episodes():
    rollout_state, transitions, episode_metrics = collect_staggered_rollout(
        ConstantRewardEnv(episode_length=50), env_count=8, rollout_length=12, initial_time_limit=4
    )
    assert np.bincount(rollout_state.envs.episode.step_count).tolist() == [2] * 4
    assert not transitions.terminated.any()
    assert episode_metrics["train_return"].reduce() == 4


def test_initial_time_limit_grows_tenfold_and_ends_at_half_of_the_run():
    algo = mosopi.Algorithm(initial_time_limit=100)
    limits = algo.compute_time_limit(np.array([0, 0.25, 0.4999, 0.5, 1]))
    np.testing.assert_allclose(limits, [100, 316.2, 1000, np.inf, np.inf], rtol=1e-3)


def test_staggering_spreads_step_counts_without_terminating_or_logging_episodes():
    RESET_CALLS.clear()
    rollout_state, transitions, episode_metrics = collect_staggered_rollout(
        ResetCountingEnv(episode_length=10), env_count=20, rollout_length=30
    )
    assert np.bincount(rollout_state.envs.episode.step_count).tolist() == [2] * 10
    assert (transitions.done.sum(1) == 2).all()
    assert not transitions.terminated.any()
    assert episode_metrics["episodes"].reduce() == 2 * 20 + 2
    assert episode_metrics["train_return"].total == 10 * episode_metrics["episodes"].total
    assert len(RESET_CALLS) == 1 + 3  # the initial reset, and one per episode_length steps


@pytest.mark.parametrize(
    "env",
    [
        TargetTrackingEnv(episode_length=7),
        TargetTrackingEnv(termination_step=1),
        TargetTrackingEnv(termination_step=3),
    ],
)
def test_reset_cache_never_reuses_an_initial_state(env):
    _, transitions, _ = collect_staggered_rollout(env, env_count=8, rollout_length=40)
    goals, step_counts = transitions.observation[..., 0], transitions.observation[..., 1]
    np.testing.assert_array_equal(step_counts[1:] == 0, transitions.done[:-1])
    assert len(np.unique(goals[step_counts == 0])) == (step_counts == 0).sum() > 40
