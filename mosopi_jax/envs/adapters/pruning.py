"""A third-party `reset` and `step`, with the state pruned to the leaves that later steps read."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from mosopi_jax.envs.error_context import check_same_structure, wrap_user_errors
from mosopi_jax.envs.protocol import Outcome, Scene
from mosopi_jax.numerics.trace_cache import cache_trace
from mosopi_jax.numerics.tracing import eliminate_dead_code, trace_once
from mosopi_jax.spaces import ActionSpace

PrunedState = tuple[Array, ...]
"""The live leaves of a third-party environment's state."""


@dataclasses.dataclass(frozen=True)
class _StateLayout:
    """The type of the full state, and the indices of its leaves that are carried between steps."""

    structure: Any
    leaf_types: list[jax.ShapeDtypeStruct]
    live_indices: list[int]

    def prune_state(self, full_state: PyTree) -> PrunedState:
        leaves = jax.tree.leaves(full_state)
        return tuple(
            jnp.asarray(leaves[index], self.leaf_types[index].dtype) for index in self.live_indices
        )


class PrunedDynamics:
    """`reset` and `step` on a `PrunedState`, each traced once.

    A simulator's state is mostly workspace, which auto-reset would select at every step and every
    checkpoint would store. It also has empty arrays, which Orbax cannot save. Only the leaves on
    which a later outcome or the pose depends are kept.

    Args:
        reset: Maps a key to the full state and its observation.
        step: Maps the full state, an action and a key to the next full state and an `Outcome`.
        action_space: The space of the actions that `step` takes.
        scene: The scene for rendering, whose `pose` takes the full state.
        get_fingerprint: Identifies the functions across processes; see `cache_trace`.
        get_persistent: Maps the full state to the part of it that `reset_from` keeps.
    """

    def __init__(
        self,
        reset: Callable,
        step: Callable,
        action_space: ActionSpace,
        scene: Scene | None = None,
        get_fingerprint: Callable[[], tuple] | None = None,
        get_persistent: Callable[[PyTree], PyTree] = lambda _: (),
    ) -> None:
        self.scene, self.action_space, self._get_persistent = scene, action_space, get_persistent
        self._full_reset, self._full_step = trace_once(reset), trace_once(step)
        self.reset = cache_trace(trace_once(self._reset), get_fingerprint)
        self.step = cache_trace(trace_once(self._step), get_fingerprint)
        # Errors are raised here. A stored trace gives the indices without tracing the simulator.
        select_persistent = cache_trace(self._select_persistent, get_fingerprint)
        self.persistent_indices = frozenset(
            jax.eval_shape(lambda: select_persistent(self.reset(jax.random.key(0))[0]))
        )

    def reset_from(
        self, previous_state: PrunedState, key: PRNGKeyArray
    ) -> tuple[PrunedState, PyTree[Array]]:
        """Reset, and then restore the persistent leaves. The observation is that of `reset`.

        Args:
            previous_state: The last state of the previous episode.
            key: Random key of the reset.
        """
        state, observation = self.reset(key)
        leaves = (
            previous_state[index] if index in self.persistent_indices else leaf
            for index, leaf in enumerate(state)
        )
        return tuple(leaves), observation

    def expand_state(self, state: PrunedState) -> PyTree:
        """Return the full state, with zeros for the pruned leaves.

        Args:
            state: From `reset` or `step`.
        """
        layout = self._layout
        live_leaves = dict(zip(layout.live_indices, state, strict=True))
        return layout.structure.unflatten(
            live_leaves[index] if index in live_leaves else jnp.zeros_like(leaf_type)
            for index, leaf_type in enumerate(layout.leaf_types)
        )

    def _select_persistent(self, state: PrunedState) -> dict[int, Array]:
        layout = self._layout
        index_tree = layout.structure.unflatten(range(len(layout.leaf_types)))
        full_indices = jax.tree.leaves(self._get_persistent(index_tree))
        return {
            index: state[index]
            for index, full_index in enumerate(layout.live_indices)
            if full_index in full_indices
        }

    def _reset(self, key: PRNGKeyArray) -> tuple[PrunedState, PyTree[Array]]:
        layout = self._layout  # traced first, as it reports the environment's errors as InputError
        full_state, observation = self._full_reset(key)
        return layout.prune_state(full_state), observation

    def _step(
        self, state: PrunedState, action: Array, key: PRNGKeyArray
    ) -> tuple[PrunedState, Outcome]:
        full_state, outcome = self._full_step(self.expand_state(state), action, key)
        return self._layout.prune_state(full_state), outcome

    @functools.cached_property
    def _layout(self) -> _StateLayout:
        key = jax.eval_shape(lambda: jax.random.key(0))
        action = jax.ShapeDtypeStruct(self.action_space.shape, self.action_space.dtype)
        with wrap_user_errors("reset"):
            initial_type, _ = jax.eval_shape(self._full_reset, key)
        with wrap_user_errors("step"):
            initial_type = jax.tree.map(_promote_types, initial_type, initial_type)
            next_type, outcome_type = jax.eval_shape(self._full_step, initial_type, action, key)
            check_same_structure("state", initial_type, next_type, ("shape",))
            state_type = jax.tree.map(_promote_types, initial_type, next_type)
            step_jaxpr = jax.make_jaxpr(self._full_step)(state_type, action, key).jaxpr
        pose_jaxpr = jax.make_jaxpr(self.scene.pose if self.scene else lambda _: ())(state_type)
        leaf_types, structure = jax.tree.flatten(state_type)
        # Leaves that only metrics read come last, so that the others keep their checkpoint keys.
        outcome_mask = jax.tree.map(lambda _: True, outcome_type)
        metrics_mask = dict.fromkeys(outcome_mask.metrics, False)
        masks = dataclasses.replace(outcome_mask, metrics=metrics_mask), outcome_mask
        used_indices = dict.fromkeys(
            index
            for mask in masks[: 1 + bool(metrics_mask)]
            for index in _find_used_leaves(step_jaxpr, pose_jaxpr.jaxpr, jax.tree.leaves(mask))
        )
        live_indices = [index for index in used_indices if leaf_types[index].size]
        return _StateLayout(structure, leaf_types, live_indices)


def _find_used_leaves(step_jaxpr: Any, pose_jaxpr: Any, outcome_mask: list[bool]) -> list[int]:
    """Find the state leaves that the pose or any later outcome reads, by fixed-point iteration."""
    _, pose_mask = eliminate_dead_code(pose_jaxpr)
    previous_mask, used_mask = None, pose_mask
    while used_mask != previous_mask:
        _, step_mask = eliminate_dead_code(step_jaxpr, used_mask + outcome_mask)
        previous_mask, used_mask = used_mask, list(map(max, pose_mask, step_mask))
    return [index for index, is_used in enumerate(used_mask) if is_used]


def _promote_types(left: jax.ShapeDtypeStruct, right: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Return the common type, never a weak one: `reset` may initialise a float to the integer 0."""
    dtype = left.dtype if left.dtype == right.dtype else jnp.promote_types(left.dtype, right.dtype)
    return jax.ShapeDtypeStruct(left.shape, dtype)
