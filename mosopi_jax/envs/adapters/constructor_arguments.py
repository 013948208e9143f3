"""The check of arguments that a third-party task distributes over several constructors."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from mosopi_jax.envs.arguments import bind_arguments


def bind_constructor_arguments(
    env_name: str, classes: Iterable[type], arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """Like `bind_arguments`, for the parameters of `classes` that have a default value.

    Args:
        env_name: The environment's name, for error messages.
        classes: If several have a parameter, the first determines its type. `**kwargs` is ignored.
        arguments: JSON values by name.
    """
    parameters: dict[str, inspect.Parameter] = {}
    for cls in classes:
        for name, parameter in inspect.signature(cls).parameters.items():
            if parameter.default is not parameter.empty:
                parameters.setdefault(name, parameter.replace(kind=parameter.KEYWORD_ONLY))
    merged_constructor: Any = lambda: None  # noqa: E731
    merged_constructor.__signature__ = inspect.Signature(list(parameters.values()))
    return bind_arguments(env_name, merged_constructor, arguments)
