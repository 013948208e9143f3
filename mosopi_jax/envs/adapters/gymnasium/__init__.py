"""The adapter for Gymnasium's environments, which run on the host in its vector environments."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs import registration

from mosopi_jax.config.trust import record_trust
from mosopi_jax.envs.adapters.gymnasium.environment import GymnasiumEnvironment
from mosopi_jax.envs.adapters.gymnasium.factory import InstanceFactory, get_time_limit
from mosopi_jax.envs.arguments import bind_arguments
from mosopi_jax.envs.error_context import wrap_user_errors
from mosopi_jax.envs.protocol import require_episode_length
from mosopi_jax.errors import InputError, find_name, resolve_name

DEFAULT_EPISODE_LENGTH = 27_000
"""The time limit of an environment without one, so that evaluation ends. It is Atari's limit."""


def resolve_task_name(name: str) -> str:
    """Return a task's ID as Gymnasium spells it, with its version.

    Args:
        name: `ID`, in any letter case, or `MODULE:ID` to import the module that registers it.
    """
    module_name, colon, env_id = name.rpartition(":")
    if colon:
        with wrap_user_errors(f"importing {module_name}"):
            importlib.import_module(module_name)
    if env_id not in gymnasium.registry:
        specs = sorted(gymnasium.registry.values(), key=lambda spec: spec.version or 0)
        latest_ids = {spec.id.removesuffix(f"-v{spec.version}"): spec.id for spec in specs}
        if unversioned_id := find_name(env_id, latest_ids):
            env_id = latest_ids[unversioned_id]
        env_id = resolve_name("Gymnasium ID", env_id, gymnasium.registry)
    if colon:
        record_trust([f"{module_name}:{env_id}"])
    return module_name + colon + env_id


def make_env(name: str, /, **arguments: Any) -> GymnasiumEnvironment:
    """Build and adapt a registered Gymnasium task.

    Args:
        name: From `resolve_task_name`.
        **arguments: Keyword arguments of the task's class, and `max_episode_steps`.
    """
    spec = gymnasium.spec(name.rpartition(":")[2])
    time_limit = arguments.pop("max_episode_steps", spec.max_episode_steps)
    if time_limit is not None:
        require_episode_length(time_limit, "max_episode_steps")
    with wrap_user_errors(f"building gymnasium:{name}"):
        creator = spec.entry_point
        creator = creator if callable(creator) else registration.load_env_creator(creator)
        arguments = bind_arguments(f"gymnasium:{name}", creator, arguments)
        # `episode_length` replaces `TimeLimit`, unless a registered wrapper may depend on that.
        max_episode_steps = time_limit if spec.additional_wrappers else -1
        create = functools.partial(
            _make_instance, spec, max_episode_steps=max_episode_steps, **arguments
        )
        env = wrap_env(create(), create)
    time_limits = filter(None, (time_limit, get_time_limit(env.factory.probe)))
    return env.replace_fields(episode_length=min(time_limits, default=DEFAULT_EPISODE_LENGTH))


def _make_instance(spec: Any, /, *, render_mode: str | None = None, **arguments: Any) -> Any:
    arguments |= {"render_mode": render_mode} if render_mode else {}
    return gymnasium.make(spec, disable_env_checker=True, **arguments)


def wrap_env(env: Any, create: Callable | None = None) -> GymnasiumEnvironment:
    """Adapt a Gymnasium environment.

    Args:
        env: An instance. It is reset and stepped once, to check it, and closed.
        create: A function that returns a new instance like `env`.
    """
    if create is None:
        raise InputError(
            "training needs several instances of a Gymnasium environment: pass a function that"
            f" returns one, as in make(lambda: gymnasium.make('CartPole-v1')); got {env}"
        )
    episode_length = get_time_limit(env) or DEFAULT_EPISODE_LENGTH
    return GymnasiumEnvironment(InstanceFactory.from_probe(env, create), episode_length)
