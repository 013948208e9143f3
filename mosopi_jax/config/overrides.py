"""Access to an algorithm's fields by dotted path, for flags, sweeps and `config.json`."""

import dataclasses
import inspect
import re
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mosopi_jax.config.equivalents import convert_flags_to_paths, find_equivalent
from mosopi_jax.config.imports import get_import_path, import_object
from mosopi_jax.config.parsing import parse_bool, parse_float, parse_int, parse_int_tuple
from mosopi_jax.errors import InputError, find_name, normalise_name, resolve_name, suggest_name
from mosopi_jax.part import Part, list_unset_fields, validate_field

KIND_KEY = "kind"
"""The key that names a component's class in a nested configuration."""

_MAX_DEPTH = 32
_PARSERS_BY_TYPE: dict[type, Callable[[Any, str], Any]] = {
    bool: parse_bool,
    int: parse_int,
    float: parse_float,
    tuple: parse_int_tuple,
}


def _is_built_in_class(cls: type) -> bool:
    return cls.__module__.startswith("mosopi_jax.")


def get_type_name(cls: type) -> str:
    """Return a built-in class's name in snake case, or a custom class's import path."""
    if not _is_built_in_class(cls):
        return get_import_path(cls)
    return re.sub(r"(?<=.)(?=[A-Z][a-z])", "_", cls.__name__).lower()


def list_subclasses(base: type[Part]) -> dict[str, type[Part]]:
    """Return the concrete built-in components of type `base`, by their `get_type_name`."""
    subclasses: dict[str, type[Part]] = {}
    for subclass in base.__subclasses__():
        subclasses |= list_subclasses(subclass)
    is_public = _is_built_in_class(base) and not base.__name__.startswith("_")
    if is_public and not subclasses and not inspect.isabstract(base):
        return {get_type_name(base): base}
    return subclasses


def iterate_fields(part: Part, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field, Any]]:
    """Yield the path, declaration and value of every nested field, in pre-order.

    Args:
        part: An `Algorithm` or another component.
        prefix: Text to prepend to each path, such as "greedy.".
    """
    for field in dataclasses.fields(part):
        value = getattr(part, field.name)
        yield prefix + field.name, field, value
        if isinstance(value, Part):
            yield from iterate_fields(value, f"{prefix}{field.name}.")


def get_leaf_values(part: Part) -> dict[str, Any]:
    """Return the fields of `part` that are pytree leaves, which `vmap` can map over, by path."""
    return {
        path: value
        for path, field, value in iterate_fields(part)
        if not (isinstance(value, Part) or field.metadata.get("static") or value is None)
    }


def is_built_in(part: Part) -> bool:
    """Return whether `part` holds no class or function from outside this package."""
    values = [part, *(value for _, _, value in iterate_fields(part))]
    classes = [type(value) for value in values if isinstance(value, Part) or callable(value)]
    return all(map(_is_built_in_class, classes))


def serialise_config(value: Any) -> Any:
    """Convert a component or a field's value to JSON types, in the form that `configure` reads."""
    if isinstance(value, Part):
        field_values = {
            field.name: serialise_config(getattr(value, field.name))
            for field in dataclasses.fields(value)
        }
        return {KIND_KEY: get_type_name(type(value))} | field_values
    return get_import_path(value) if callable(value) else np.asarray(value).tolist()


