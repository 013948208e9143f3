"""Storage that keeps an observation once, although it ends one step and begins the next."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree

from mosopi_jax.models.images import is_image
from mosopi_jax.numerics.trees import get_batch_size, index_tree

_ROWS_PER_SPARE_SLOT = 32


def has_image(observations: PyTree[Any]) -> bool:
    """Return whether a rollout's `observations` include an image."""
    leaves = jax.tree.leaves(observations)
    return any(is_image(jax.ShapeDtypeStruct(leaf.shape[2:], leaf.dtype)) for leaf in leaves)


def count_slots(row_count: int, rollout_length: int) -> int:
    """Return the size of the ring for `row_count` steps. Any one rollout fits in it."""
    return row_count + max(row_count // _ROWS_PER_SPARE_SLOT, rollout_length) + 1


class ObservationRing(eqx.Module):
    """A circular buffer of each environment's observations, with leading axes (slots, envs).

    A step holds the position of its observation, and its next observation is at the following
    position. An episode of n steps therefore takes n + 1 slots, the last for its final observation.
    Positions wrap at a large multiple of the slot count, so that an overwritten one is recognised.
    """

    observations: PyTree[Array]
    newest_position: Int[Array, "1 envs"]

    @classmethod
    def create(cls, observations: PyTree[Any], row_count: int) -> Self:
        """Allocate a ring for `row_count` steps, given the shapes of a rollout's `observations`."""
        rollout_length, env_count = jax.tree.leaves(observations)[0].shape[:2]
        slot_count = count_slots(row_count, rollout_length)
        slots = jax.tree.map(
            lambda leaf: jnp.zeros((slot_count, *leaf.shape[1:]), leaf.dtype), observations
        )
        return cls(slots, jnp.zeros((1, env_count), "int32"))

    @property
    def _slot_count(self) -> int:
        return get_batch_size(self.observations)

    @property
    def _position_modulus(self) -> int:
        return 2**30 // self._slot_count * self._slot_count

    def read(self, positions: Int[Array, "*batch"], env_index: ArrayLike) -> PyTree[Array]:
        """Return the observations at `positions` of the environments `env_index`."""
        return index_tree(self.observations, (positions % self._slot_count, env_index))

    def contains(self, positions: Int[Array, "time envs"]) -> Bool[Array, "time envs"]:
        """Return whether the observations at `positions` have not been overwritten."""
        return (self.newest_position - positions) % self._position_modulus < self._slot_count

    def append(
        self, observations: PyTree[Array], next_observations: PyTree[Array]
    ) -> tuple[Self, Int[Array, "time envs"]]:
        """Store a rollout's observations. Return the new ring, and the position of each step."""
        env_index = jnp.arange(self.newest_position.shape[1])

        # The values are compared, because a resumed run may start an episode without a `done`.
        def find_changes(current: Array, following: Array, newest: Array) -> Array:
            previous = jnp.concatenate([newest, following[:-1]])
            return (current != previous).reshape(*current.shape[:2], -1).any(-1)

        newest = self.read(self.newest_position, env_index)
        changes = jax.tree.map(find_changes, observations, next_observations, newest)
        is_new = jnp.stack(jax.tree.leaves(changes)).any(0)
        next_positions = self.newest_position + jnp.cumsum(1 + is_new, 0, dtype="int32")
        next_positions %= self._position_modulus
        positions = (next_positions - 1) % self._position_modulus
        slot_indices = jnp.concatenate([positions, next_positions]) % self._slot_count

        def write_slots(slots: Array, current: Array, following: Array) -> Array:
            values = jnp.concatenate([current, following], dtype=slots.dtype)
            return slots.at[slot_indices, env_index].set(values)

        slots = jax.tree.map(write_slots, self.observations, observations, next_observations)
        return type(self)(slots, next_positions[-1:]), positions
