"""Observation and action spaces."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from mosopi_jax.errors import InputError
from mosopi_jax.validation import check_range, is_real_dtype, require_integer

ACTION_MASK_KEY = "action_mask"
"""The key of a dictionary observation that is nonzero for each legal discrete action."""

_MAX_BOX_SIZE = 2**24
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


@dataclasses.dataclass(frozen=True)
class Discrete:
    """`n` consecutive integers, as an action space or an observation space.

    Args:
        n: The number of values, at least 1. Networks receive such an observation one-hot.
        start: The smallest value.
    """

    n: int
    start: int = 0

    shape = ()
    dtype = "int32"

    def __post_init__(self) -> None:
        if not isinstance(self.n, jax.core.Tracer):
            n = require_integer(self.n, "Discrete.n", at_least=1, below=2**31)
            object.__setattr__(self, "n", n)
        start = require_integer(self.start, "Discrete.start", at_least=-(2**31), below=2**31)
        object.__setattr__(self, "start", start)

    def __repr__(self) -> str:
        return f"Discrete(n={self.n}{f', start={self.start}' if self.start else ''})"

    @property
    def size(self) -> int:
        """The length of an action mask, and of a policy's output."""
        return self.n

    def from_unit(self, index: Int[Array, "*batch"]) -> Int[Array, "*batch"]:
        """Map the `index` of a policy or critic, which counts from 0, to this space."""
        return index + self.start if self.start else index

    def to_unit(self, value: Int[Array, "*batch"]) -> Int[Array, "*batch"]:
        """Return the index of `value`: the inverse of `from_unit`."""
        return value - self.start if self.start else value

    def encode_one_hot(self, value: Int[Array, "*batch"]) -> Float[Array, "*batch size"]:
        """Return the one-hot vector of `value`."""
        return jax.nn.one_hot(self.to_unit(value), self.n)


@dataclasses.dataclass(frozen=True, init=False)
class MultiDiscrete:
    """Integer vectors whose element i is in `Discrete(nvec[i], start[i])`: actions or observations.

    Args:
        nvec: The number of values of each factor, at least 1. Networks receive each factor of an
            observation one-hot.
        start: The smallest value of each factor; by default 0.
    """

    nvec: tuple[int, ...]
    start: tuple[int, ...]

    dtype = "int32"

    def __init__(
        self, nvec: Sequence[int] | np.ndarray, start: Sequence[int] | np.ndarray | None = None
    ) -> None:
        counts = _convert_integers(nvec, "MultiDiscrete.nvec", at_least=1)
        if not counts:
            raise InputError("MultiDiscrete.nvec must have at least one element")
        start = (0,) * len(counts) if start is None else start
        start = _convert_integers(start, "MultiDiscrete.start", at_least=-(2**31))
        if len(start) != len(counts):
            raise InputError(f"MultiDiscrete.start must have {len(counts)} elements; got {start}")
        object.__setattr__(self, "nvec", counts)
        object.__setattr__(self, "start", start)

    def __repr__(self) -> str:
        start = f", start={self.start}" if any(self.start) else ""
        return f"MultiDiscrete(nvec={self.nvec}{start})"

    @property
    def shape(self) -> tuple[int]:
        return (len(self.nvec),)

    @property
    def size(self) -> int:
        """The length of an action mask, and of a policy's output: the sum of `nvec`."""
        return sum(self.nvec)

    def from_unit(self, indices: Int[Array, "*batch factors"]) -> Int[Array, "*batch factors"]:
        """Map the `indices` of a policy or critic, which count from 0, to this space."""
        return indices + np.array(self.start, self.dtype) if any(self.start) else indices

    def to_unit(self, value: Int[Array, "*batch factors"]) -> Int[Array, "*batch factors"]:
        """Return the indices of `value`: the inverse of `from_unit`."""
        return value - np.array(self.start, self.dtype) if any(self.start) else value

    def encode_one_hot(self, value: Int[Array, "*batch factors"]) -> Float[Array, "*batch size"]:
        """Concatenate the one-hot vectors of the factors of `value`."""
        factor_indices = np.repeat(np.arange(len(self.nvec)), self.nvec)
        all_indices = np.concatenate([np.arange(count, dtype=self.dtype) for count in self.nvec])
        return (jnp.asarray(self.to_unit(value))[..., factor_indices] == all_indices).astype(float)

    def split_factors(self, values: Shaped[Array, " size"]) -> Shaped[Array, "factors max_n"]:
        """Arrange `values` in one row per factor, and pad the shorter rows with zeros."""
        rows = jnp.split(values, np.cumsum(self.nvec[:-1], dtype=int))
        padding = np.zeros(max(self.nvec), values.dtype)
        return jnp.stack([jnp.concatenate([row, padding[len(row) :]]) for row in rows])


def _convert_bounds(value: Any, name: str) -> np.ndarray:
    try:
        bounds = np.asarray(value)
    except (TypeError, ValueError):
        bounds = np.empty(0)
    if not (bounds.size and is_real_dtype(bounds.dtype)):
        raise InputError(f"{name} must be a number or a non-empty array of numbers; got {value!r}")
    check_range(bounds, name)
    if (abs(bounds.astype(np.float64)) > _MAX_FLOAT32).any():
        raise InputError(f"{name} must be finite in float32; got {value!r}")
    return bounds


