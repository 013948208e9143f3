"""The section of `mosopi train --help` that is generated from the algorithm's fields."""

import dataclasses
import shutil
import textwrap
from typing import Any

from mosopi_jax.algorithm import Algorithm
from mosopi_jax.config.overrides import KIND_KEY, iterate_fields, list_subclasses, serialise_config
from mosopi_jax.part import Part

_HELP_COLUMN = 44


def print_field_help(algo: Algorithm, title: str) -> None:
    """Print the flag, value and description of every field, with a paragraph per component.

    Args:
        algo: The algorithm that the other flags select.
        title: Its name in the heading, such as "moppo on Hopper-v5".
    """
    print(f"\nalgorithm ({title}). Select another component with --help to list its fields:")
    width = max(shutil.get_terminal_size((120, 0)).columns, 80)
    follows_component = False
    for path, field, value in iterate_fields(algo):
        if "." not in path and (follows_component or isinstance(value, Part)):
            print()
        follows_component = "." in path
        usage = f"  --{path.replace('_', '-')} {_format_value(value)} ".ljust(_HELP_COLUMN)
        description = _format_description(field, value)
        indent = " " * _HELP_COLUMN
        print(textwrap.fill(description, width, initial_indent=usage, subsequent_indent=indent))


def _format_value(value: Any) -> str:
    """Return `value` as it is written on the command line."""
    if isinstance(value, Part):
        return serialise_config(value)[KIND_KEY]
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "''"
    if isinstance(value, bool | None):
        return str(value).lower()
    return f"{value:.4g}" if isinstance(value, float) else str(serialise_config(value))


def _format_description(field: dataclasses.Field, value: Any) -> str:
    choices = field.metadata.get("choices", ())
    if isinstance(value, Part):
        choices = list_subclasses(field.type) if isinstance(field.type, type) else ()
    description = field.metadata.get("help", "")
    if len(choices) > 1:
        description += f" One of: {', '.join(choices)}."
    return description or "."  # `textwrap.fill` drops the indent, and so the flag, of empty text
