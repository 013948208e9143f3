"""Temporary patches of third-party modules."""

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any


@contextlib.contextmanager
def replace_attributes(replacements: dict[tuple[ModuleType, str], Any]) -> Iterator[None]:
    """Replace module attributes inside the context, and restore them on exit.

    Args:
        replacements: The new value of each (module, attribute name).
    """
    with contextlib.ExitStack() as restore_stack:
        for (module, name), value in replacements.items():
            restore_stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield
