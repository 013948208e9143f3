"""Calls of impure Python functions from compiled programs."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, PyTree

from mosopi_jax.numerics.backend import has_accelerator


def call_host(function: Callable, result_types: PyTree, *arguments: Array) -> PyTree[Array]:
    """Call `function(*arguments)` on the host, once each time that the program reaches this point.

    Args:
        function: Takes NumPy arrays, which are valid only during the call. Its results are
            broadcast and cast to `result_types`.
        result_types: A pytree whose leaves have `shape` and `dtype`.
        *arguments: Arrays. Only data dependencies order several calls.
    """
    result_types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), result_types)
    leaf_types, structure = jax.tree.flatten(result_types)

    def write_results(_context: object, buffers: list, *arrays: Any) -> None:
        results = jax.tree.leaves(function(*map(np.asarray, arrays)))
        for buffer, result in zip(buffers, results, strict=True):
            np.asarray(buffer)[...] = result

    def return_results(*arrays: Any) -> list[np.ndarray]:
        buffers = [np.empty(leaf.shape, leaf.dtype) for leaf in leaf_types]
        write_results(None, buffers, *arrays)
        return buffers

    if has_accelerator():  # NumPy cannot access its buffers
        return jax.tree.unflatten(structure, io_callback(return_results, leaf_types, *arguments))
    callback = buffer_callback(write_results, leaf_types, has_side_effect=True)
    return jax.tree.unflatten(structure, callback(*arguments))


def wait_for_callbacks() -> None:
    """Block until this thread's programs have made all their `call_host`, and discard any error."""
    try:
        jax.effects_barrier()
    except Exception:
        # JAX would raise it again at each barrier and at exit, until another such program has run.
        jax.jit(lambda: call_host(lambda: 0, jax.ShapeDtypeStruct((), "int32")))()
