"""The import paths in a stored configuration."""

from collections.abc import Iterator
from typing import Any

from mosopi_jax.errors import normalise_name

# Their values are never imported as components. The environment is checked when it is built.
_TEXT_KEYS = frozenset(map(normalise_name, ("env", "env_args", "init_from", "name", "out")))
_CONTAINER_KEYS = frozenset({"algorithm", "overrides", "runs", "sweep"})


def iterate_import_paths(config: Any, is_top_level: bool = True) -> Iterator[str]:
    """Yield each string in `config` that `configure` could import.

    Args:
        config: Parsed JSON.
        is_top_level: Whether its keys are options of a sweep or fields of an `Algorithm`, as
            opposed to fields of a component.
    """
    if isinstance(config, str) and ":" in config:
        yield config
    elif isinstance(config, list):
        for item in config:
            yield from iterate_import_paths(item, is_top_level)
    elif isinstance(config, dict):
        for key, value in config.items():
            if not (is_top_level and normalise_name(key) in _TEXT_KEYS):
                yield from iterate_import_paths(value, is_top_level and key in _CONTAINER_KEYS)
