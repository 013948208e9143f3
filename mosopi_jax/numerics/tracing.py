"""Operations on jaxprs: single tracing, dead-code elimination and memory estimates.

This is the only module that imports `dce_jaxpr`, which is outside JAX's stable API.
"""

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.interpreters.partial_eval import dce_jaxpr

from mosopi_jax.numerics.backend import get_platform


def eliminate_dead_code(
    jaxpr: Any, used_outputs: Sequence[bool] | None = None, keep_inputs: bool = False
) -> tuple[Any, list[bool]]:
    """Return a jaxpr without its unused equations, and the mask of the inputs that it keeps.

    Args:
        jaxpr: An open jaxpr.
        used_outputs: Mask of the outputs to keep; by default all.
        keep_inputs: Whether to keep unused inputs, so that the signature is unchanged.
    """
    if used_outputs is None:
        used_outputs = [True] * len(jaxpr.outvars)
    return dce_jaxpr(jaxpr, used_outputs, instantiate=keep_inputs)


def trace_once(function: Callable) -> Callable:
    """Like `jax.jit`, with full-precision products, no dead code, and one trace per signature.

    Tracing a simulator takes seconds. `jit` alone traces again under another matmul precision or
    sharding, and `vmap` then transforms every equation again, used or not.

    Args:
        function: A pure function of pytrees of arrays.
    """

    @functools.cache
    def trace_signature(structure: Any, leaf_types: tuple, *context: Any) -> Callable:
        arguments = jax.tree.unflatten(structure, leaf_types)
        ignore_warnings = warnings.catch_warnings(action="ignore", category=FutureWarning)
        # TF32 products, the default on GPUs, are too coarse for a constraint solver.
        with jax.default_matmul_precision("highest"), ignore_warnings:
            closed_jaxpr, outputs = jax.make_jaxpr(jax.jit(function), return_shape=True)(*arguments)
        jaxpr, _ = eliminate_dead_code(closed_jaxpr.jaxpr, keep_inputs=True)
        output_structure: Any = jax.tree.structure(outputs)
        return lambda leaves: output_structure.unflatten(
            jax.core.eval_jaxpr(jaxpr, closed_jaxpr.consts, *leaves)
        )

    @jax.jit
    def call(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        leaf_types = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        context = jax.config.jax_enable_x64, jax.sharding.get_abstract_mesh(), get_platform()
        return trace_signature(structure, leaf_types, *context)(leaves)

    return call


def count_bytes(tree: Any) -> int:
    """Return the total size in bytes of the arrays in a pytree.

    Args:
        tree: A pytree of arrays or abstract arrays. Leaves without a dtype are ignored.
    """
    arrays = (leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype"))
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in arrays)


def _iterate_subjaxprs(equation: Any) -> Iterator[Any]:
    parameters = (getattr(value, "jaxpr", value) for value in jax.tree.leaves(equation.params))
    return (parameter for parameter in parameters if hasattr(parameter, "eqns"))


def estimate_peak_bytes(jaxpr: Any, in_place_arrays: Sequence[Any] = ()) -> int:
    """Estimate the peak memory of a jaxpr by a backward liveness analysis. XLA's fusion needs less.

    Args:
        jaxpr: An open jaxpr. Its inputs are not counted.
        in_place_arrays: Inputs that are updated in place. No value of their types is counted.
    """
    in_place_types = [(array.shape, array.dtype) for array in in_place_arrays]

    def count_new_bytes(aval: Any) -> int:
        is_in_place = hasattr(aval, "dtype") and (aval.shape, aval.dtype) in in_place_types
        return 0 if is_in_place else count_bytes(aval)

    used_ids = {id(var) for var in jaxpr.outvars}
    bytes_by_id = {
        id(var): count_new_bytes(var.aval) for equation in jaxpr.eqns for var in equation.outvars
    }
    live_bytes = peak_bytes = sum(bytes_by_id.get(var_id, 0) for var_id in used_ids)
    for equation in reversed(jaxpr.eqns):
        output_ids = [id(var) for var in equation.outvars if id(var) in used_ids]
        if output_ids:
            new_input_ids = {id(var) for var in equation.invars} - used_ids
            used_ids |= new_input_ids
            live_bytes += sum(bytes_by_id.get(var_id, 0) for var_id in new_input_ids)
            inner_peaks = (
                estimate_peak_bytes(inner, in_place_arrays)
                for inner in _iterate_subjaxprs(equation)
            )
            workspace_bytes = max([equation.params.get("workspace_bytes", 0), *inner_peaks])
            peak_bytes = max(peak_bytes, live_bytes + workspace_bytes)
            live_bytes -= sum(bytes_by_id[var_id] for var_id in output_ids)
    return peak_bytes
