"""The contents of a checkpoint item: the arrays of a pytree by key, and their metadata.

A key is the attribute path of a leaf. Renaming a pytree field therefore changes the format, and
needs a migration in `migrations.py`.
"""

import json
import urllib.parse
import zlib
from typing import Any

import jax
import numpy as np

from mosopi_jax.errors import InputError
from mosopi_jax.runs.storage.chunked_array import ChunkedArray
from mosopi_jax.runs.storage.migrations import FORMAT_VERSION, migrate_arrays

CHECKSUM_KEY = "checksum"
_VERSION_KEY = "format_version"
_NETWORK_FIELDS_KEY = "network_fields"
_CHUNKED_KEYS_KEY = "chunked_keys"

Arrays = dict[str, np.ndarray]


class SchemaError(InputError):
    """A checkpoint lacks an array that its reader expects, or has it in another shape."""


def _format_key(path: tuple) -> str:
    """The key is quoted, because it names a directory and may contain custom observation keys."""
    return urllib.parse.quote(jax.tree_util.keystr(path, simple=True, separator="."), safe="")


def get_leaves_by_key(tree: Any) -> dict[str, Any]:
    """Return the leaves of `tree` under their checkpoint keys."""
    return {_format_key(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def compute_checksum(arrays: Arrays) -> int:
    """Return the CRC-32 of `arrays`. Orbax reads a missing or altered chunk without an error."""
    checksum = 0
    for key in sorted(arrays):
        checksum = zlib.crc32(np.ascontiguousarray(arrays[key]).view(np.uint8).data, checksum)
    return checksum


def get_chunked_arrays(tree: Any) -> dict[str, ChunkedArray]:
    """Return the leaves of `tree` that are stored apart from its item, under their keys."""
    leaves = get_leaves_by_key(tree).items()
    return {key: leaf for key, leaf in leaves if isinstance(leaf, ChunkedArray) and leaf.size}


def list_chunked_keys(arrays: Arrays) -> list[str]:
    """Return the keys of the leaves that were stored apart from the item `arrays`."""
    return json.loads(arrays[_CHUNKED_KEYS_KEY].tobytes()) if _CHUNKED_KEYS_KEY in arrays else []


def _encode_json(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def flatten_with_metadata(tree: Any, network_fields: dict[str, Any]) -> Arrays:
    """Return the arrays to store for `tree`, with `network_fields`, a version and a checksum."""
    # Orbax rejects empty arrays, which `unflatten_like` rebuilds from their shapes.
    arrays = {key: leaf for key, leaf in get_leaves_by_key(tree).items() if leaf.size}
    arrays[_NETWORK_FIELDS_KEY] = _encode_json(network_fields)
    if chunked_keys := list(get_chunked_arrays(tree)):
        arrays = {key: leaf for key, leaf in arrays.items() if key not in chunked_keys}
        arrays[_CHUNKED_KEYS_KEY] = _encode_json(chunked_keys)
    arrays[_VERSION_KEY] = np.array([FORMAT_VERSION], np.uint32)
    return arrays | {CHECKSUM_KEY: np.array([compute_checksum(arrays)], np.uint32)}


def unflatten_like(template: Any, arrays: Arrays) -> Any:
    """Return `template` filled with `arrays`, which may be of an earlier format."""
    version = int(arrays[_VERSION_KEY][0]) if _VERSION_KEY in arrays else 1
    arrays = migrate_arrays(arrays, version, get_leaves_by_key(template))

    def read_leaf(path: tuple, expected: Any) -> np.ndarray:
        key = _format_key(path)
        array = arrays.get(key)
        # A metric that the checkpoint lacks starts with no samples, so metrics need no migration.
        if array is None and (not expected.size or key.startswith("metric_sums.")):
            array = np.zeros(expected.shape, expected.dtype)
        # The episodes in progress have no sum for a new metric. NaN keeps them out of its mean.
        if array is None and key.startswith("state.rollout_state.envs.metric_sums."):
            array = np.full(expected.shape, np.nan)
        if array is None or array.shape != expected.shape:
            problem = "is missing" if array is None else f"has shape {array.shape}"
            raise SchemaError(
                f"the checkpoint does not fit config.json and the environment: {key} {problem},"
                f" where shape {expected.shape} is expected"
            )
        return array.astype(expected.dtype, copy=False)

    return jax.tree.map_with_path(read_leaf, template)


def check_network_fields(arrays: Arrays, network_fields: dict[str, Any]) -> None:
    """Raise `InputError` if `arrays` were saved with other fields. An import path may change."""
    if _NETWORK_FIELDS_KEY not in arrays:
        return
    for path, value in json.loads(arrays[_NETWORK_FIELDS_KEY].tobytes()).items():
        if network_fields.get(path) != value and ":" not in str(value):
            raise InputError(
                f"the checkpoint does not fit config.json: it was trained with {path} {value!r},"
                f" and config.json has {network_fields.get(path)!r}"
            )
