"""The configuration of a Playground task, with a user's overrides."""

from collections.abc import Mapping
from typing import Any

from mujoco_playground import registry

from mosopi_jax.envs.error_context import wrap_user_errors
from mosopi_jax.errors import InputError, resolve_name
from mosopi_jax.validation import check_range, require_integer

RANDOMISE_ARGUMENT = "randomise"
"""The argument that enables a task's own domain randomiser. It is not a configuration key."""


def build_config(task_name: str, overrides: Mapping[str, Any]) -> Any:
    """Return a task's `ConfigDict`, for MJX's JAX implementation.

    Args:
        task_name: A task's name as Playground spells it.
        overrides: Values by dotted key, as in `config_overrides`. A nested dictionary is merged.
    """
    config = registry.get_default_config(task_name)
    keys = [*_flatten_keys(config.to_dict()), RANDOMISE_ARGUMENT]
    for name, value in _flatten_keys(overrides).items():
        if name == "impl":
            raise InputError(f"engine selects a Playground task's impl; got impl={value!r}")
        path, bracket, index = name.partition("[")  # `key[0]` is an element of a list
        key = resolve_name(f"playground:{task_name} argument", path, keys) + bracket + index
        with wrap_user_errors(f"setting {key} to {value!r}"):
            config.update_from_flattened_dict({key: value})
    if "impl" in config:
        config.impl = "jax"
    _check_config(config)
    return config


def _flatten_keys(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat_values: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat_values |= _flatten_keys(value, f"{prefix}{name}.")
        else:
            flat_values[f"{prefix}{name}"] = value
    return flat_values


def _check_config(config: Any) -> None:
    if config.get("vision"):
        raise InputError("vision must be false: only Playground's state-based tasks are supported")
    check_range(config.sim_dt, "sim_dt", above=0)
    check_range(config.ctrl_dt, "ctrl_dt")
    if config.ctrl_dt < config.sim_dt:
        raise InputError(f"ctrl_dt must be at least sim_dt ({config.sim_dt}); got {config.ctrl_dt}")
    require_integer(config.get("action_repeat", 1), "action_repeat", at_least=1)
