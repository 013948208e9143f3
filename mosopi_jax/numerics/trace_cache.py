"""A disk cache of simulator and learner traces, so that later processes skip tracing.

JAX's compilation cache is keyed by the lowered program, so it saves neither tracing nor lowering.
`jax.export` stores both, but an exported function cannot be vmapped. The primitive here merges all
`vmap` axes, and is lowered to the export for the resulting number of instances.
"""

import contextlib
import dataclasses
import functools
import gzip
import hashlib
import math
import pickle
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

import mosopi_jax
from mosopi_jax.config.atomic_file import commit_file, create_staging_directory
from mosopi_jax.numerics.backend import get_platform
from mosopi_jax.numerics.tracing import estimate_peak_bytes
from mosopi_jax.numerics.trees import is_key

directory: Path | None = None
"""Where traces are stored; None disables the cache. Only the command line sets it, as a Python
program can alter a simulator in ways that no fingerprint covers."""


@functools.cache
def hash_package(package: ModuleType) -> str:
    """Hash the path, size and modification time of each file of a package, to detect edits.

    Args:
        package: An imported package.
    """
    files = (path for path in sorted(Path(package.__path__[0]).rglob("*.*")) if path.is_file())
    stats = [(path, path.stat()) for path in files if path.suffix != ".pyc"]
    description = [(str(path), stat.st_size, stat.st_mtime_ns) for path, stat in stats]
    return hashlib.sha256(repr(description).encode()).hexdigest()


def _load_or_compute[Value](
    cache_directory: Path, key: tuple, compute: Callable[[], Value]
) -> Value:
    path = cache_directory / hashlib.sha256(repr(key).encode()).hexdigest()
    try:
        return pickle.loads(gzip.decompress(path.read_bytes()))  # gzip verifies a checksum
    except (OSError, EOFError, zlib.error):
        value = compute()
    with contextlib.suppress(OSError):  # a full or read-only cache only costs time
        cache_directory.mkdir(parents=True, exist_ok=True)
        with create_staging_directory(cache_directory) as staging_directory:
            temporary_path = Path(staging_directory, path.name)
            temporary_path.write_bytes(gzip.compress(pickle.dumps(value), compresslevel=1))
            commit_file(temporary_path, path)
    return value


class _TraceSummary(NamedTuple):
    output_types: Any
    peak_bytes: int


@dataclasses.dataclass(frozen=True, eq=False)
class _CachedProgram:
    """A function from the arrays of one instance to a pytree, and its key in the cache."""

    function: Callable
    input_types: tuple[jax.ShapeDtypeStruct, ...]
    cache_directory: Path
    key: tuple

    @functools.cached_property
    def summary(self) -> _TraceSummary:
        """The output's types, and the peak bytes of one instance's intermediate values."""

        def trace_function() -> tuple[Any, int]:
            jaxpr, outputs = jax.make_jaxpr(self.function, return_shape=True)(*self.input_types)
            types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), outputs)
            return types, estimate_peak_bytes(jaxpr.jaxpr)

        return _TraceSummary(*_load_or_compute(self.cache_directory, self.key, trace_function))

    def load_export(self, batch_shape: tuple, platforms: tuple[str, ...]) -> jax.export.Exported:
        """Return the function for a batch of `batch_shape`, with flat inputs and outputs."""

        def serialise_export() -> bytearray:
            def call_flat(*leaves: jax.Array) -> list[jax.Array]:
                return jax.tree.leaves(self.function(*leaves))

            types = [x.update(shape=(*batch_shape, *x.shape)) for x in self.input_types]
            batched = jax.jit(jax.vmap(call_flat) if batch_shape else call_flat)
            # The export is for one device, whichever mesh its caller is lowered under.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return jax.export.export(batched, platforms=platforms)(*types).serialize()

        key = *self.key, batch_shape, platforms
        return jax.export.deserialize(_load_or_compute(self.cache_directory, key, serialise_export))


_call_primitive = Primitive("call_cached_trace")
_call_primitive.multiple_results = True


