"""Conversion of Gymnasium's spaces, and of their elements."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from gymnasium import spaces
from jaxtyping import PyTree

from mosopi_jax.errors import InputError
from mosopi_jax.spaces import (
    ActionSpace,
    ArraySpace,
    Box,
    Discrete,
    MultiDiscrete,
    ObservationSpace,
    Tensor,
)

_ARRAY_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


def map_space(function: Callable[[Any], Any], space: Any, path: str) -> PyTree:
    """Apply `function` to the array spaces in `space`, and nest the results like its elements.

    Args:
        function: Takes a `Box`, `Discrete`, `MultiDiscrete` or `MultiBinary` of Gymnasium.
        space: One of these, or any nesting of them in `Tuple` and `Dict`.
        path: The name of `space` in error messages.
    """
    if isinstance(space, _ARRAY_SPACES) and 0 not in space.shape:
        return function(space)
    if isinstance(space, spaces.Tuple) and len(space):
        return tuple(map_space(function, item, f"{path}[{i}]") for i, item in enumerate(space))
    if isinstance(space, spaces.Dict) and len(space) and all(isinstance(k, str) for k in space):
        return {key: map_space(function, item, f"{path}[{key!r}]") for key, item in space.items()}
    raise InputError(
        f"{path} must be a non-empty Box, Discrete, MultiDiscrete, MultiBinary, Tuple, or Dict with"
        f" string keys, from gymnasium.spaces; got {space!r}"
    )


def _convert_discrete_space(space: Any) -> Discrete | MultiDiscrete:
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n), int(space.start))
    if isinstance(space, spaces.MultiBinary):
        return MultiDiscrete(np.full(space.shape, 2).ravel())
    return MultiDiscrete(space.nvec.ravel(), space.start.ravel())


def convert_observation_space(space: Any) -> ObservationSpace:
    """Return the equivalent of Gymnasium's `space`, with dtypes of at most 32 bits."""

    def convert_leaf(leaf: Any) -> ArraySpace:
        if isinstance(leaf, spaces.Box):
            return Tensor(leaf.shape, leaf.dtype.name.replace("64", "32"))
        if isinstance(leaf, spaces.MultiBinary):
            return Tensor(leaf.shape, "bool")
        return _convert_discrete_space(leaf)

    return map_space(convert_leaf, space, "observation_space")


def convert_observation(space: ObservationSpace, observation: Any, batch_shape: tuple = ()) -> Any:
    """Return a copy of Gymnasium's `observation`, as an element of the converted `space`."""
    if isinstance(space, Mapping):
        return {k: convert_observation(v, observation[k], batch_shape) for k, v in space.items()}
    if isinstance(space, tuple):
        pairs = zip(space, observation, strict=True)
        return tuple(convert_observation(*pair, batch_shape) for pair in pairs)
    return np.array(observation, space.dtype).reshape(batch_shape + space.shape)


def check_observation(space: Any, observation: Any, path: str = "observation") -> None:
    """Raise `InputError` unless `observation` has the nesting and shapes of Gymnasium's `space`."""
    if isinstance(space, spaces.Dict):
        if not (isinstance(observation, Mapping) and set(space) <= set(observation)):
            actual = list(observation) if isinstance(observation, Mapping) else type(observation)
            raise InputError(f"{path} must be a dictionary with keys {list(space)}; got {actual}")
        for key, item in space.items():
            check_observation(item, observation[key], f"{path}[{key!r}]")
    elif isinstance(space, spaces.Tuple):
        if not (
            isinstance(observation, tuple | list | np.ndarray) and len(observation) == len(space)
        ):
            raise InputError(f"{path} must be a tuple of length {len(space)}; got {observation!r}")
        for index, item in enumerate(space):
            check_observation(item, observation[index], f"{path}[{index}]")
    elif np.shape(observation) != space.shape:
        raise InputError(f"{path} has shape {np.shape(observation)}, but its space is {space}")


class ActionConverter:
    """Represents an action space of Gymnasium by one array.

    The arrays of a `Tuple` or `Dict` are flattened and concatenated, with keys in sorted order.

    Args:
        space: Gymnasium's action space.
    """

    def __init__(self, space: Any) -> None:
        self._leaves, self._structure = jax.tree.flatten(
            map_space(lambda leaf: leaf, space, "action_space")
        )
        self._split_indices = np.cumsum([np.prod(x.shape, dtype=int) for x in self._leaves])[:-1]
        self.space = self._convert_space(space)

    def _convert_space(self, space: Any) -> ActionSpace:
        are_boxes = [isinstance(leaf, spaces.Box) for leaf in self._leaves]
        if all(are_boxes):
            return self._convert_boxes(space)
        if any(are_boxes):
            raise InputError(f"action_space cannot mix Box with discrete spaces; got {space}")
        if isinstance(space, spaces.Discrete):
            return _convert_discrete_space(space)
        factors = list(map(_convert_discrete_space, self._leaves))
        counts = [factor.n if isinstance(factor, Discrete) else factor.nvec for factor in factors]
        return MultiDiscrete(np.hstack(counts), np.hstack([factor.start for factor in factors]))

    def _convert_boxes(self, space: Any) -> Box:
        if not all(leaf.is_bounded() for leaf in self._leaves):
            raise InputError(
                f"action_space must have finite bounds; got {space}. Remove any ClipAction wrapper,"
                " as actions are always clipped, or set bounds with TransformAction"
            )
        low = np.concatenate([leaf.low.ravel() for leaf in self._leaves], dtype=float)
        high = np.concatenate([leaf.high.ravel() for leaf in self._leaves], dtype=float)
        return Box(low, high, space.shape or len(low))

    def convert_actions(self, actions: np.ndarray, batch_shape: tuple = ()) -> Any:
        """Return a copy of `actions`, which are in `self.space`, in Gymnasium's space."""

        def convert_leaf(space: Any, values: np.ndarray) -> np.ndarray:
            values = values.reshape(batch_shape + space.shape)
            if isinstance(space, spaces.Box):  # a float32 bound may be outside a float64 one
                values = values if space.dtype.kind == "f" else np.rint(values)
                values = np.clip(values, space.low, space.high)
            return np.array(values, space.dtype)[()]

        flat_actions = np.reshape(actions, (*batch_shape, -1))
        leaves = np.split(flat_actions, self._split_indices, axis=-1)
        return jax.tree.unflatten(self._structure, map(convert_leaf, self._leaves, leaves))
