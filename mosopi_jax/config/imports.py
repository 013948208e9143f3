"""Import paths of custom code: `my.module:name` or `file.py:name`."""

import contextvars
import dataclasses
import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from mosopi_jax.config.trust import record_trust
from mosopi_jax.errors import InputError

current_import: contextvars.ContextVar[str | None] = contextvars.ContextVar(
    "current_import", default=None
)
"""The custom module that `import_object` is importing, if any."""

_objects_by_import_path: dict[str, Any] = {}


def _get_module_file(module: ModuleType | None) -> Path | None:
    file_name = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return Path(file_name).resolve() if file_name else None


def _import_file(path: Path) -> ModuleType:
    """Return the module of the file at `path`, and execute it only if it is not yet loaded."""
    for module_name in ("__main__", path.stem, str(path)):
        if _get_module_file(sys.modules.get(module_name)) == path:
            return sys.modules[module_name]
    spec = importlib.util.spec_from_file_location(str(path), path)
    assert spec and spec.loader
    module = sys.modules[str(path)] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[str(path)]
        raise
    return module


def import_object(import_path: str) -> Any:
    """Import and return an object, and record its path as trusted.

    Args:
        import_path: `my.module:name` or `file.py:name`. The name may contain dots.
    """
    if import_path in _objects_by_import_path:
        return _objects_by_import_path[import_path]
    module_name, _, qualified_name = import_path.rpartition(":")
    token = current_import.set(module_name)
    try:
        if module_name.endswith(".py"):
            module = _import_file(Path(module_name).expanduser().resolve())
        else:
            module = importlib.import_module(module_name)
        record_trust([import_path])
        return functools.reduce(getattr, qualified_name.split("."), module)
    except Exception as error:
        raise InputError(f"cannot load {import_path}: {type(error).__name__}: {error}") from error
    finally:
        current_import.reset(token)


@dataclasses.dataclass(frozen=True)
class ImportedFunction:
    """A function that is pickled as its `import_path`, as a `file.py` is no importable module."""

    import_path: str

    @property
    def __wrapped__(self) -> Any:
        """The function, which `inspect.signature` reads."""
        return import_object(self.import_path)

    def __call__(self, **arguments: Any) -> Any:
        return self.__wrapped__(**arguments)


def get_import_path(definition: Any) -> str:
    """Return the path with which `import_object` finds `definition` from any working directory.

    Args:
        definition: A class or a named function. If it was defined in a notebook or inside a
            function, the path resolves in this process only.
    """
    if getattr(definition, "__name__", "<lambda>") == "<lambda>":
        raise InputError(
            f"{definition!r} cannot be serialised, as it has no name; define it with `def`"
        )
    module = sys.modules.get(definition.__module__)
    is_in_package = "." in definition.__module__ or hasattr(module, "__path__")
    module_file = None if is_in_package else _get_module_file(module)
    import_path = f"{module_file or definition.__module__}:{definition.__qualname__}"
    _objects_by_import_path[import_path] = definition
    return import_path
