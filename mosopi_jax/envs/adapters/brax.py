"""The adapter for Brax's environments, on any of its physics backends.

This is the only module that reads Brax's private registry, `envs._envs`.
"""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import brax
import mujoco
from brax import envs
from brax.base import System

from mosopi_jax.envs.adapters import brax_api
from mosopi_jax.envs.adapters.base import AdaptedEnvironment
from mosopi_jax.envs.adapters.constructor_arguments import bind_constructor_arguments
from mosopi_jax.envs.error_context import wrap_user_errors
from mosopi_jax.envs.physics.mjx_internals import mjx
from mosopi_jax.envs.physics.model import disable_mujoco_logging
from mosopi_jax.envs.protocol import Scene
from mosopi_jax.errors import InputError, resolve_name
from mosopi_jax.numerics.trace_cache import hash_package
from mosopi_jax.validation import require_integer

BACKENDS = ("generalized", "mjx", "positional", "spring")


def resolve_task_name(name: str) -> str:
    """Return a task's name as Brax spells it.

    Args:
        name: `TASK` or `TASK:BACKEND`, in any letter case.
    """
    task, colon, backend = name.partition(":")
    task = resolve_name("Brax task", task, envs._envs)
    return f"{task}:{resolve_name('Brax backend', backend, BACKENDS)}" if colon else task


def make_env(name: str, /, **arguments: Any) -> AdaptedEnvironment:
    """Build and adapt a registered Brax task.

    Args:
        name: From `resolve_task_name`.
        **arguments: Keyword arguments of the task's class, and of `PipelineEnv`.
    """
    task, _, backend = name.partition(":")
    if arguments:
        classes = envs._envs[task], envs.PipelineEnv
        arguments = bind_constructor_arguments(f"brax:{task}", classes, arguments)
    if "backend" in arguments:
        raise InputError(
            f"backend is part of the environment's name, as in brax:{task}:spring;"
            f" got the argument backend={arguments['backend']!r}"
        )
    require_integer(arguments.get("n_frames", 1), "n_frames", at_least=1)
    disable_mujoco_logging()
    with wrap_user_errors(f"building brax:{name}"), warnings.catch_warnings(action="ignore"):
        env = envs.get_environment(task, **arguments, **({"backend": backend} if backend else {}))
    return wrap_env(
        env, lambda: (name, arguments, hash_package(brax), hash_package(mjx), mujoco.__version__)
    )


def wrap_env(env: Any, get_fingerprint: Callable[[], tuple] | None = None) -> AdaptedEnvironment:
    """Adapt a Brax environment.

    Args:
        env: The environment, which may be wrapped.
        get_fingerprint: Identifies `env` across processes; see `cache_trace`.
    """
    model = getattr(getattr(env, "sys", None), "mj_model", None)
    scene = model and Scene(model, env.dt, lambda state: {"qpos": state.pipeline_state.q})
    dynamics, episode_length = brax_api.build_dynamics(
        _disable_model_validation(env), scene, get_fingerprint
    )
    return AdaptedEnvironment(dynamics, episode_length=episode_length)


def _disable_model_validation(env: Any) -> Any:
    """Copy `env` without its `mj_model`, so that Brax skips a check that current MuJoCo fails."""
    env = copy.copy(env)
    if "env" in vars(env):
        env.env = _disable_model_validation(env.env)
    elif isinstance(getattr(env, "sys", None), System) and env.backend != "mjx":
        env.sys = env.sys.replace(mj_model=None)
    return env
