"""Compiling a run's programs concurrently, with the compiler options of the platform."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from mosopi_jax.numerics.backend import get_platform

COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    # LLVM's later passes take a third of the compilation time, and do not speed up these kernels.
    "cpu": {"xla_backend_optimization_level": 1},
    # Compiling and autotuning Triton's GEMMs takes longer than they save on networks this small.
    "gpu": {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0},
}

_MAX_CACHED_PROGRAMS = 12  # those of four runs; each program holds hundreds of memory mappings


@functools.lru_cache(_MAX_CACHED_PROGRAMS)
def _get_jitted_function(
    function: Callable, static_args: tuple, donate_argnums: tuple, platform: str, signature: Any
) -> Any:
    """JAX caches a program while its function is alive, so each `signature` gets a new function."""
    optimisations_disabled = jax.config.read("jax_disable_most_optimizations")
    options = {} if optimisations_disabled else COMPILER_OPTIONS.get(platform, {})

    def call_function(*arguments: Any) -> Any:
        return function(*static_args, *arguments)

    call_function.__name__ = getattr(function, "__name__", "call_function")
    return jax.jit(call_function, donate_argnums=donate_argnums, compiler_options=options)


def trace_function(
    function: Callable, static_args: tuple, *arguments: Any, donate_argnums: tuple = ()
) -> jax.stages.Traced:
    """Trace `function(*static_args, *arguments)` as a program of `arguments`.

    Args:
        function: The function to trace. The program takes its name.
        static_args: Its leading arguments, which must be hashable.
        *arguments: Its other arguments: pytrees of arrays or of `jax.ShapeDtypeStruct`.
        donate_argnums: The indices in `arguments` whose buffers the program may reuse.
    """
    leaves, structure = jax.tree.flatten(arguments)
    signature = structure, tuple(getattr(leaf, "shape", ()) for leaf in leaves)
    jitted = _get_jitted_function(function, static_args, donate_argnums, get_platform(), signature)
    return jitted.trace(*arguments)


def compile_async(traced: jax.stages.Traced) -> Future:
    """Compile `traced` in a thread, so the next program can be traced and compiled meanwhile."""
    executor = ThreadPoolExecutor(1)
    executable = executor.submit(traced.lower().compile)
    executor.shutdown(wait=False)
    return executable
