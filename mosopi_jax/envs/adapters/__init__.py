"""Adapters from Brax, MuJoCo Playground, gymnax and Gymnasium to the `Environment` protocol."""

import functools
import importlib
import sys
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from mosopi_jax.config.extras import require_extra
from mosopi_jax.envs.protocol import Environment
from mosopi_jax.errors import InputError

# The module and name of the base class of each suite's environments.
ENV_SUITES = {
    "brax": ("brax.envs.base", "Env"),
    "gymnasium": ("gymnasium", "Env"),
    "gymnax": ("gymnax.environments.environment", "Environment"),
    "playground": ("mujoco_playground", "MjxEnv"),
}
_MJX_SUITES = ("brax", "playground")


def import_adapter(suite: str) -> ModuleType:
    """Import a suite's adapter: a module with `resolve_task_name`, `make_env` and `wrap_env`.

    Args:
        suite: A key of `ENV_SUITES`.
    """
    with require_extra(suite, f"{suite} environments"):
        if suite in _MJX_SUITES:  # import MJX quietly, before the suite imports it
            importlib.import_module("mosopi_jax.envs.physics.mjx_internals")
        return importlib.import_module(f"{__name__}.{suite}")


def adapt(env: Any) -> Environment:
    """Convert a third-party environment to an `Environment`.

    Args:
        env: A Brax, Playground or gymnax environment, or gymnax's pair `(env, params)`.
            An `Environment` is returned unchanged. Or a function without parameters that returns
            any of these, or a `gymnasium.Env`.
    """
    is_function = isinstance(env, FunctionType | MethodType | functools.partial)
    return adapt_factory(env) if is_function else _adapt_instance(env)


def adapt_factory(create: Callable[[], Any]) -> Environment:
    """Call `create`, and adapt its result. A Gymnasium environment calls it for each instance.

    Args:
        create: A function or a class, which takes no arguments.
    """
    return _adapt_instance(create(), create)


def _adapt_instance(env: Any, create: Callable | None = None) -> Environment:
    if isinstance(env, Environment):
        return env
    external_env, *params = env if isinstance(env, tuple) and len(env) == 2 else (env,)
    for suite, (module_name, class_name) in ENV_SUITES.items():
        # A library that has not been imported has no instances.
        module = sys.modules.get(module_name)
        if module and isinstance(external_env, getattr(module, class_name)):
            arguments = [create] if suite == "gymnasium" else params
            return import_adapter(suite).wrap_env(external_env, *arguments)
    description = f"the class {env.__name__}" if isinstance(env, type) else type(env).__name__
    raise InputError(
        "expected an instance of Environment, a single (not vectorised) gymnasium.Env, or a Brax,"
        f" Playground or gymnax environment; got {description}"
    )
