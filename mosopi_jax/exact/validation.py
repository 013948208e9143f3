"""Argument validation. Shapes are always checked, and values unless they are traced."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from mosopi_jax.errors import InputError
from mosopi_jax.numerics import Number
from mosopi_jax.validation import check_range, is_real_dtype


def check_in_interval(
    name: str, value: ArrayLike, allow_infinity: bool = False, **limits: float
) -> None:
    """Apply `check_range` to `value`, unless it is being traced."""
    if not isinstance(value, jax.core.Tracer):
        check_range(value, name, allow_infinity, **limits)


def check_scalar(name: str, value: Number, allow_infinity: bool = False, **limits: float) -> None:
    """Apply `check_in_interval`, and reject an array, which would broadcast over the MDP's axes."""
    check_in_interval(name, value, allow_infinity, **limits)
    if np.size(value) != 1:
        raise InputError(f"{name} must be a scalar; got shape {np.shape(value)} (use jax.vmap)")


def check_instance(name: str, value: Any, expected_type: type) -> None:
    if not isinstance(value, expected_type):
        raise InputError(
            f"{name} must be an instance of exact.{expected_type.__name__}; got {value!r}"
        )


def get_shape(name: str, value: Any) -> tuple[int, ...]:
    """Return the shape of `value`: an array or nested sequence of real numbers or booleans."""
    try:
        # A sequence may hold tracers, which NumPy cannot convert.
        array = value if isinstance(value, jax.Array | np.ndarray) else jnp.asarray(value)
        if array.dtype == bool or is_real_dtype(array.dtype):
            return array.shape
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{name} must be an array of real numbers; got {value!r}")


def check_shape(name: str, value: Any, expected_shape: tuple[int, ...]) -> None:
    if (shape := get_shape(name, value)) != expected_shape:
        raise InputError(f"{name} must have shape {expected_shape}; got {shape}")


def check_distributions(name: str, probabilities: ArrayLike) -> None:
    """Check that the last axis holds distributions, unless `probabilities` is being traced."""
    if isinstance(probabilities, jax.core.Tracer):
        return
    sums, minima = np.asarray(probabilities).sum(-1), np.asarray(probabilities).min(-1)
    is_invalid = ~(abs(sums - 1) <= 1e-5) | (minima < 0)
    if is_invalid.any():
        index = tuple(map(int, np.argwhere(is_invalid)[0]))
        reason = f"contains {minima[index]:g}" if minima[index] < 0 else f"sums to {sums[index]:g}"
        raise InputError(f"{name}{list(index) or ''} is not a distribution: it {reason}")
