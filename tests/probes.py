"""Environments with known solutions, and small algorithms to train on them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import mosopi_jax as mosopi
from mosopi_jax import Box, Discrete, Environment, Outcome


class DelayedRewardEnv(Environment):
    """Rewards the action that matches a cue, one step later. A random policy returns 0.5."""

    discrete: bool = eqx.field(static=True, default=False)

    @property
    def action_space(self):
        return Discrete(2) if self.discrete else Box(-1, 1)

    @property
    def observation_space(self):
        return Discrete(4)  # cue down, cue up, missed, hit

    def reset(self, key):
        cue = jax.random.randint(key, (), 0, 2)
        return cue, cue

    def step(self, state, action, key):
        next_state = jnp.where(state < 2, 2 + ((action.sum() > 0) == state), state)
        return next_state, Outcome(next_state, state == 3, terminated=state >= 2)


class TargetTrackingEnv(Environment):
    """Rewards the action's closeness to a random goal, within asymmetric action bounds.

    The observation is the goal, the step count, and a large constant.
    """

    reward_scale: float = 1.0
    termination_step: float = np.inf
    failure_probability: float = 0.0
    episode_length: int = eqx.field(static=True, default=5, kw_only=True)

    @property
    def action_space(self):
        return Box(-0.4, 2.0)

    def reset(self, key):
        state = jnp.array([jax.random.uniform(key, minval=0.0, maxval=1.6), 0.0, 12345.678])
        has_failed = jax.random.bernoulli(jax.random.fold_in(key, 1), self.failure_probability)
        state = jnp.where(has_failed, jnp.nan, state)
        return state, state

    def step(self, state, action, key):
        next_state = self.reset(key)[0].at[1].set(state[1] + 1)
        reward = self.reward_scale * (1 - (action[0] - state[0]) ** 2) + 0 * next_state[0]
        return next_state, Outcome(
            next_state, reward, terminated=next_state[1] >= self.termination_step
        )


class ConstantRewardEnv(TargetTrackingEnv):
    """Every reward is 1. The step count is observed only if it causes a termination."""

    def step(self, state, action, key):
        next_state, outcome = super().step(state, action, key)
        observation = next_state.at[1].multiply(jnp.isfinite(self.termination_step))
        return next_state, Outcome(observation, 1.0, outcome.terminated)


class CurriculumEnv(Environment):
    """Observes its level, which rises by `increment` per episode, its step count and `progress`."""

    increment: float = 1.0

    @property
    def action_space(self):
        return Box(-1, 1)

    def observe(self, state):
        return jnp.stack([state["level"], state["time"], self.progress])

    def reset(self, key):
        state = {"level": jnp.zeros(()), "time": jnp.zeros(())}
        return state, self.observe(state)

    def reset_from(self, previous_state, key):
        level = previous_state["level"] + self.increment
        state = previous_state | {"level": level, "time": jnp.zeros(())}
        return state, self.observe(state)

    def step(self, state, action, key):
        state = state | {"time": state["time"] + 1}
        metrics = {
            "level": state["level"],
            "progress": self.progress,
            "reward/constant": self.increment,
            "success": state["time"] == self.episode_length,
            "undefined": jnp.nan,
        }
        return state, Outcome(self.observe(state), -(action[0] ** 2), metrics=metrics)


def make_curriculum_env(increment: float = 1.0, label: str | None = "default"):
    return CurriculumEnv(increment, episode_length=8)


def make_target_tracking_env():
    return TargetTrackingEnv()


SMALL = {
    "num_envs": 4,
    "rollout_length": 8,
    "gamma": 0.5,
    "policy.network.hidden": "16",
    "critic.network.hidden": "32",
    "greedy.batch_size": 32,
    "greedy.learning_rate": 0.01,
    "evaluation.batch_size": 32,
    "evaluation.learning_rate": 0.01,
    "evaluation.blocks": 5,
}
SMALL_REPLAY = {
    "source.capacity": 512,
    "source.warmup": 64,
    "source.states": 128,
    "source.windows": 128,
}


def get_small_overrides(preset):
    return SMALL | (SMALL_REPLAY if preset == "moppo" else {})


def make_small_algorithm(preset, env, **overrides):
    overrides = {path.replace("__", "."): value for path, value in overrides.items()}
    algo = getattr(mosopi.presets, preset)(env)
    return mosopi.configure(algo, get_small_overrides(preset) | overrides)


def get_arrays(tree):
    def convert_to_numpy(leaf):
        is_key = jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf)

    return [convert_to_numpy(leaf) for leaf in jax.tree.leaves(tree)]


def assert_trees_close(actual, expected, tolerance=0.0):
    for a, b in zip(get_arrays(actual), get_arrays(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)
