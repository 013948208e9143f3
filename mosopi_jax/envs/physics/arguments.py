"""Constructor arguments of a task whose default a subclass replaces with a class attribute."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np


class _HashableDict(dict):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def _make_hashable(value: Any) -> Any:
    """Convert arrays and lists to tuples, as a static field is part of `jit`'s cache key."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = value.tolist()
    if isinstance(value, Mapping):
        return _HashableDict({key: _make_hashable(item) for key, item in value.items()})
    return tuple(map(_make_hashable, value)) if isinstance(value, list | tuple) else value


def declare_argument(default: Any) -> Any:
    """Return a static, keyword-only field that `inherit_arguments` recognises.

    Args:
        default: The field's default value.
    """
    return eqx.field(
        static=True,
        default=_make_hashable(default),
        converter=_make_hashable,
        kw_only=True,
        metadata={"is_task_argument": True},
    )


def inherit_arguments(cls: type) -> None:
    """Redeclare each inherited argument for which a new class has a class attribute.

    A dataclass's `__init__` would overwrite that attribute with the inherited default.

    Args:
        cls: The class, before it is processed as a dataclass.
    """
    inherited_fields = {
        name: field
        for base in reversed(cls.__mro__[1:])
        for name, field in getattr(base, "__dataclass_fields__", {}).items()
    }
    annotations = {}
    for name, field in inherited_fields.items():
        if not field.metadata.get("is_task_argument"):
            continue
        value = inspect.getattr_static(cls, name)
        if isinstance(value, property):
            annotations[name] = ClassVar
        elif not isinstance(value, dataclasses.Field) and (
            name in vars(cls) or value is not field.default
        ):
            annotations[name] = field.type
            setattr(cls, name, declare_argument(value))
    if annotations:
        cls.__annotations__ = inspect.get_annotations(cls) | annotations
