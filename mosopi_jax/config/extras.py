"""Imports of optional dependencies."""

import contextlib
from collections.abc import Iterator

from mosopi_jax.errors import InputError


@contextlib.contextmanager
def require_extra(extra: str, features: str) -> Iterator[None]:
    """Convert a `ModuleNotFoundError` in the context to an `InputError` with the pip command.

    Args:
        extra: The extra in `pyproject.toml` that installs the imported packages.
        features: What needs them, as a plural noun phrase such as "plots".
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f'{features} need the package {error.name}: in a clone, pip install ".[{extra}]"'
        ) from error
