"""Noise on a task's observations, and a history of them."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from mosopi_jax.errors import InputError

NoiseScale = float | tuple[float, ...]
"""A standard deviation: one for all entries of an array, or one per entry of its last axis."""


def _is_float(value: Array) -> bool:
    return jnp.issubdtype(jnp.result_type(value), jnp.floating)


def _add_array_noise(value: Array, scale: Any, key: PRNGKeyArray, name: str) -> Array:
    if not _is_float(value):
        raise InputError(f"{name} applies only to floats; got an array of {jnp.result_type(value)}")
    shape, dtype = jnp.shape(value), jnp.result_type(value)
    if np.shape(scale) not in ((), shape[-1:]):
        raise InputError(
            f"{name} must be one number, or one per entry of the last axis of an observation of"
            f" shape {shape}; got {len(scale)} numbers"
        )
    return value + jnp.asarray(scale, dtype) * jax.random.normal(key, shape, dtype)


def add_noise(
    observation: PyTree[Array],
    scales: NoiseScale | Mapping[str, Any],
    excluded_keys: tuple[str, ...],
    key: PRNGKeyArray,
    name: str = "observation_noise",
) -> PyTree[Array]:
    """Add independent Gaussian noise to an observation.

    Args:
        observation: An array, or a dictionary of observations.
        scales: The task's `observation_noise`. Unless it is a mapping by key, it applies to every
            floating-point array outside `excluded_keys`.
        excluded_keys: Top-level keys of the observation.
        key: Random key.
        name: The name of `scales` in error messages.
    """
    names = sorted(observation) if isinstance(observation, Mapping) else []
    if isinstance(scales, Mapping):
        if unknown_names := sorted(set(scales) - set(names)):
            raise InputError(
                f"{name} has the keys {unknown_names}, but the observation"
                + (f"'s keys are {names}" if names else " is not a dictionary")
            )
    elif not np.any(scales):
        return observation
    elif not names:
        return _add_array_noise(observation, scales, key, name)
    else:
        scales = {
            each: scales
            for each, value in observation.items()
            if each not in excluded_keys and (isinstance(value, Mapping) or _is_float(value))
        }
    return dict(observation) | {
        each: add_noise(observation[each], scales[each], (), subkey, f"{name}[{each!r}]")
        for each, subkey in zip(names, jax.random.split(key, len(names)), strict=True)
        if each in scales
    }


def stack_history(
    observation: PyTree[Array],
    previous_stack: PyTree[Array],
    length: int,
    excluded_keys: tuple[str, ...] = (),
) -> PyTree[Array]:
    """Concatenate the last observations along their last axis, oldest first.

    Args:
        observation: The newest observation: an array, or a dictionary of observations.
        previous_stack: The previous result. None, at a reset, repeats `observation`.
        length: The number of observations in the stack.
        excluded_keys: The top-level keys that keep only their newest value.
    """
    if isinstance(observation, Mapping):
        return dict(observation) | {
            name: stack_history(value, previous_stack and previous_stack[name], length)
            for name, value in observation.items()
            if name not in excluded_keys
        }
    frame = jnp.atleast_1d(observation)
    if previous_stack is None:
        return jnp.tile(frame, length)
    return jnp.concatenate([previous_stack[..., frame.shape[-1] :], frame], axis=-1)
