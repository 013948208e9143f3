"""Range checks of numeric arguments. This module must not import JAX."""

import contextlib
import operator
import sys
from typing import Any

import numpy as np

from mosopi_jax.errors import InputError

_COMPARISONS = {
    "above": operator.gt,
    "at_least": operator.ge,
    "below": operator.lt,
    "at_most": operator.le,
}


def is_real_dtype(dtype: Any) -> bool:
    """Return whether `dtype` is an integer or floating-point NumPy dtype, bfloat16 included."""
    return isinstance(dtype, np.dtype) and dtype.kind != "b" and np.can_cast(dtype, np.float64)


def check_range(value: Any, name: str, allow_infinity: bool = False, **limits: float) -> None:
    """Raise `InputError` unless `value` is a real number, or an array of them, within `limits`.

    Args:
        value: The value to check. Booleans and NaN are invalid.
        name: The parameter's name in the error message.
        allow_infinity: Whether an infinite value within `limits` is valid.
        **limits: The valid range, as any of `above`, `at_least`, `below` and `at_most`.
    """
    if isinstance(value, int | float) and not isinstance(value, bool):
        elements = np.array([value], object)  # compares integers of any size exactly
    elif is_real_dtype(getattr(value, "dtype", None)):
        elements = np.asarray(value, np.float64).ravel()
    else:
        raise InputError(f"{name} must be a number; got {value!r}")

    def require_all(is_valid: np.ndarray, requirement: str) -> None:
        if not is_valid.all():
            invalid_element = np.ravel(value)[~is_valid][0]
            raise InputError(f"{name} must be {requirement}; got {invalid_element!s}")

    require_all(elements == elements, "a number")
    if not allow_infinity:
        require_all(abs(elements) <= sys.float_info.max, "a finite number")
    interval = " and ".join(f"{key.replace('_', ' ')} {limit:,}" for key, limit in limits.items())
    for key, limit in limits.items():
        require_all(_COMPARISONS[key](elements, limit), interval)


def convert_numpy_integer(value: Any) -> Any:
    """Return a NumPy integer as an `int`, whose products cannot overflow, and others unchanged."""
    return int(value) if isinstance(value, np.integer) else value


def require_integer(value: Any, name: str, **limits: float) -> int:
    """Return `value` as an `int`, or raise `InputError` unless it is an integer within `limits`.

    Args:
        value: A Python, NumPy or JAX scalar. Booleans and floats are invalid.
        name: The parameter's name in the error message.
        **limits: The valid range, as in `check_range`.
    """
    integer = None
    with contextlib.suppress(TypeError):
        integer = None if isinstance(value, bool) else operator.index(value)
    if integer is None:
        raise InputError(f"{name} must be an integer; got {value!r}")
    check_range(integer, name, allow_infinity=False, **limits)
    return integer
