"""Auto-reset, the time limit and simulation failures, for one instance of any environment."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree, Scalar

from mosopi_jax.envs.protocol import Environment, Outcome
from mosopi_jax.numerics.trees import is_finite, is_key
from mosopi_jax.spaces import get_normalised_shape


class EpisodeState(eqx.Module):
    """An environment's state, with the counters of its current episode."""

    state: PyTree[Array]
    observation: PyTree[Array]
    step_count: Int[Array, ""]
    episode_return: Scalar
    """The undiscounted sum of the episode's unscaled rewards."""
    valid: Bool[Array, ""]
    """False after a simulation failure, including one in `reset`."""


class StepResult(eqx.Module):
    """The result of one step. After a simulation failure it holds finite placeholder values."""

    observation: PyTree[Array]
    reward: Scalar
    terminated: Bool[Array, ""]
    done: Bool[Array, ""]
    valid: Bool[Array, ""]
    metrics: dict[str, Scalar]
    """The environment's own metrics, which may be non-finite."""


def _cast_like(template: PyTree[Array], tree: PyTree) -> PyTree[Array]:
    """Cast `tree` to the dtypes of `template`: a scan's carry cannot change type or be weak."""

    def cast_leaf(template_leaf: Array, leaf: Array) -> Array:
        return leaf if is_key(template_leaf) else jnp.asarray(leaf, template_leaf.dtype)

    return jax.tree.map(cast_leaf, template, tree)


def reset_episode(env: Environment, key: PRNGKeyArray) -> EpisodeState:
    """Start an episode. A non-finite observation becomes zero, and marks the episode invalid.

    Args:
        env: The environment.
        key: Random key of `env.reset`.
    """
    return start_episode(env.reset(key))


def start_episode(reset_output: tuple[PyTree, PyTree]) -> EpisodeState:
    """`reset_episode`, given the state and the observation in `reset_output`."""
    reset_output = jax.tree.map(jnp.asarray, reset_output)
    state, observation = _cast_like(reset_output, reset_output)
    valid = is_finite(observation)
    observation = optax.tree.where(valid, observation, jax.tree.map(jnp.zeros_like, observation))
    return EpisodeState(state, observation, jnp.zeros((), int), jnp.zeros(()), valid)


def step_episode(
    env: Environment, episode: EpisodeState, normalised_action: Array, key: PRNGKeyArray
) -> tuple[EpisodeState, StepResult]:
    """Take one step, with the time limit and without auto-reset.

    Args:
        env: The environment.
        episode: The state to step, even if its episode is done.
        normalised_action: A continuous action in [-1, 1], or a discrete action.
        key: Random key of `env.step`.
    """
    state, outcome = env.step(episode.state, env.action_space.from_unit(normalised_action), key)
    return advance_episode(env, episode, state, outcome)


def advance_episode(
    env: Environment, episode: EpisodeState, state: PyTree[Array], outcome: Outcome
) -> tuple[EpisodeState, StepResult]:
    """`step_episode`, given the next `state` and the `outcome` of the environment's step."""
    finite = is_finite((outcome.observation, outcome.reward))
    valid = episode.valid & finite & ~jnp.asarray(outcome.broken, bool)
    observation = _cast_like(episode.observation, outcome.observation)
    observation = optax.tree.where(valid, observation, episode.observation)
    reward = jnp.where(valid, jnp.asarray(outcome.reward, float), 0)
    terminated = jnp.asarray(outcome.terminated, bool) & valid
    truncated = jnp.asarray(outcome.truncated, bool) | (
        episode.step_count + 1 >= env.episode_length
    )
    state = _cast_like(episode.state, state)
    if env.keeps_state:  # `reset_from` never receives the result of a failed step
        state = optax.tree.where(valid, state, episode.state)
    done = terminated | truncated | ~valid
    metrics = {name: jnp.asarray(value, float) for name, value in outcome.metrics.items()}
    return (
        EpisodeState(
            state, observation, episode.step_count + 1, episode.episode_return + reward, valid
        ),
        StepResult(observation, reward, terminated, done, valid, metrics),
    )


def init_metric_sums(env: Environment, episode: EpisodeState) -> dict[str, Scalar]:
    """Return a zero for each of the environment's metrics, whose names are found by tracing a step.

    Args:
        env: The environment.
        episode: From `reset_episode`.
    """
    action = jax.ShapeDtypeStruct(get_normalised_shape(env.action_space), env.action_space.dtype)
    key = jax.eval_shape(jax.random.key, 0)
    _, result = jax.eval_shape(step_episode, env, episode, action, key)
    return {name: jnp.zeros(()) for name in result.metrics}


def reset_if_done(
    env: Environment, episode: EpisodeState, done: Array, key: PRNGKeyArray
) -> EpisodeState:
    """Return the episode that follows `episode` if `done`, and otherwise `episode`.

    Args:
        env: The environment.
        episode: The current episode.
        done: Scalar flag that selects the reset.
        key: Random key of `env.reset` or `env.reset_from`.
    """
    if env.keeps_state:
        is_continued = done & ~_is_corrupt(episode)
        continue_episode = functools.partial(env.reset_from, episode.state)
        episode = _replace_episode_if(is_continued, continue_episode, episode, key)
        done &= ~is_continued
    return _replace_episode_if(done, env.reset, episode, key)


def _is_corrupt(episode: EpisodeState) -> Bool[Array, ""]:
    """Return whether `reset_from` could pass a failure on to every later episode.

    An infinity is a common sentinel, so it counts only in an episode that failed.
    """
    leaves = [leaf for leaf in jax.tree.leaves(episode.state) if not is_key(leaf)]
    has_nan = jnp.array([jnp.isnan(leaf).any() for leaf in leaves], bool).any()
    return has_nan | ~episode.valid & ((episode.step_count == 1) | ~is_finite(episode.state))


def _replace_episode_if(
    condition: Array, reset: Callable, episode: EpisodeState, key: PRNGKeyArray
) -> EpisodeState:
    """Under `vmap` a `cond` would reset on every step; a loop runs only if an instance needs it."""

    def reset_once(
        carry: tuple[Array, PRNGKeyArray, EpisodeState],
    ) -> tuple[Array, PRNGKeyArray, EpisodeState]:
        _, key, previous_episode = carry
        # The carried key is never used, but must change, or XLA would hoist the reset.
        unused_key = jax.random.wrap_key_data(
            ~jax.random.key_data(key), impl=jax.random.key_impl(key)
        )
        new_episode = _cast_like(previous_episode, start_episode(reset(key)))
        return jnp.array(False), unused_key, new_episode

    return jax.lax.while_loop(lambda carry: carry[0], reset_once, (condition, key, episode))[2]
