"""Paths on a file system or in Google Cloud Storage."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mosopi_jax.errors import InputError

if TYPE_CHECKING:
    from etils import epath

type StoragePath = Path | epath.Path


def parse_path(path: str | os.PathLike) -> StoragePath:
    """Return an `epath.Path` for a `gs://` URL, and a `pathlib.Path` for a local path.

    Raises:
        InputError: `path` has another scheme, is a malformed URL, or cannot be accessed.
    """
    text = os.fspath(path)
    if not re.match(r"[a-zA-Z][\w+.-]+:/", text):  # a single letter is a Windows drive
        return Path(path).expanduser()
    if not re.match(r"gs://[^/]", text):
        raise InputError(
            f"{text} is an unsupported URL: expected a local path, or gs://BUCKET/PATH in lower"
            " case and with two slashes (pathlib.Path removes one)"
        )
    # gcsfs expands wildcards when it deletes. Orbax removes queries, fragments and "..".
    if re.search(r"[*?#\[\]]|/\.\.(/|$)", text):
        raise InputError(f"{text} is an unsupported URL: it contains one of * ? # [ ] ..")

    from etils import epath

    url = epath.Path(text)
    try:
        with convert_errors(url):
            # TensorStore and other processes write without invalidating gcsfs's listing cache.
            file_system = get_file_system(url)
            file_system.dircache.use_listings_cache = False
            file_system.invalidate_cache()
            file_system.exists(text)
    except OSError as error:
        raise InputError(f"cannot access {url}: {error}") from None
    return url


def is_remote(path: StoragePath) -> bool:
    return not isinstance(path, Path)


def resolve_path(path: StoragePath) -> StoragePath:
    """Return an absolute path. `epath.Path.resolve` would treat a URL as a relative path."""
    return path if is_remote(path) else path.resolve()


def describe_error(error: OSError) -> str:
    """Return the cause of `error`. Those that gcsfs raises have no `strerror`."""
    return error.strerror or f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def convert_errors(path: StoragePath) -> Iterator[None]:
    """Raise the HTTP and authentication errors of a remote `path` as `OSError`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) or not is_remote(path):
            raise
        raise OSError(f"request for {path} failed: {type(error).__name__}: {error}") from error


def get_file_system(url: StoragePath) -> Any:
    """Return the gcsfs instance that `epath`, and therefore Orbax, uses for `url`."""
    from etils.epath.backend import fsspec_backend

    return fsspec_backend.fs(url)