@_call_primitive.def_abstract_eval
def _get_output_types(*_: Any, program: _CachedProgram, batch_shape: tuple, **__: Any) -> list:
    types = jax.tree.leaves(program.summary.output_types)
    return [jax.core.ShapedArray((*batch_shape, *x.shape), x.dtype) for x in types]


def _bind_primitive(leaves: list, program: _CachedProgram, batch_shape: tuple[int, ...]) -> list:
    workspace_bytes = math.prod(batch_shape) * program.summary.peak_bytes
    return _call_primitive.bind(
        *leaves, program=program, batch_shape=batch_shape, workspace_bytes=workspace_bytes
    )


def _add_batch_axis(
    leaves: list, axes: list, *, program: _CachedProgram, batch_shape: tuple, **_: Any
) -> tuple[list, list]:
    pairs = list(zip(leaves, axes, strict=True))
    axis_size = next(leaf.shape[axis] for leaf, axis in pairs if axis is not None)
    batched = [
        jnp.broadcast_to(leaf, (axis_size, *leaf.shape))
        if axis is None
        else jnp.moveaxis(leaf, axis, 0)
        for leaf, axis in pairs
    ]
    outputs = _bind_primitive(batched, program, (axis_size, *batch_shape))
    return outputs, [0] * len(outputs)


def _lower_to_export(
    context: Any, *operands: Any, program: _CachedProgram, batch_shape: tuple, **_: Any
) -> Any:
    merged_shape = (math.prod(batch_shape),) if batch_shape else ()
    exported = program.load_export(merged_shape, tuple(context.module_context.platforms))

    def call_export(*leaves: jax.Array) -> list[jax.Array]:
        merged = (x.reshape(merged_shape + x.shape[len(batch_shape) :]) for x in leaves)
        outputs = exported.call(*merged)
        return [x.reshape(batch_shape + x.shape[len(merged_shape) :]) for x in outputs]

    return mlir.lower_fun(call_export)(context, *operands)


batching.primitive_batchers[_call_primitive] = _add_batch_axis
mlir.register_lowering(_call_primitive, _lower_to_export)


def cache_trace(function: Callable, get_fingerprint: Callable[[], tuple] | None) -> Callable:
    """Return `function`, with its trace stored in `directory` if that is set.

    Args:
        function: A pure function of pytrees of arrays. It returns no typed random key.
        get_fingerprint: Returns values whose `repr` changes whenever the behaviour of `function`
            does. Its arguments' types and the files of this package, Equinox and Optax are
            already covered. None disables the cache.
    """

    @functools.cache
    def get_program(
        structure: Any, types: tuple, key_impls: tuple, *context: Any
    ) -> _CachedProgram:
        def call_on_arrays(*leaves: jax.Array) -> Any:
            typed_leaves = (
                jax.random.wrap_key_data(leaf, impl=impl) if impl else leaf
                for leaf, impl in zip(leaves, key_impls, strict=True)
            )
            return function(*structure.unflatten(typed_leaves))

        assert directory and get_fingerprint
        versions = jax.__version__, np.__version__, *map(hash_package, (mosopi_jax, equinox, optax))
        signature = str(structure), types, key_impls, context
        return _CachedProgram(
            call_on_arrays, types, directory, (get_fingerprint(), versions, signature)
        )

    @jax.jit
    def call_stored(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        key_impls = tuple(str(jax.random.key_impl(x)) if is_key(x) else None for x in leaves)
        leaves = [jax.random.key_data(x) if is_key(x) else x for x in leaves]
        types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
        option_names = ("jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable")
        context = get_platform(), *(jax.config.values[name] for name in option_names)
        program = get_program(structure, types, key_impls, *context)
        return jax.tree.unflatten(
            jax.tree.structure(program.summary.output_types), _bind_primitive(leaves, program, ())
        )

    def call(*arguments: Any) -> Any:
        return (call_stored if directory and get_fingerprint else function)(*arguments)

    return call
