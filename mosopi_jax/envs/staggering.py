"""Staggered episodes: desynchronise a batch of environments without a reset at every step.

Episodes that start together and never terminate share one step count, so a short rollout covers
only one phase of an episode. Truncating the first episodes at different lengths spreads the step
counts. Some episode then ends at every step, and under `vmap` one reset costs as much as a reset of
the whole batch. So each environment caches its next initial state, and all consumed entries are
refilled together.
"""

import dataclasses
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from mosopi_jax.envs.autoreset import EpisodeState, reset_if_done
from mosopi_jax.envs.protocol import Environment
from mosopi_jax.numerics.sharding import vmap_sharded
from mosopi_jax.numerics.trees import get_batch_size


class ResetCache(eqx.Module):
    """The initial state of each environment's next episode."""

    episode: EpisodeState
    consumed: Bool[Array, " envs"]
    """Whether the cached state has been used, and needs a refill."""
    truncation_step: Int[Array, " envs"]
    """The step count at which the current episode is truncated; 0 for no truncation."""

    def clear_truncation(self, done: Bool[Array, " envs"]) -> Self:
        """Return a copy that does not truncate the later episodes of the environments `done`."""
        return dataclasses.replace(self, truncation_step=jnp.where(done, 0, self.truncation_step))


def init_reset_cache(episode_length: int, initial_episodes: EpisodeState) -> ResetCache:
    """Return an empty cache that truncates the first episodes at evenly spaced step counts.

    Args:
        episode_length: The time limit, which the step counts span.
        initial_episodes: The first episodes, with a leading environment axis.
    """
    env_count = get_batch_size(initial_episodes)
    env_numbers = np.arange(1, env_count + 1, dtype="int64")
    truncation_steps = -(-episode_length * env_numbers // env_count)  # rounded up
    return ResetCache(
        initial_episodes, jnp.ones(env_count, bool), jnp.asarray(truncation_steps, int)
    )


def reset_from_cache(
    env: Environment,
    cache: ResetCache,
    episodes: EpisodeState,
    done: Bool[Array, " envs"],
    keys: PRNGKeyArray,
) -> tuple[EpisodeState, ResetCache]:
    """Replace the episodes that are `done`. If one's entry is consumed, refill the cache first.

    Args:
        env: The environment.
        cache: The cached initial states.
        episodes: The current episodes, with a leading environment axis.
        done: Which episodes to replace.
        keys: One random key per environment, for its refill.
    """
    refill = cache.consumed & (done & cache.consumed).any()

    def reset_instance(
        cached: EpisodeState, episode: EpisodeState, flags: tuple, key: PRNGKeyArray
    ) -> tuple:
        refill, done = flags
        cached = reset_if_done(env, cached, refill, key)
        return optax.tree.where(done, cached, episode), cached

    episodes, cached = vmap_sharded(reset_instance)(cache.episode, episodes, (refill, done), keys)
    consumed = done | (cache.consumed & ~refill)
    return episodes, ResetCache(cached, consumed, cache.truncation_step)
