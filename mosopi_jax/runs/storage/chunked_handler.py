"""The checkpoint item that holds each `ChunkedArray`, as a compressed Zarr array.

Orbax's own handlers keep a whole array in memory, and then its compressed form too.
"""

import dataclasses
from typing import Any

import orbax.checkpoint as ocp
import tensorstore

from mosopi_jax.runs.processes import is_primary_process
from mosopi_jax.runs.storage.chunked_array import ChunkedArray
from mosopi_jax.runs.storage.paths import StoragePath

_CODECS = [{"name": "bytes"}, {"name": "zstd", "configuration": {"level": 1}}, {"name": "crc32c"}]


def _open_store(path: StoragePath, fields: dict[str, Any], **options: Any) -> Any:
    location: dict[str, Any] = {"driver": "file", "path": f"{path}/"}
    if str(path).startswith("gs://"):
        bucket, _, prefix = str(path).removeprefix("gs://").partition("/")
        location = {"driver": "gcs", "bucket": bucket, "path": f"{prefix}/"}
    return tensorstore.open({"driver": "zarr3", "kvstore": location} | fields, **options).result()


def open_chunked_array(path: StoragePath) -> ChunkedArray:
    """Return a view of the array at `path`. Raise if a chunk is missing or fails its checksum."""
    store = _open_store(path, {"fill_missing_data_reads": False}, read=True)
    array = ChunkedArray(
        store.shape, store.dtype.numpy_dtype, lambda rows: store[:, rows].read().result()
    )
    for _ in array.iterate_chunks():
        pass
    return array


class ChunkedArrayHandler(ocp.CheckpointHandler):
    """Writes its arrays before `save` returns, so training cannot overwrite them meanwhile."""

    def save(self, directory: StoragePath, args: "ChunkedArraySave") -> None:
        for key, array in args.arrays.items():
            store = _create_store(directory / key, array) if is_primary_process() else None
            for rows, chunk in array.iterate_chunks():  # every process takes part in a read
                if store is not None:
                    store[:, rows].write(chunk).result()

    def restore(self, directory: StoragePath, args: Any = None) -> dict[str, ChunkedArray]:
        return {path.name: open_chunked_array(path) for path in directory.iterdir()}


def _create_store(path: StoragePath, array: ChunkedArray) -> Any:
    chunk_shape = array.shape[0], array.rows_per_chunk, *array.shape[2:]
    return _open_store(
        path,
        {"metadata": {"codecs": _CODECS}, "store_data_equal_to_fill_value": True},
        create=True,
        shape=array.shape,
        dtype=array.dtype,
        chunk_layout=tensorstore.ChunkLayout(chunk_shape=chunk_shape),
    )


@ocp.args.register_with_handler(ChunkedArrayHandler, for_save=True, for_restore=True)
@dataclasses.dataclass
class ChunkedArraySave(ocp.args.CheckpointArgs):
    """The arrays to write, by checkpoint key."""

    arrays: dict[str, ChunkedArray]
