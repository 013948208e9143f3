"""Process-wide JAX configuration, which the command line applies and the library must not."""

import contextlib
import importlib
import os
import sys
from pathlib import Path

from mosopi_jax.config.parsing import parse_int
from mosopi_jax.errors import InputError


def enable_compilation_cache() -> None:
    """Cache compiled programs and simulator traces on disk, unless JAX's cache is disabled."""
    import jax
    import platformdirs

    from mosopi_jax.numerics import trace_cache

    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("mosopi"))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    cache_directory = jax.config.values["jax_compilation_cache_dir"]
    if jax.config.values["jax_enable_compilation_cache"] and "://" not in cache_directory:
        trace_cache.directory = Path(cache_directory, "traces")


def configure_jax(run_count: int, env_name: str, distributed: str | None) -> None:
    """Set up JAX's cache and devices for training. Call this before JAX's first computation.

    Args:
        run_count: The number of runs in the sweep, which bounds the number of CPU devices.
        env_name: The environment's name, as `make` takes it.
        distributed: The value of `--distributed`, or None for a single process.
    """
    import jax

    from mosopi_jax.config.cpu_count import get_cpu_count

    enable_compilation_cache()
    # Only for these suites, because a custom environment might use MJX's Warp backend.
    if env_name.lower().startswith(("brax:", "playground:")):
        _import_mjx_without_warp()
    is_device_count_set = jax.config.values["jax_num_cpu_devices"] > 0
    is_device_count_set |= "device_count" in os.environ.get("XLA_FLAGS", "")
    if distributed is not None:
        jax.distributed.initialize(*_parse_distributed_args(distributed))
    elif run_count > 1 and not is_device_count_set:
        # One device per core: parallel runs are faster than small matmuls split across threads.
        with contextlib.suppress(RuntimeError):  # custom code has already initialised the backend
            jax.config.update("jax_num_cpu_devices", min(run_count, get_cpu_count()))


def _import_mjx_without_warp() -> None:
    """Skip MJX's import of Warp, which takes seconds. No engine uses MJX's Warp backend."""
    if "warp" not in sys.modules:
        sys.modules["warp"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("mosopi_jax.envs.physics.mjx_internals")
        finally:
            del sys.modules["warp"]


def _parse_distributed_args(text: str) -> tuple:
    """Return the positional arguments of `jax.distributed.initialize`."""
    if not text:
        return ()
    address, *numbers = text.split(",")
    if len(numbers) != 2 or ":" not in address:
        raise InputError(f"--distributed takes HOST:PORT,COUNT,INDEX; got {text!r}")
    process_count, process_index = (
        parse_int(number, "--distributed", at_least=0) for number in numbers
    )
    if process_index >= process_count:
        raise InputError(
            f"--distributed: INDEX counts from 0, so it must be below COUNT ({process_count});"
            f" got {process_index}"
        )
    return address, process_count, process_index
