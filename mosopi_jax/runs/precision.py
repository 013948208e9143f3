"""Errors for a run directory that was written under another `JAX_ENABLE_X64`."""

import contextlib
from collections.abc import Iterator

import jax

from mosopi_jax.errors import InputError
from mosopi_jax.runs.storage.checkpoints import CheckpointStore
from mosopi_jax.runs.storage.directory import RunDirectory


def _describe_mismatch(directory: RunDirectory) -> str | None:
    stored_x64 = CheckpointStore(directory.path, 0).read_x64_setting()
    if stored_x64 in (None, jax.config.jax_enable_x64):
        return None
    return (
        f"{directory.path} was trained with JAX_ENABLE_X64={stored_x64:d}, and this process has"
        f" JAX_ENABLE_X64={jax.config.jax_enable_x64:d}; set JAX_ENABLE_X64={stored_x64:d}"
    )


def check_precision(directory: RunDirectory) -> None:
    """Raise `InputError` unless the full training state can be restored without conversion."""
    if mismatch := _describe_mismatch(directory):
        raise InputError(f"{mismatch} to resume it, or start a new run from it with --init-from")


@contextlib.contextmanager
def explain_precision(directory: RunDirectory) -> Iterator[None]:
    """Add a precision mismatch to an `InputError`, as it can change an environment's spaces."""
    try:
        yield
    except InputError as error:
        if mismatch := _describe_mismatch(directory):
            raise InputError(f"{error}. Possible cause: {mismatch}") from None
        raise
