"""The keyword arguments of `make`: their JSON form, and their check against a signature."""

import collections.abc
import contextlib
import inspect
import json
import math
import os
import types
import typing
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from mosopi_jax.config.parsing import parse_bool, parse_float, parse_int
from mosopi_jax.errors import InputError, find_name, resolve_name

_DESCRIPTIONS_BY_TYPE = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    Path: "a path",
    dict: "a dictionary",
    types.NoneType: "None",
}
_SEQUENCE_TYPES = (tuple, list, collections.abc.Sequence)


def serialise_arguments(arguments: Mapping[str, Any]) -> str:
    """Return `arguments` as a JSON object with sorted names.

    Args:
        arguments: JSON values by name. Tuples and arrays become lists, and paths become absolute.
    """

    def convert_to_json(value: Any, name: str) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        match value:
            case os.PathLike():
                return str(Path(value).expanduser().absolute())
            case list() | tuple():
                return [convert_to_json(item, name) for item in value]
            case Mapping() if all(isinstance(key, str) for key in value):
                return {key: convert_to_json(item, name) for key, item in value.items()}
            case None | str() | int():
                return value
            case float() if not math.isnan(value):
                return value
        raise InputError(
            f"the argument {name} must consist of numbers, booleans, strings, None, lists and"
            f" dictionaries with string keys, so that config.json can store it; got {value!r}"
        )

    return json.dumps({name: convert_to_json(arguments[name], name) for name in sorted(arguments)})


def merge_arguments(defaults: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the union of two sets of arguments.

    Args:
        defaults: Arguments by name.
        overrides: Arguments that replace those of the same name, in any spelling.
    """
    kept_names = (name for name in defaults if not find_name(name, overrides))
    return {name: defaults[name] for name in kept_names} | overrides


def convert_argument(name: str, value: Any, expected_type: Any) -> Any:
    """Return a JSON value as `expected_type`, or raise `InputError`.

    Args:
        name: The argument's name, for the error message.
        value: Its value.
        expected_type: A scalar type, `Path`, `Literal`, a sequence, a dictionary, or a union of
            these. Any other type accepts every value, with lists as tuples, which are hashable.
    """
    try:
        return _convert_value(value, expected_type)
    except InputError:
        description = _DESCRIPTIONS_BY_TYPE.get(expected_type) or (
            f"of type {inspect.formatannotation(expected_type)}"
        )
        raise InputError(f"the argument {name} must be {description}; got {value!r}") from None


def _convert_value(value: Any, expected_type: Any) -> Any:
    if isinstance(expected_type, typing.TypeAliasType):
        return _convert_value(value, expected_type.__value__)
    cls, parameters = typing.get_origin(expected_type), typing.get_args(expected_type)
    cls = cls or expected_type
    if cls in (typing.Union, types.UnionType):
        if Path in parameters and isinstance(value, str) and Path(value).expanduser().is_file():
            return _convert_value(value, Path)  # absolute, so that a run opens from any directory
        # The value's own type goes first, so that `int | str` leaves "1" a string.
        for member_type in sorted(parameters, key=lambda member: member is not type(value)):
            with contextlib.suppress(InputError):
                return _convert_value(value, member_type)
    elif cls is typing.Literal:
        if value in parameters:
            return value
    elif cls in _SEQUENCE_TYPES:
        if isinstance(value, list | tuple):
            has_fixed_length = cls is tuple and parameters and ... not in parameters
            item_types = parameters if has_fixed_length else (*parameters, Any)[:1] * len(value)
            if len(item_types) == len(value):
                return (list if cls is list else tuple)(map(_convert_value, value, item_types))
    elif cls is float:
        return value if isinstance(value, float) else parse_float(value, "value")
    elif cls in (int, bool):
        return (parse_int if cls is int else parse_bool)(value, "value")
    elif cls is Path:
        if isinstance(value, str):
            return Path(value).expanduser().absolute()
    elif cls in (str, dict, types.NoneType):
        if isinstance(value, cls):
            return value
    else:
        return _convert_value(value, tuple) if isinstance(value, list) else value
    raise InputError(f"expected {expected_type}; got {value!r}")


def _get_expected_type(parameter: inspect.Parameter) -> Any:
    """Return a parameter's annotation, or else the type that its default suggests."""
    annotation, default = parameter.annotation, parameter.default
    if annotation is not parameter.empty and not isinstance(annotation, str):
        return annotation | None if default is None else annotation
    if isinstance(default, Path):
        return Path
    return int | float if type(default) is int else Any if default is None else type(default)


def _get_signature(function: Callable) -> inspect.Signature:
    """An annotation whose names are imported for type checkers only stays a string."""
    for eval_str in (True, False):
        with contextlib.suppress(NameError):
            return inspect.signature(function, eval_str=eval_str)
    from annotationlib import Format  # new in Python 3.14, as are the lazy annotations that failed

    return inspect.signature(function, annotation_format=Format.STRING)


def bind_arguments(
    env_name: str,
    function: Callable,
    arguments: Mapping[str, Any],
    excluded_names: Collection[str] = (),
) -> dict[str, Any]:
    """Return `arguments` under the names, and in the types, of the parameters of `function`.

    Args:
        env_name: The environment's name, for error messages.
        function: The function or class that builds the environment.
        arguments: JSON values by name. Names take any letter case, and dashes or underscores.
        excluded_names: Parameters that `arguments` may not set, besides the private ones.
    """
    if not arguments:
        return {}
    parameters = _get_signature(function).parameters.values()
    takes_any_name = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    types_by_name = {
        parameter.name: _get_expected_type(parameter)
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        and not (parameter.name in excluded_names or parameter.name.startswith("_"))
    }
    for name, field in getattr(function, "__dataclass_fields__", {}).items():
        if types_by_name.get(name) is Any:  # Equinox annotates a field with its converter's type
            types_by_name[name] = field.type
    if not (types_by_name or takes_any_name):
        raise InputError(f"{env_name} takes no arguments; got {', '.join(arguments)}")
    bound_arguments = {}
    for name, value in arguments.items():
        if not (name in types_by_name or takes_any_name):
            name = resolve_name(f"{env_name} argument", name, types_by_name)
        bound_arguments[name] = convert_argument(name, value, types_by_name.get(name, Any))
    return bound_arguments