@dataclasses.dataclass(frozen=True, init=False)
class Box:
    """A continuous action space: arrays with finite bounds on each element.

    Args:
        low: The lower bounds, as a scalar or as an array of the actions' shape.
        high: The upper bounds, likewise. Each must exceed its lower bound.
        size: The length or the shape of an action, to which scalar bounds are broadcast.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]

    dtype = "float32"

    def __init__(
        self, low: ArrayLike | tuple, high: ArrayLike | tuple, size: int | tuple[int, ...] = 1
    ) -> None:
        low_bounds, high_bounds = _convert_bounds(low, "Box.low"), _convert_bounds(high, "Box.high")
        if isinstance(size, tuple) and size:
            shape = _convert_integers(size, "Box.size", at_least=1)
        else:
            shape = (require_integer(size, "Box.size", at_least=1),)
        require_integer(math.prod(shape), "Box.size", at_most=_MAX_BOX_SIZE)
        lengths = low_bounds.size, high_bounds.size, math.prod(shape)
        if len(set(lengths) - {1}) > 1:
            raise InputError(
                "the lengths of Box.low and Box.high, and Box.size, must be equal or 1;"
                " got {}, {} and {}".format(*lengths)
            )
        if math.prod(shape) == 1:
            shape = max(shape, low_bounds.shape, high_bounds.shape, key=_order_shapes)
        low_bounds, high_bounds = (
            np.broadcast_to(bounds.ravel(), max(lengths)) for bounds in (low_bounds, high_bounds)
        )
        if not (low_bounds.astype(np.float32) < high_bounds.astype(np.float32)).all():
            raise InputError(f"Box.low must be below Box.high in float32; got {low} and {high}")
        object.__setattr__(self, "low", tuple(map(float, low_bounds)))
        object.__setattr__(self, "high", tuple(map(float, high_bounds)))
        object.__setattr__(self, "shape", shape)

    @property
    def size(self) -> int:
        """The number of elements of an action. `low` and `high` are flat, with this length."""
        return len(self.low)

    def from_unit(self, action: Float[Array, "*batch size"]) -> Array:
        """Map the flat `action` of a policy or critic, in [-1, 1], to this space; clip it."""
        low, high = jnp.asarray(self.low), jnp.asarray(self.high)
        action = jnp.clip((high + low) / 2 + action * (high - low) / 2, low, high)
        return action.reshape(action.shape[:-1] + self.shape)

    def to_unit(self, action: Array) -> Float[Array, "*batch size"]:
        """Flatten `action`, and map it from [low, high] to [-1, 1]: the inverse of `from_unit`."""
        low, high = jnp.asarray(self.low), jnp.asarray(self.high)
        action = action.reshape(*action.shape[: -len(self.shape)], self.size)
        return (2 * action - high - low) / (high - low)


def _order_shapes(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape), len(shape)


def _convert_integers(values: Any, name: str, at_least: int) -> tuple[int, ...]:
    is_vector = getattr(values, "ndim", None) == 1
    if not (is_vector or isinstance(values, Sequence)) or isinstance(values, str | bytes):
        raise InputError(f"{name} must be a sequence of integers; got {values!r}")
    return tuple(
        require_integer(value, f"{name}[{index}]", at_least=at_least, below=2**31)
        for index, value in enumerate(values)
    )


def _get_dtype_name(value: Any) -> str:
    try:
        dtype = None if value is None else np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or not (dtype.kind == "b" or is_real_dtype(dtype)):
        raise InputError(f"Tensor.dtype must be a boolean, integer or float dtype; got {value!r}")
    return dtype.name


@dataclasses.dataclass(frozen=True, init=False)
class Tensor:
    """An observation space of arrays, without bounds.

    Args:
        shape: The shape of one observation.
        dtype: A boolean, integer or float dtype. Boolean observations are never standardised.
    """

    shape: tuple[int, ...]
    dtype: str

    def __init__(self, shape: Sequence[int] | np.ndarray, dtype: DTypeLike = "float32") -> None:
        object.__setattr__(self, "shape", _convert_integers(shape, "Tensor.shape", at_least=0))
        object.__setattr__(self, "dtype", _get_dtype_name(dtype))


type ActionSpace = Box | Discrete | MultiDiscrete
type ArraySpace = Tensor | Discrete | MultiDiscrete
type ObservationSpace = ArraySpace | Mapping[str, ObservationSpace] | tuple[ObservationSpace, ...]


def get_normalised_shape(space: ActionSpace) -> tuple[int, ...]:
    """Return the shape of the actions that `space.from_unit` takes."""
    return (space.size,) if isinstance(space, Box) else space.shape


def get_legal_actions(
    space: Discrete | MultiDiscrete, action_mask: ArrayLike | None
) -> Bool[ArrayLike, "*factors n"]:
    """Return which actions are legal, with one row per factor of a `MultiDiscrete` space.

    Args:
        space: The action space.
        action_mask: Nonzero for each legal action, or None. A mask that allows no action, as
            in a terminal state, allows all.
    """
    counts = np.array(space.nvec if isinstance(space, MultiDiscrete) else space.n)
    exists = np.arange(counts.max()) < counts[..., None]
    if action_mask is None:
        return exists
    mask = jnp.asarray(action_mask != 0, float)
    mask = space.split_factors(mask) if isinstance(space, MultiDiscrete) else mask
    return exists & ((mask > 0) | (mask.sum(-1, keepdims=True) == 0))
