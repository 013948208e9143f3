"""Batched environments, through which both training and evaluation reset and step."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Scalar

from mosopi_jax.envs import staggering
from mosopi_jax.envs.autoreset import (
    EpisodeState,
    StepResult,
    advance_episode,
    init_metric_sums,
    reset_episode,
    reset_if_done,
    start_episode,
    step_episode,
)
from mosopi_jax.envs.impure import ImpureEnvironment
from mosopi_jax.envs.protocol import Environment
from mosopi_jax.numerics.sharding import vmap_sharded


class VectorState(eqx.Module):
    """The state of a `VectorEnvironment`. Every array has a leading environment axis."""

    episode: EpisodeState
    metric_sums: dict[str, Float[Array, " envs"]]
    """Each of the environment's metrics, summed over the current episode."""
    reset_cache: staggering.ResetCache | None = None


class VectorStep(eqx.Module):
    """The result of a step in each environment, before any reset."""

    result: StepResult
    done: Bool[Array, " envs"]
    """Whether the episode ended, or was truncated by staggering."""
    failed: Bool[Array, " envs"]
    """Whether the simulation failed. A step on expired instances is invalid, but has not failed."""
    episode_return: Float[Array, " envs"]
    metric_sums: dict[str, Float[Array, " envs"]]


class VectorEnvironment(eqx.Module):
    """Instances of `env` under `vmap`, with the time limit, auto-reset and staggering.

    An engine that steps all its worlds at once merges the `vmap` axes itself. An
    environment's matrix products have full precision, whichever precision the networks use. An
    `ImpureEnvironment` resets and steps its own batch of instances, in place of `vmap`.

    Args:
        env: The single-instance environment.
    """

    env: Environment

    def reset(self, keys: PRNGKeyArray, stagger_length: int = 0) -> VectorState:
        """Start an episode in every environment.

        Args:
            keys: One random key per environment.
            stagger_length: The first episodes are truncated at evenly spaced step counts up to
                this one; 0 disables staggering.
        """

        def reset_instance(key: PRNGKeyArray) -> tuple[EpisodeState, dict[str, Array]]:
            episode = reset_episode(self.env, key)
            return episode, init_metric_sums(self.env, episode)

        if isinstance(self.env, ImpureEnvironment):
            episodes, metric_sums = jax.vmap(start_episode)(self.env.reset_batch(keys)), {}
        else:
            with jax.default_matmul_precision("highest"):
                episodes, metric_sums = vmap_sharded(reset_instance)(keys)
        cache = staggering.init_reset_cache(stagger_length, episodes) if stagger_length else None
        return VectorState(episodes, metric_sums, cache)

    def step(
        self,
        state: VectorState,
        actions: Array,
        keys: PRNGKeyArray,
        reset_keys: PRNGKeyArray | None,
        time_limit: Scalar | None = None,
    ) -> tuple[VectorState, VectorStep]:
        """Step every environment, and reset those that are done.

        Args:
            state: From `reset` or `step`.
            actions: One per environment: continuous in [-1, 1], or discrete.
            keys: One per environment, for the step.
            reset_keys: One per environment, for its reset. None disables auto-reset.
            time_limit: A step count that truncates episodes, besides `env.episode_length`.
        """
        cache = state.reset_cache
        with jax.default_matmul_precision("highest"):
            episode, result, failed = self._step_episodes(state.episode, actions, keys)
            if time_limit is not None:
                is_truncated = episode.step_count >= time_limit
                result = dataclasses.replace(result, done=result.done | is_truncated)
            done = result.done | (episode.step_count == cache.truncation_step if cache else False)
            metric_sums = jax.tree.map(jnp.add, state.metric_sums, result.metrics)
            state = VectorState(episode, metric_sums, cache)
            if reset_keys is not None:
                state = self._reset_done_envs(state, done, reset_keys)
            elif isinstance(self.env, ImpureEnvironment):
                handles = self.env.stop_instances(episode.state, done)
                state = VectorState(dataclasses.replace(episode, state=handles), metric_sums, cache)
        return state, VectorStep(result, done, failed, episode.episode_return, metric_sums)

    def _step_episodes(
        self, episodes: EpisodeState, actions: Array, keys: PRNGKeyArray
    ) -> tuple[EpisodeState, StepResult, Bool[Array, " envs"]]:
        """Return the next episodes, their results, and the mask of simulation failures."""
        env = self.env
        if isinstance(env, ImpureEnvironment):
            handles, outcomes = env.step_batch(episodes.state, env.action_space.from_unit(actions))
            advance_instance = functools.partial(advance_episode, env)
            episodes, results = jax.vmap(advance_instance)(episodes, handles, outcomes)
            return episodes, results, ~(results.valid | outcomes.broken)
        step_instance = functools.partial(step_episode, env)
        episodes, results = vmap_sharded(step_instance)(episodes, actions, keys)
        return episodes, results, ~results.valid

    def _reset_done_envs(self, state: VectorState, done: Array, keys: PRNGKeyArray) -> VectorState:
        env, cache = self.env, state.reset_cache
        if isinstance(env, ImpureEnvironment):
            handles, observations = env.reset_instances(
                state.episode.state, state.episode.observation, done, keys
            )
            new_episodes = jax.vmap(start_episode)((handles, observations))
            episode = jax.vmap(optax.tree.where)(done, new_episodes, state.episode)
            episode = dataclasses.replace(episode, state=handles)
        elif cache and not env.keeps_state:  # `reset_from` cannot run before the episode has ended
            episode, cache = staggering.reset_from_cache(env, cache, state.episode, done, keys)
        else:
            episode = vmap_sharded(functools.partial(reset_if_done, env))(state.episode, done, keys)
        metric_sums = {name: jnp.where(done, 0, total) for name, total in state.metric_sums.items()}
        return VectorState(episode, metric_sums, cache and cache.clear_truncation(done))
