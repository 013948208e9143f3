"""Data sources: the last rollout, or a replay buffer."""

import abc
import dataclasses
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Scalar

from mosopi_jax.data.experience import Experience, Transition
from mosopi_jax.data.observation_ring import ObservationRing, has_image
from mosopi_jax.models.normalisation import ObservationNormaliser
from mosopi_jax.numerics.sharding import shard_axis
from mosopi_jax.numerics.trees import get_batch_size
from mosopi_jax.part import Part, option, size


class DeduplicatedBuffer(eqx.Module):
    """A replay buffer that stores each observation once. Axis 1 is the environment axis."""

    steps: Transition
    """`observation` is a position in `ring`, and `next_observation` is None."""
    ring: ObservationRing


ReplayBufferState = Transition | DeduplicatedBuffer | None


class DataSource(Part):
    """Base class of the stores between collection and learning."""

    on_policy: eqx.AbstractClassVar[bool]

    def init(self, rollout: Transition) -> ReplayBufferState:
        """Allocate the state kept between iterations, given the shapes of one `rollout`."""
        return None

    def get_warmup_steps(self) -> int:
        """Return the steps of uniformly random actions that precede the first update."""
        return 0

    @abc.abstractmethod
    def add(
        self,
        buffer: ReplayBufferState,
        rollout: Transition,
        iteration: Int[Array, ""],
        normaliser: ObservationNormaliser,
        reward_scale: Scalar,
    ) -> tuple[ReplayBufferState, Experience]:
        """Store the `rollout` of `iteration`. Return the new state, and the data to learn from."""


class Rollout(DataSource):
    """The complete last rollout, and nothing older."""

    on_policy: ClassVar[bool] = True

    def add(
        self,
        buffer: ReplayBufferState,
        rollout: Transition,
        iteration: Int[Array, ""],
        normaliser: ObservationNormaliser,
        reward_scale: Scalar,
    ) -> tuple[ReplayBufferState, Experience]:
        return None, Experience(rollout, 0, get_batch_size(rollout), normaliser, reward_scale)


class Replay(DataSource):
    """A circular replay buffer, sampled uniformly or with a bias to recent steps.

    Args:
        capacity: Size in steps, rounded up to whole rollouts.
        warmup: Random steps before the first update; at most a quarter of the run.
        states: States sampled per greedy step.
        windows: Sequences sampled per critic epoch.
        newest_of: Each sample is the newest of this many uniform ones.
        deduplicate: Whether an observation that has an image is stored once, instead of as both a
            step's observation and the previous step's next observation.
    """

    capacity: int = size(50_000, "Replay buffer size in steps, rounded up to whole rollouts.")
    warmup: int = size(
        4096,
        "Learning starts: random steps before the first update; at most a quarter of the run.",
        0,
    )
    states: int = size(10_240, "States sampled per policy update phase (greedy step).")
    windows: int = size(2560, "Sequences (n-step segments) sampled per critic epoch.")

    newest_of: int = size(1, "Recency bias: each sample is the newest of this many uniform ones.")
    deduplicate: bool = option(True, "Store each image once, not again as a next observation.")

    on_policy: ClassVar[bool] = False

    def init(self, rollout: Transition) -> ReplayBufferState:
        row_count = self.count_rows(*rollout.reward.shape)

        def allocate_rows(steps: Transition) -> Transition:
            return jax.tree.map(
                lambda leaf: jnp.zeros((row_count, *leaf.shape[1:]), leaf.dtype), steps
            )

        if not (self.deduplicate and has_image(rollout.observation)):
            return allocate_rows(rollout)
        steps = _replace_observations(rollout, jnp.zeros(rollout.reward.shape, "int32"))
        ring = ObservationRing.create(rollout.observation, row_count)
        return DeduplicatedBuffer(allocate_rows(steps), ring)

    def count_rows(self, rollout_length: int, env_count: int) -> int:
        """Return the steps that the buffer holds for each environment."""
        return -(-self.capacity // (rollout_length * env_count)) * rollout_length

    def get_warmup_steps(self) -> int:
        return self.warmup

    def add(
        self,
        buffer: ReplayBufferState,
        rollout: Transition,
        iteration: Int[Array, ""],
        normaliser: ObservationNormaliser,
        reward_scale: Scalar,
    ) -> tuple[ReplayBufferState, Experience]:
        rollout_length = get_batch_size(rollout)

        def write_rows(old: Array, new: Array) -> Array:
            start_index = iteration % (len(old) // rollout_length) * rollout_length
            return jax.lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), start_index, 0)

        if isinstance(buffer, DeduplicatedBuffer):
            ring, positions = buffer.ring.append(rollout.observation, rollout.next_observation)
            steps = _replace_observations(rollout, positions)
            buffer = DeduplicatedBuffer(jax.tree.map(write_rows, buffer.steps, steps), ring)
        else:
            buffer = jax.tree.map(write_rows, buffer, rollout)
        buffer = shard_axis(buffer, axis=1)
        return buffer, self.get_experience(
            buffer, iteration + 1, rollout_length, normaliser, reward_scale
        )

    def get_experience(
        self,
        buffer: ReplayBufferState,
        rollout_count: Int[Array, ""],
        rollout_length: int,
        normaliser: ObservationNormaliser,
        reward_scale: Scalar,
    ) -> Experience:
        """Return the data that `buffer` holds after `rollout_count` rollouts were added."""
        assert buffer
        steps, ring = (
            (buffer.steps, buffer.ring)
            if isinstance(buffer, DeduplicatedBuffer)
            else (buffer, None)
        )
        rollout_capacity = get_batch_size(steps) // rollout_length
        end_index = rollout_count % rollout_capacity * rollout_length
        sampling = (self.states, self.windows), self.newest_of
        empty_experience = Experience(
            steps, end_index, 0, normaliser, reward_scale, *sampling, observation_ring=ring
        )
        return empty_experience.resize_history(
            jnp.minimum(rollout_count, rollout_capacity) * rollout_length
        )


def _replace_observations(steps: Transition, positions: Array) -> Transition:
    return dataclasses.replace(steps, observation=positions, next_observation=None)
