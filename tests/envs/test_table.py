"""Tabular MDPs as environments, against Gymnasium's transition tables."""

import collections

import gymnasium
import jax
import numpy as np
import pytest

from mosopi_jax.envs.table import TableEnvironment, make_table_env
from mosopi_jax.errors import InputError
from mosopi_jax.spaces import Discrete

SAMPLE_COUNT = 4000


@pytest.mark.parametrize(
    ("name", "canonical_name", "state_count", "action_count", "episode_length"),
    [
        ("frozenlake-v1", "FrozenLake-v1", 16, 4, 100),
        ("FrozenLake8x8-v1", "FrozenLake8x8-v1", 64, 4, 200),
        ("CliffWalking-v1", "CliffWalking-v1", 48, 4, 200),
        ("Garnet:7X2", "garnet:7x2", 7, 2, 100),
    ],
)
def test_table_env_has_expected_name_spaces_and_time_limit(
    name, canonical_name, state_count, action_count, episode_length
):
    env = make_table_env(name)
    assert (env.name, env.episode_length) == (canonical_name, episode_length)
    assert (env.observation_space, env.action_space) == (
        Discrete(state_count),
        Discrete(action_count),
    )


def test_step_samples_joint_outcomes_with_gymnasium_probabilities():
    name = "CliffWalkingSlippery-v1"  # one successor can come with two different rewards
    env, transitions = make_table_env(name), gymnasium.make(name).unwrapped.P
    keys = jax.random.split(jax.random.key(0), SAMPLE_COUNT)
    step = jax.jit(jax.vmap(env.step, (None, None, 0)))
    for state, action in [(36, 2), (35, 2), (0, 0)]:
        successor, outcome = jax.device_get(step(state, action, keys))
        counts = collections.Counter(
            zip(successor, outcome.reward, outcome.terminated, strict=True)
        )
        probabilities = collections.Counter()
        for probability, *result in transitions[state][action]:
            probabilities[tuple(result)] += probability
        assert {key: count / SAMPLE_COUNT for key, count in counts.items()} == pytest.approx(
            probabilities, abs=0.03
        )
        np.testing.assert_array_equal(outcome.observation, successor)


def test_reset_samples_exactly_the_start_states():
    keys = jax.random.split(jax.random.key(0), SAMPLE_COUNT)
    states, _ = jax.jit(jax.vmap(make_table_env("Taxi-v4").reset))(keys)
    start_probabilities = gymnasium.make("Taxi-v4").unwrapped.initial_state_distrib
    np.testing.assert_array_equal(np.unique(states), np.flatnonzero(start_probabilities))


def test_table_env_rejects_other_types():
    with pytest.raises(InputError, match="table must be a Table"):
        TableEnvironment(np.eye(2))
