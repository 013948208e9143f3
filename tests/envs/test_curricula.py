"""State that is kept across episodes, the run's progress, and the environment's own metrics."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import CurriculumEnv, make_small_algorithm

import mosopi_jax as mosopi
from mosopi_jax.envs import check_shapes
from mosopi_jax.envs.vector import VectorEnvironment


def run_vector_env(env, step_count, stagger_length=0, env_count=4):
    """Return the observations before each step, and the steps, with axes (time, envs)."""
    vector_env = VectorEnvironment(env)

    def step(state, keys):
        next_state, vector_step = vector_env.step(state, jnp.zeros((env_count, 1)), *keys)
        return next_state, (state.episode.observation, vector_step)

    @jax.jit
    def run_steps():
        keys = jax.random.split(jax.random.key(0), (1 + step_count, 2, env_count))
        return jax.lax.scan(step, vector_env.reset(keys[0, 0], stagger_length), keys[1:])[1]

    return jax.device_get(run_steps())


@pytest.mark.parametrize("stagger_length", [0, 4])
def test_reset_from_receives_last_state_of_each_episode(stagger_length):
    observations, steps = run_vector_env(CurriculumEnv(episode_length=4), 14, stagger_length)
    first_lengths = [1, 2, 3, 4] if stagger_length else [4] * 4
    for index, first_length in enumerate(first_lengths):
        lengths = [first_length, 4, 4, 4, 4]
        expected = [(level, time) for level, length in enumerate(lengths) for time in range(length)]
        np.testing.assert_array_equal(observations[:, index, :2], expected[:14])
        episode_ends = steps.done[:, index]
        totals = steps.metric_sums["level"][episode_ends, index]
        np.testing.assert_array_equal(totals, (np.arange(5) * lengths)[: len(totals)])


class CorruptingEnv(CurriculumEnv):
    """Writes `value` to one entry of the state at level 2, in step `time` of the episode."""

    entry: str = eqx.field(static=True, default="level")
    value: float = np.nan
    time: int = 2

    def reset(self, key):
        state, observation = super().reset(key)
        return state | {"hidden": jnp.zeros(())}, observation

    def step(self, state, action, key):
        is_corrupted = (state["level"] == 2) & (state["time"] + 1 == self.time)
        state = state | {self.entry: jnp.where(is_corrupted, self.value, state[self.entry])}
        return super().step(state, action, key)


@pytest.mark.parametrize(
    ("options", "expected_levels"),
    [
        pytest.param({}, [0, 1, 2, 3, 4], id="failure continues from the previous step"),
        pytest.param({"time": 1}, [0, 1, 2, 0, 1], id="failure at the first step restarts"),
        pytest.param({"entry": "hidden"}, [0, 1, 2, 0, 1], id="unobserved NaN restarts"),
        pytest.param({"entry": "hidden", "value": np.inf}, [0, 1, 2, 3, 4], id="sentinel is kept"),
    ],
)
def test_corrupt_state_does_not_persist(options, expected_levels):
    observations, _ = run_vector_env(CorruptingEnv(episode_length=3, **options), 15, env_count=1)
    levels, times, _ = observations[:, 0].T
    assert levels[times == 0][:5].tolist() == expected_levels


class LateFailureEnv(CorruptingEnv):
    def step(self, state, action, key):
        state, outcome = super().step(state, action, key)
        has_failed = jnp.isinf(state["hidden"]) & (state["time"] == 3)
        return state, mosopi.Outcome(outcome.observation, outcome.reward, broken=has_failed)


def test_infinity_does_not_persist_after_failure():
    env = LateFailureEnv(entry="hidden", value=np.inf, episode_length=3)
    observations, _ = run_vector_env(env, 15, env_count=1)
    assert observations[::3, 0, 0].tolist() == [0, 1, 2, 0, 1]


class WrapperEnv(mosopi.Environment):
    """Has a custom `__init__`, and leaves `reset_from` at its default."""

    envs: dict

    def __init__(self, env):
        self.envs = {"inner": env}

    @property
    def action_space(self):
        return self.envs["inner"].action_space

    def reset(self, key):
        return self.envs["inner"].reset(key)

    def step(self, state, action, key):
        return self.envs["inner"].step(state, action, key)


def test_progress_is_one_by_default_and_reaches_wrapped_environments():
    env, key = WrapperEnv(CurriculumEnv()), jax.random.key(0)
    assert not env.keeps_state
    assert env.replace_progress(0.25).reset(key)[1][2] == 0.25
    assert env.reset(key)[1][2] == 1


@pytest.mark.slow
def test_train_returns_metric_sums_and_progress_stops_at_one():
    env, key = CurriculumEnv(episode_length=8), jax.random.key(0)
    algo = make_small_algorithm("ppo", env, stagger=False)
    state = mosopi.init(algo, env, key, steps=4 * 32)
    assert not state.rollout_state.envs.episode.observation.any()
    _, metrics = mosopi.train(algo, env, key, 6 * 32, state)
    mean_progress = metrics["env_sum/progress"] / metrics["episodes"] / 8
    assert mean_progress.tolist() == [0, 0.25, 0.5, 0.75, 1, 1]


def override_methods(**methods):
    return type("FaultyEnv", (CurriculumEnv,), methods)()


def override_metrics(metrics):
    def step(self, state, action, key):
        return state, mosopi.Outcome(self.observe(state), 0.0, metrics=metrics)

    return override_methods(step=step)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (override_metrics([1.0]), "metrics must be a dictionary of scalars; got list"),
        (override_metrics({1: 1.0}), "metric must be a non-empty string; got 1"),
        (override_metrics({"a": np.ones(2)}), r"metrics\['a'\] must be a scalar; got an array"),
        (override_metrics({"a": {"b": 1.0}}), r"metrics\['a'\] must be a scalar; got dict"),
        (override_metrics({"a": "high"}), r"metrics\['a'\] must be a scalar; got str"),
        (
            override_methods(reset_from=lambda self, state, key: state),
            r"reset_from must return \(state, observation\); got dict",
        ),
        (
            override_methods(reset_from=lambda self, state, key: ({}, self.observe(state))),
            r"reset returns state\['level'\], reset_from does not",
        ),
        (
            override_methods(reset=lambda self, key: (0, 0) if self.progress else (1, 1)),
            "reset failed at test_curricula.py.*TracerBoolConversionError",
        ),
    ],
)
def test_check_shapes_names_invalid_metric_or_curriculum(env, message):
    with pytest.raises(mosopi.InputError, match=message):
        check_shapes(env)
