"""The base class of an algorithm's components, and the declarations of their fields.

A declaration holds a hyperparameter's default, range and help text. `number` declares a pytree
leaf, which `vmap` can map over. `size` and `option` declare static fields.
"""

import dataclasses
import typing
import weakref
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np

from mosopi_jax.errors import InputError
from mosopi_jax.validation import check_range, convert_numpy_integer, require_integer

# `from __future__ import annotations` leaves the type of a field as a string.
_TYPES_BY_ANNOTATION: dict[str, Any] = {"bool": bool, "int": int, "float": float, "str": str}
_TYPES_BY_ANNOTATION["tuple[int, ...]"] = tuple[int, ...]


def number(default: float, help: str, **limits: float) -> Any:
    """Declare a numeric field that is a pytree leaf, so that its values share one compilation.

    Args:
        default: The default value.
        help: The description in `mosopi train --help`.
        **limits: The valid range, as any of `above`, `at_least`, `below` and `at_most`.
    """
    return eqx.field(default=default, metadata={"help": help, "limits": limits})


def optional_number(help: str, **limits: float) -> Any:
    """Declare a `number` whose default is None, which disables the feature that it sets."""
    return eqx.field(default=None, metadata={"help": help, "limits": limits, "optional": True})


def function_field(default: str, help: str, functions: Mapping[str, Callable]) -> Any:
    """Declare a static field that holds a name in `functions`, or any other function.

    A member of `functions` is stored as its name, so that `config.json` names no code to import.
    """

    def convert_to_name(value: Any) -> Any:
        return next((name for name, function in functions.items() if function is value), value)

    metadata = {"help": help, "choices": tuple(functions), "accepts_callable": True}
    return eqx.field(default=default, static=True, converter=convert_to_name, metadata=metadata)


def fraction_field(default: float, help: str) -> Any:
    """Declare a `number` in the interval [0, 1]."""
    return number(default, help, at_least=0, at_most=1)


def size(default: int | tuple[int, ...], help: str, at_least: int = 1) -> Any:
    """Declare a static integer field, such as an array's length. Each value compiles separately.

    Args:
        default: The default value. A tuple declares a tuple of integers, such as layer widths.
        help: The description in `mosopi train --help`.
        at_least: The minimum of the value, or of each element of a tuple.
    """
    metadata = {"help": help, "limits": {"at_least": at_least, "below": 2**31}}
    converter = _convert_to_tuple if isinstance(default, tuple) else convert_numpy_integer
    return eqx.field(default=default, static=True, converter=converter, metadata=metadata)


def _convert_to_tuple(value: Any) -> tuple:
    if eqx.is_array(value) and not isinstance(value, jax.core.Tracer):
        value = value.tolist()
    if not isinstance(value, Iterable) or isinstance(
        value, str | bytes | Set | Mapping | jax.Array
    ):
        value = (value,)
    if type(value) is tuple and not any(isinstance(item, np.integer) for item in value):
        return value  # `list_unset_fields` compares with the default by identity
    return tuple(map(convert_numpy_integer, value))


def option(default: bool | str, help: str, choices: tuple[str, ...] = ()) -> Any:
    """Declare a static boolean or string field. Each value compiles separately.

    Args:
        default: The default value.
        help: The description in `mosopi train --help`.
        choices: The valid strings. If it is empty, any string is valid.
    """
    return eqx.field(default=default, static=True, metadata={"help": help, "choices": choices})


def component_field(default: "Part", help: str) -> Any:
    """Declare a field that holds another `Part`.

    Args:
        default: The default component. The field's annotation is the base class of alternatives.
        help: The description in `mosopi train --help`.
    """
    return eqx.field(default=default, metadata={"help": help})


# Keyed by `id(part)`. As a field, this would make parts with equal values compare unequal.
_unset_fields: dict[int, frozenset[str]] = {}


def list_unset_fields(part: "Part") -> list[str]:
    """Return the names of the fields that were not passed to the constructor of `part`."""
    unset_names = _unset_fields.get(id(part), frozenset())
    return [
        field.name
        for field in dataclasses.fields(part)
        if field.name in unset_names and getattr(part, field.name) is field.default
    ]


class Part(eqx.Module):
    """The base class of components: an Equinox module whose fields are hyperparameters.

    A subclass declares its fields with `number`, `size` and `option`. They are then its
    constructor's arguments, paths for `configure` and flags of `mosopi train`. The constructor
    raises `InputError` if a value is outside its field's type or range.
    """

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        part = super().__new__(cls)
        field_names = [field.name for field in dataclasses.fields(cls)]
        _unset_fields[id(part)] = frozenset(field_names[len(arguments) :]) - keywords.keys()
        weakref.finalize(part, _unset_fields.pop, id(part))
        return part

    def __check_init__(self) -> None:
        for field in dataclasses.fields(self):
            validate_field(field, getattr(self, field.name), f"{type(self).__name__}.{field.name}")


def _check_type(expected_type: Any, value: Any, name: str) -> None:
    if (
        isinstance(expected_type, type)
        and issubclass(expected_type, Part)
        and not isinstance(value, expected_type)
    ):
        hint = "; `configure` takes names" * isinstance(value, str)
        raise InputError(
            f"{name} must be an instance of {expected_type.__name__}; got {value!r}{hint}"
        )
    if expected_type is bool and not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be a bool; got {value!r}")
    if expected_type is str and not isinstance(value, str):
        raise InputError(f"{name} must be a str; got {value!r}")
    if (typing.get_origin(expected_type) or expected_type) is Callable and not callable(value):
        raise InputError(f"{name} must be callable; got {value!r}")
    if expected_type == tuple[int, ...] and not isinstance(value, tuple | list):
        raise InputError(f"{name} must be a tuple of integers; got {value!r}")


def _check_number(field: dataclasses.Field, value: Any, name: str, is_integer: bool) -> None:
    limits = field.metadata.get("limits", {})
    is_array = eqx.is_array(value) and not isinstance(value, np.generic)
    if is_array and field.metadata.get("static"):
        requirement = "an integer" if is_integer else "a number"
        raise InputError(f"{name} must be {requirement}, not an array; got {value!r}")
    if isinstance(value, jax.core.Tracer) or not getattr(value, "is_fully_addressable", True):
        return
    if is_integer and not is_array:
        require_integer(value, name, **limits)
    else:
        check_range(value, name, allow_infinity=not limits, **limits)


def validate_field(field: dataclasses.Field, value: Any, name: str) -> None:
    """Raise `InputError` unless `value` has the type and range that `field` declares.

    Args:
        field: The declaration.
        value: The value. A leaf may be an array, whose elements are checked, or a tracer, which
            is not checked.
        name: The field's name in the error message.
    """
    if value is None and field.metadata.get("optional"):
        return
    if field.metadata.get("accepts_callable") and not isinstance(value, str):
        if not callable(value):
            raise InputError(f"{name} must be a name or a function; got a {type(value).__name__}")
        return
    expected_type: Any = field.type
    if isinstance(expected_type, str):
        expected_type = _TYPES_BY_ANNOTATION.get(expected_type)
    _check_type(expected_type, value, name)
    choices = field.metadata.get("choices")
    if choices and value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
    if expected_type in (int, float):
        _check_number(field, value, name, expected_type is int)
    elif expected_type == tuple[int, ...] or field.metadata.get("limits"):
        for item in value if isinstance(value, tuple | list) else [value]:
            _check_number(field, item, name, expected_type == tuple[int, ...])