def flatten_overrides(overrides: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert nested mappings to one mapping from dotted paths to values.

    Args:
        overrides: Values by path, or mappings of them. The value of `KIND_KEY` takes the path of
            the mapping that holds it.
        prefix: Text to prepend to each path, such as "greedy.".
    """
    if not isinstance(overrides, Mapping):
        raise InputError(f"overrides must be a mapping from paths to values; got {overrides!r}")
    if prefix.count(".") > _MAX_DEPTH:
        raise InputError(f"overrides may be nested at most {_MAX_DEPTH} levels deep")
    values_by_path: dict[str, Any] = {}
    paths_by_spelling: dict[str, str] = {}
    for key, value in overrides.items():
        if not isinstance(key, str):
            raise InputError(f"the path of an override must be a string; got {key!r}")
        path = prefix.rstrip(".") if key.strip().lower() == KIND_KEY else prefix + key
        entries = (
            flatten_overrides(value, path + ".") if isinstance(value, Mapping) else {path: value}
        )
        for entry_path in entries:
            spelling = normalise_name(entry_path)
            if spelling in paths_by_spelling:
                raise InputError(f"{paths_by_spelling[spelling]} is given twice")
            paths_by_spelling[spelling] = entry_path
        values_by_path |= entries
    return values_by_path


def suggest_path(path: str, valid_paths: Sequence[str], prefix: str = "") -> str:
    """Return the advice that ends the error message for an unknown path.

    Args:
        path: The unknown path, relative to `prefix`.
        valid_paths: The full paths that may be suggested.
        prefix: The path of the enclosing component, such as "greedy.".
    """
    # The path may lack its leading components: `epsilon` for `greedy.epsilon`.
    suffix = "." + normalise_name(path)
    completions = [valid for valid in valid_paths if normalise_name(valid).endswith(suffix)]
    equivalent = find_equivalent(prefix + path)
    # A custom component's field, such as `greedy.tau`, takes precedence over a third-party name.
    if equivalent and set(completions) <= set(equivalent.paths):
        return convert_flags_to_paths(equivalent.format_advice())
    if completions:
        return f"did you mean {' or '.join(map(repr, completions))}?"
    return suggest_name(prefix + path, valid_paths) or "see `mosopi train --help`"


def configure[AnyPart: Part](part: AnyPart, changes: Mapping[str, Any]) -> AnyPart:
    """Return a copy of `part` with fields replaced by path.

    A new component inherits the fields that it shares, through a base class, with the one that it
    replaces, except those passed to its constructor. Each component is constructed once, after
    all of its changes, so only the final combination must be valid.

    Args:
        part: An `Algorithm` or another component.
        changes: Values by dotted path or in nested mappings, such as
            `{"greedy": "mixture", "greedy.rate": 0.1}`. Paths ignore letter case, dashes and
            underscores. Strings are parsed as flags are. A component is given as a name, an
            import path, a class or an instance.

    Raises:
        InputError: If a path is unknown, or a value or a combination of components is invalid.
    """
    if not isinstance(part, Part):
        raise InputError(f"part must be an Algorithm or another Part; got {part!r}")
    return _apply_overrides(type(part), part, flatten_overrides(changes), "")


def _apply_overrides(cls: type, original: Any, overrides: dict[str, Any], prefix: str) -> Any:
    """Construct `cls` from `overrides` and the fields that it shares with `original`."""
    fields = {field.name: field for field in dataclasses.fields(cls)}
    field_values = _get_shared_fields(cls, original)

    # By field, then by the rest of the path. The empty path is the value of the field itself.
    overrides_by_field: dict[str, dict[str, Any]] = {}
    for path, value in overrides.items():
        if path:
            name = _resolve_field_name(cls, original, path, prefix)
            overrides_by_field.setdefault(name, {})[path.partition(".")[2]] = value

    for name, field_overrides in overrides_by_field.items():
        field, path = fields[name], prefix + name
        field_type = _get_field_type(cls, field)
        if isinstance(field_type, type) and issubclass(field_type, Part):
            component = field_values.get(name, field.default)
            field_values[name] = _override_component(field_type, component, field_overrides, path)
        elif set(field_overrides) != {""}:
            raise InputError(f"{path} is a value, and has no field {max(field_overrides)!r}")
        else:
            field_values[name] = _parse_value(field_type, field, field_overrides[""], path)
            validate_field(field, field_values[name], path)

    for name, field in fields.items():
        if field.default is not dataclasses.MISSING:
            field_values.setdefault(name, field.default)
        elif name not in field_values and field.default_factory is dataclasses.MISSING:
            raise InputError(f"{prefix}{name} has no default, so it must be given")
    return cls(**field_values)


def _override_component(
    base: type[Part], original: Any, overrides: dict[str, Any], path: str
) -> Part:
    """Return the component of type `base` that replaces `original` at `path`."""
    selection = overrides.get("", original)
    if not isinstance(selection, base):
        cls = _resolve_class(base, selection, path)
        return _apply_overrides(cls, original, overrides, path + ".")
    if selection is not original:
        selection = _inherit_unset_fields(selection, original)
    return _apply_overrides(type(selection), selection, overrides, path + ".")


def _get_shared_fields(cls: type, original: Any) -> dict[str, Any]:
    """Return the fields of `original` that `cls` has too, through a common base class."""
    return {
        field.name: getattr(original, field.name)
        for base in cls.__mro__
        if issubclass(base, Part) and isinstance(original, base)
        for field in dataclasses.fields(base)
    }


def _inherit_unset_fields(part: Part, original: Any) -> Part:
    shared_fields = _get_shared_fields(type(part), original)
    inherited_fields = {
        name: shared_fields[name] for name in list_unset_fields(part) if name in shared_fields
    }
    return dataclasses.replace(part, **inherited_fields) if inherited_fields else part


def _get_field_type(cls: type, field: dataclasses.Field) -> Any:
    """Return the annotation of `field` without type arguments: `tuple` for `tuple[int, ...]`."""
    is_deferred = isinstance(field.type, str)
    annotation = typing.get_type_hints(cls)[field.name] if is_deferred else field.type
    return typing.get_origin(annotation) or annotation


def _resolve_field_name(cls: type, original: Any, path: str, prefix: str) -> str:
    """Return the field of `cls` that the first segment of `path` names."""
    valid_paths = [prefix + field.name for field in dataclasses.fields(cls)]
    if field_path := find_name(prefix + path.partition(".")[0], valid_paths):
        return field_path.removeprefix(prefix)
    if isinstance(original, Part) and type(original) is cls:
        valid_paths = [nested_path for nested_path, _, _ in iterate_fields(original, prefix)]
    category = f"field of {get_type_name(cls)}" if prefix else "field"
    advice = suggest_path(path, valid_paths, prefix)
    raise InputError(f"unknown {category} {prefix + path!r}; {advice}")


def _resolve_class(base: type[Part], selection: Any, path: str) -> type:
    """Return the subclass of `base` for a built-in name, an import path or a class."""
    if isinstance(selection, str) and ":" not in selection:
        subclasses = list_subclasses(base)
        return subclasses[resolve_name(path, selection, subclasses)]
    cls = import_object(selection) if isinstance(selection, str) else selection
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise InputError(f"{path} must be a subclass of {base.__name__}; got {selection}")
    return cls


def _parse_value(field_type: Any, field: dataclasses.Field, value: Any, path: str) -> Any:
    if field.metadata.get("optional"):
        return None if normalise_name(str(value)) in ("none", "null") else parse_float(value, path)
    if field.metadata.get("accepts_callable") and not (isinstance(value, str) and ":" not in value):
        return import_object(value) if isinstance(value, str) else value
    if field_type in _PARSERS_BY_TYPE:
        return _PARSERS_BY_TYPE[field_type](value, path)
    if field.metadata.get("choices"):
        return resolve_name(path, str(value), field.metadata["choices"])
    if field_type is str or not isinstance(value, str):
        return value
    if field_type is Callable and ":" not in value:
        raise InputError(f"{path} must be an import path such as my_file.py:make; got {value!r}")
    return import_object(value) if ":" in value else parse_float(value, path)
