"""Sampling for recurrent networks: whole sequences, whose stored hidden states are recomputed."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from mosopi_jax.data.experience import Experience, Transition
from mosopi_jax.models.memory import RecurrentFeatures, unroll_memory
from mosopi_jax.numerics.trees import index_tree, merge_leading_axes


def sample_with_memory[Batch](
    sample: Callable[[Experience], Batch],
    networks: Any,
    experience: Experience,
    sample_count: int | None,
    lookahead: int,
    key: PRNGKeyArray,
) -> Batch:
    """Apply `sample` to sequences with current hidden states, and concatenate their results.

    A replayed sequence starts `burn_in` steps early, from the state that was stored there
    (Kapturowski et al., 2019). A rollout is unrolled whole.

    Args:
        sample: Maps a full-batch `Experience` to one result per step, in time-major order.
        networks: A pytree of the policy and the critic whose states to recompute.
        experience: The stored steps.
        sample_count: The number of results, rounded down to whole sequences; None for a rollout.
        lookahead: The steps after a step that `sample` reads for its result.
        key: Seeds the choice of sequences.
    """
    length = experience.sequence_length
    if sample_count is None:
        burn_in, (row_count, sequence_count) = 0, experience.buffer.reward.shape
        time_offset, env_index = jnp.arange(row_count)[None], jnp.arange(sequence_count)
    else:
        burn_in, row_count, sequence_count = experience.burn_in, length, sample_count // length
        start_offset, env_index = experience.sample_start_indices(sequence_count, key)
        time_offset = start_offset[:, None] + jnp.arange(-burn_in, length + lookahead)
    indices = jnp.broadcast_arrays(time_offset, env_index[:, None])
    steps = index_tree(_unroll_steps(networks, experience, *indices), slice(burn_in, None))
    identity: Any = jax.tree_util.Partial(_return_unchanged)
    results = sample(Experience(steps, 0, len(steps.reward), identity, jnp.ones(())))

    def concatenate_sequences(leaf: Array) -> Array:
        leaf = leaf[: row_count * sequence_count].reshape(
            -1, length, sequence_count, *leaf.shape[1:]
        )
        return leaf.swapaxes(1, 2).reshape(-1, *leaf.shape[3:])

    return jax.tree.map(concatenate_sequences, results)


def _return_unchanged(features: Any) -> Any:
    return features


def _unroll_steps(
    networks: Any, experience: Experience, time_offset: Array, env_index: Array
) -> Transition:
    """Read the steps at (sequences, time) indices, and return them with axes (time, sequences)."""
    sequence_count, step_count = time_offset.shape
    stored_offset = jnp.clip(time_offset, 0, experience.row_count - 1)
    is_stored = stored_offset == time_offset
    steps = experience.get_transitions(stored_offset, env_index)
    # An episode's first step is stored with a zero state, so starting from it is the reset.
    is_start = jnp.pad((steps.done | ~is_stored)[:, :-1], ((0, 0), (1, 0)), constant_values=True)
    steps, is_start = merge_leading_axes(
        (dataclasses.replace(steps, valid=steps.valid & is_stored), is_start)
    )
    features = RecurrentFeatures(steps.observation, steps.hidden_states, is_start, {}, step_count)
    features = unroll_memory(networks, features)
    steps = dataclasses.replace(
        steps,
        observation=dataclasses.replace(features, sequence_length=experience.sequence_length),
        next_observation=RecurrentFeatures(steps.next_observation, features.get_next_states()),
    )
    return jax.tree.map(
        lambda leaf: leaf.reshape(sequence_count, step_count, *leaf.shape[1:]).swapaxes(0, 1), steps
    )
