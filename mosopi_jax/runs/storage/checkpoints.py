"""The Orbax checkpoints of one batch of runs, written asynchronously and committed atomically."""

import contextlib
import logging
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from mosopi_jax.errors import InputError
from mosopi_jax.runs.processes import is_primary_process
from mosopi_jax.runs.storage.paths import StoragePath, convert_errors, is_remote, resolve_path
from mosopi_jax.runs.storage.schema import (
    CHECKSUM_KEY,
    Arrays,
    compute_checksum,
    flatten_with_metadata,
    get_chunked_arrays,
    list_chunked_keys,
)

_MAX_TO_KEEP = 2
_COMMIT_MARKER = "commit_success.txt"
_QUARANTINE_PREFIX = "damaged-"
_CHUNKED_ITEM_NAME = "images"


class RestoredCheckpoint(NamedTuple):
    step: int
    items: list[Arrays]
    """In the order in which they were requested."""
    corrupt_steps: list[int]
    """The steps of the later checkpoints, which were skipped."""


def _create_handler() -> Any:
    import orbax.checkpoint as ocp

    # Orbax finds OCDBT's files by a glob of the full path. In a directory with brackets in its
    # name it would therefore write, without an error, a checkpoint that cannot be read.
    logging.getLogger("absl").addFilter(_is_not_ocdbt_warning)
    return ocp.PyTreeCheckpointHandler(use_ocdbt=False)


def _is_not_ocdbt_warning(record: logging.LogRecord) -> bool:
    return "Skipping merge of OCDBT" not in str(record.msg)


def _is_committed(path: StoragePath) -> bool:
    """Orbax renames a complete checkpoint on a file system, and adds a marker to it on GCS."""
    return (path / _COMMIT_MARKER).exists() if is_remote(path) else "tmp" not in path.name


class CheckpointStore:
    """One directory per step. Each contains named items, which are pytrees of host arrays.

    Args:
        run_directory: The path that contains `checkpoints/`.
        batch_index: The index of the batch in the sweep.
    """

    def __init__(self, run_directory: StoragePath, batch_index: int) -> None:
        self._directory = resolve_path(run_directory) / "checkpoints"
        self._prefix = f"batch{batch_index}-" if batch_index else ""
        self._checkpointer: Any = None

    def list_steps(self) -> list[int]:
        """Return the steps of the committed checkpoints, latest first."""
        paths = filter(_is_committed, self._list_paths())
        matches = (re.fullmatch(self._prefix + r"(\d+)", path.name) for path in paths)
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def save(self, step: int, network_fields: dict[str, Any], **items: Any) -> None:
        """Wait for the previous save, and start another. A `ChunkedArray` is written at once.

        Args:
            step: The environment step, which names the checkpoint.
            network_fields: From `SweepConfig.describe_networks`; stored in every item.
            **items: The pytrees to write, by name.
        """
        import orbax.checkpoint as ocp

        from mosopi_jax.runs.storage.chunked_handler import ChunkedArrayHandler, ChunkedArraySave

        self.wait_until_saved()
        if not self._checkpointer:
            handlers = {name: _create_handler() for name in items}
            handlers[_CHUNKED_ITEM_NAME] = ChunkedArrayHandler()
            self._checkpointer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(**handlers))
        save_args = {
            name: ocp.args.PyTreeSave(flatten_with_metadata(tree, network_fields))
            for name, tree in items.items()
        }
        if chunked_arrays := get_chunked_arrays(items.get("state")):
            save_args[_CHUNKED_ITEM_NAME] = ChunkedArraySave(chunked_arrays)
        with self._wrap_save_errors():
            self._checkpointer.save(self._get_path(step), args=ocp.args.Composite(**save_args))

    def wait_until_saved(self) -> None:
        """Finish the save in progress. Only then are earlier checkpoints deleted."""
        if not self._checkpointer:
            return
        with self._wrap_save_errors():
            self._checkpointer.wait_until_finished()
        if is_primary_process():
            for step in self.list_steps()[_MAX_TO_KEEP:]:
                epath.Path(self._get_path(step)).rmtree()

    def restore_latest(self, *item_names: str) -> RestoredCheckpoint | None:
        """Read the latest checkpoint whose `item_names` are intact; None if there is no checkpoint.

        Raises:
            InputError: Every checkpoint is corrupt.
        """
        steps = self.list_steps()
        for index, step in enumerate(steps):
            items = [self._read_item(step, name) for name in item_names]
            if all(items):
                return RestoredCheckpoint(step, items, corrupt_steps=steps[:index])
        if steps:
            paths = ", ".join(str(self._get_path(step)) for step in steps)
            raise InputError(f"every checkpoint is corrupt; to restart from step 0, remove {paths}")
        return None

    def read_x64_setting(self) -> bool | None:
        """Return `jax_enable_x64` as of the latest readable checkpoint, or None without one."""
        for step in self.list_steps():
            with contextlib.suppress(Exception):  # `restore_latest` reports corruption
                metadata = _create_handler().metadata(self._get_path(step) / "state")
                return metadata["state.iteration"].dtype == np.int64
        return None

    def clear_after(self, step: int) -> None:
        """Delete uncommitted checkpoints, and quarantine the corrupt ones after `step`.

        A run that resumes from `step` will write them again.
        """
        for path in self._list_paths():
            if not _is_committed(path):
                epath.Path(path).rmtree()
        for saved_step in self.list_steps():
            if saved_step > step:
                path = self._get_path(saved_step)
                quarantine_path = self._directory / f"{_QUARANTINE_PREFIX}{path.name}"
                epath.Path(quarantine_path).rmtree(missing_ok=True)
                path.rename(quarantine_path)

    def format_corruption_warning(self, checkpoint: RestoredCheckpoint) -> str:
        paths = " and ".join(str(self._get_path(step)) for step in checkpoint.corrupt_steps)
        return f"Corrupt checkpoint: {paths}. Falling back to the one at step {checkpoint.step:,}."

    def _get_path(self, step: int) -> StoragePath:
        return self._directory / f"{self._prefix}{step}"

    def _list_paths(self) -> list[StoragePath]:
        """Return the directories of this batch's checkpoints, committed or not."""
        paths = self._directory.iterdir() if self._directory.exists() else ()
        return [path for path in paths if re.fullmatch(self._prefix + r"\d+(.*tmp.*)?", path.name)]

    def _read_item(self, step: int, name: str) -> Arrays:
        """Return no arrays if the item is corrupt."""
        from mosopi_jax.runs.storage.chunked_handler import open_chunked_array

        try:
            arrays = _create_handler().restore(self._get_path(step) / name)
            if arrays.pop(CHECKSUM_KEY)[0] != compute_checksum(arrays):
                return {}
            directory = self._get_path(step) / _CHUNKED_ITEM_NAME
            keys = list_chunked_keys(arrays)
            return arrays | {key: open_chunked_array(directory / key) for key in keys}
        except (MemoryError, PermissionError):
            raise
        except Exception:  # corruption can raise any error of Orbax, TensorStore or json
            return {}

    @contextlib.contextmanager
    def _wrap_save_errors(self) -> Iterator[None]:
        try:
            with convert_errors(self._directory):
                yield
        except (OSError, ValueError) as error:  # TensorStore raises ValueError
            cause = str(error).partition(" [source locations")[0]
            raise OSError(f"could not save a checkpoint in {self._directory}: {cause}") from error
