"""Stored transitions as the learner reads them: normalised, and cut into sequences."""

import dataclasses
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree, Scalar

from mosopi_jax.data.observation_ring import ObservationRing
from mosopi_jax.models.memory import HiddenStates
from mosopi_jax.models.normalisation import ObservationNormaliser
from mosopi_jax.numerics import Number
from mosopi_jax.numerics.sharding import shard_axis
from mosopi_jax.numerics.trees import index_tree


class Transition(eqx.Module):
    """Environment steps. All arrays have the same leading axes."""

    observation: PyTree[Array]
    action: Array
    """As sampled, before squashing."""
    normalised_action: Array
    """As the critic takes it: discrete, or in [-1, 1]."""
    behaviour_log_prob: Float[Array, "*batch"]
    reward: Float[Array, "*batch"]
    next_observation: PyTree[Array]
    """Before any reset."""
    terminated: Bool[Array, "*batch"]
    done: Bool[Array, "*batch"]
    """Whether the episode ended, by termination, truncation or a simulation failure."""
    valid: Bool[Array, "*batch"]
    """False after a simulation failure."""
    hidden_states: HiddenStates = eqx.field(default_factory=dict)
    """Of the recurrent networks, before the step."""
    teacher_action: Array | None = None
    """A teacher's deterministic action, normalised, if the greedy step imitates one."""


class Experience(eqx.Module):
    """A circular buffer with leading axes (time, envs), and how to sample and normalise it."""

    buffer: Transition
    start_index: Int[ArrayLike, ""]
    row_count: Int[ArrayLike, ""]
    observation_normaliser: ObservationNormaliser
    reward_scale: Scalar
    sample_sizes: tuple[int, int] | None = eqx.field(static=True, default=None)
    """Transitions, and sequences, per sample. None selects all of them, in order."""
    recency_draw_count: int = eqx.field(static=True, default=1)
    max_abs_reward: Number = jnp.inf
    sequence_length: int = eqx.field(static=True, default=1)
    burn_in: int = eqx.field(static=True, default=0)
    observation_ring: ObservationRing | None = None
    """If set, it holds the observations, and `buffer.observation` holds their positions."""

    @property
    def is_full_batch(self) -> bool:
        """Whether sampling returns all stored steps, as it does for a rollout."""
        return self.sample_sizes is None

    @property
    def is_recurrent(self) -> bool:
        """Whether the steps have hidden states, and so must be read by `sample_with_memory`."""
        return bool(self.buffer.hidden_states)

    def resize_history(self, row_count: Int[ArrayLike, ""]) -> Self:
        """Select the newest `row_count` rows, or as many as have not been overwritten."""
        capacity, end_index = len(self.buffer.reward), self.start_index + self.row_count
        row_count = jnp.minimum(row_count, capacity)
        if self.observation_ring:
            is_intact = self.observation_ring.contains(self.buffer.observation).all(1)
            ages = (end_index - 1 - jnp.arange(capacity)) % capacity
            row_count = jnp.where(is_intact, row_count, jnp.minimum(ages, row_count)).min()
        start_index = (end_index - row_count) % capacity
        return dataclasses.replace(self, start_index=start_index, row_count=row_count)

    def get_raw_transitions(
        self, time_offset: Int[Array, "*batch"], env_index: Int[Array, "*#batch"]
    ) -> Transition:
        """Read the steps `time_offset` after the oldest, as the environment returned them."""
        row_index = (self.start_index + time_offset) % len(self.buffer.reward)
        steps = index_tree(self.buffer, (row_index, env_index))
        if not (ring := self.observation_ring):
            return steps
        return dataclasses.replace(
            steps,
            observation=ring.read(steps.observation, env_index),
            next_observation=ring.read(steps.observation + 1, env_index),
        )

    def get_transitions(
        self, time_offset: Int[Array, "*batch"], env_index: Int[Array, "*#batch"]
    ) -> Transition:
        """Read and normalise the steps `time_offset` after the oldest. XLA drops unused fields."""
        raw = self.get_raw_transitions(time_offset, env_index)
        return dataclasses.replace(
            raw,
            observation=self.observation_normaliser(raw.observation),
            next_observation=self.observation_normaliser(raw.next_observation),
            reward=jnp.clip(raw.reward, -self.max_abs_reward, self.max_abs_reward)
            * self.reward_scale,
        )

    def sample_start_indices(
        self, sample_count: int | None, key: PRNGKeyArray
    ) -> tuple[Array, Array]:
        """Sample time offsets and environment indices; if `sample_count` is None, list all."""
        row_count, env_count = self.buffer.reward.shape
        if sample_count is None:
            return jnp.divmod(jnp.arange(row_count * env_count), env_count)
        # `randint` hashes three times for each sample. The bias of a remainder is row_count / 2^32.
        bits = shard_axis(
            jax.random.bits(key, (1 + self.recency_draw_count, sample_count), "uint32"), axis=1
        )
        time_offset = (bits[1:] % jnp.asarray(self.row_count, "uint32")).max(0)
        return time_offset.astype(int), (bits[0] % np.uint32(env_count)).astype(int)

    def sample_transitions(self, key: PRNGKeyArray) -> Transition:
        """Sample the greedy step's transitions with `key`."""
        return self.get_transitions(
            *self.sample_start_indices(self.sample_sizes and self.sample_sizes[0], key)
        )

    def sample_sequences(self, length: int, key: PRNGKeyArray) -> "SequenceBatch":
        """Sample sequences of `length` consecutive steps with `key`."""
        return self._get_sequences(
            length, *self.sample_start_indices(self.sample_sizes and self.sample_sizes[1], key)
        )

    def get_trajectories(self) -> "SequenceBatch":
        """Return one sequence per environment, over all its stored steps."""
        row_count, env_count = self.buffer.reward.shape
        return self._get_sequences(row_count, jnp.zeros(env_count, int), jnp.arange(env_count))

    def _get_sequences(self, length: int, start_offset: Array, env_index: Array) -> "SequenceBatch":
        requested_indices = start_offset + jnp.arange(length)[:, None]
        time_offset = jnp.minimum(requested_indices, self.row_count - 1)
        steps = self.get_transitions(time_offset, env_index)
        continuation_mask = (
            ~steps.done[:-1] & steps.valid[1:] & (requested_indices[1:] < self.row_count)
        )
        return SequenceBatch(
            self, time_offset, env_index, steps, jnp.pad(continuation_mask, ((0, 1), (0, 0)))
        )


class SequenceBatch(eqx.Module):
    """Sequences of consecutive steps, with leading axes (time, n)."""

    experience: Experience
    time_offset: Int[Array, "time n"]
    env: Int[Array, " n"]
    steps: Transition
    continuation_mask: Bool[Array, "time n"]
    """False at an episode's end, before a simulation failure, and at the newest row."""

    def get_step(self, time_index: Int[ArrayLike, "*#n"]) -> Transition:
        """Read step `time_index` of each sequence, without the others."""
        return self.experience.get_transitions(self.time_offset[0] + time_index, self.env)
