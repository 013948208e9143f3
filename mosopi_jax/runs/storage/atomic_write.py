"""Writing local files and remote objects, so that no reader sees a partial replacement."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from mosopi_jax.config.atomic_file import commit_file, create_staging_directory
from mosopi_jax.errors import InputError
from mosopi_jax.runs.storage.paths import StoragePath, convert_errors, is_remote, parse_path


def append_to_file(path: StoragePath, data: bytes, fsync: bool) -> None:
    """Append `data` to the local file `path`, and with `fsync` wait until it is on disk."""
    with path.open("ab") as file:
        file.write(data)
        if fsync:
            file.flush()
            os.fsync(file.fileno())


def replace_file(path: StoragePath, data: bytes, temporary_path: StoragePath) -> None:
    """Atomically set the contents of a file.

    Args:
        path: A local file or a remote object.
        data: Its new contents.
        temporary_path: A file on the same file system, which is written and then renamed to
            `path`. A remote `path` does not use it, because an upload is atomic.
    """
    if is_remote(path):
        with convert_errors(path):
            path.write_bytes(data)
    else:
        temporary_path.write_bytes(data)
        commit_file(Path(temporary_path), Path(path))


@contextlib.contextmanager
def write_atomically(out: str | os.PathLike, *suffixes: str) -> Iterator[Path]:
    """Yield a temporary local path, whose contents replace `out` unless the block raises.

    Args:
        out: The output file, as a local path or a `gs://` URL. The temporary path has its suffix.
        *suffixes: The supported suffixes, in lower case.
    """
    path = parse_path(out)
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"--out must name a file that ends in {' or '.join(suffixes)}; got {out}")
    if is_remote(path):
        parent_directory = Path(tempfile.gettempdir())
    else:
        parent_directory = next(filter(Path.exists, Path(path).resolve().parents))
    try:
        temporary_directory = create_staging_directory(parent_directory)
    except OSError as error:
        raise InputError(f"cannot write to {parent_directory}: {error.strerror}") from None
    with temporary_directory:
        temporary_path = Path(temporary_directory.name, "output" + path.suffix.lower())
        yield temporary_path
        if is_remote(path):
            replace_file(path, temporary_path.read_bytes(), temporary_path)
        else:
            commit_file(temporary_path, Path(path).resolve())
