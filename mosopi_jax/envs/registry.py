"""The registry of environments by name. A simulator is imported only when a name selects it."""

import functools
import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mosopi_jax.config.imports import ImportedFunction, get_import_path, import_object
from mosopi_jax.config.trust import record_trust
from mosopi_jax.envs.adapters import ENV_SUITES, adapt_factory, import_adapter
from mosopi_jax.envs.arguments import bind_arguments, serialise_arguments
from mosopi_jax.envs.error_context import wrap_user_errors
from mosopi_jax.envs.physics.randomise import randomise, split_randomised_name
from mosopi_jax.envs.protocol import Environment, require_episode_length
from mosopi_jax.errors import InputError, find_name, normalise_name, resolve_name, suggest_name

# `make` and `randomise` set these fields.
_RESERVED_NAMES = ("name", "engine", "episode_length", "randomisation_ranges")
# The module in `envs.tasks` and the description of each of Gymnasium's MuJoCo tasks.
_MUJOCO_TASKS = {
    "Ant-v5": ("locomotion", "a four-legged body runs"),
    "HalfCheetah-v5": ("locomotion", "a planar two-legged body runs"),
    "Hopper-v5": ("locomotion", "one planar leg hops without falling"),
    "Humanoid-v5": ("locomotion", "a human figure runs without falling"),
    "HumanoidStandup-v5": ("locomotion", "a human figure gets up from the floor"),
    "InvertedDoublePendulum-v5": ("pendulums", "a cart balances a jointed pole"),
    "InvertedPendulum-v5": ("pendulums", "a cart balances a pole"),
    "Pusher-v5": ("arms", "an arm pushes a cylinder to a goal"),
    "Reacher-v5": ("arms", "a two-joint arm reaches a target"),
    "Swimmer-v5": ("locomotion", "three links swim through a fluid"),
    "Walker2d-v5": ("locomotion", "a planar biped walks without falling"),
}


def list_environments() -> dict[str, str]:
    """Return a description of each name that `make` accepts, with one example for each suite."""
    from mosopi_jax.exact.tables import TOY_TEXT

    return {
        **{name: f"MuJoCo: {description}" for name, (_, description) in _MUJOCO_TASKS.items()},
        "Hopper-v5+mass=0.8..1.2": "MuJoCo, randomised: mass, friction, gain or damping",
        "brax:ant": "Brax: any of its tasks; brax:ant:spring selects the backend",
        "playground:CheetahRun": "MuJoCo Playground: any of its tasks (extra: playground)",
        "gymnax:CartPole-v1": "gymnax: any of its tasks, MinAtar too (extra: gymnax)",
        "gymnasium:CartPole-v1": "Gymnasium: any registered ID, or gymnasium:MODULE:ID",
        **dict.fromkeys(TOY_TEXT, "tabular MDP: one of Gymnasium's toy-text tasks"),
        "garnet:100x5": "tabular MDP: random, here with 100 states and 5 actions",
        "my_file.py:make": "custom: a function that returns an environment (or my.module:make)",
    }


def make(
    name: str | Callable,
    *,
    engine: str | None = None,
    episode_length: int | None = None,
    **arguments: Any,
) -> Environment:
    """Build an environment from its name.

    Args:
        name: A name that `list_environments` describes, in any letter case, such as "Hopper-v5",
            "Hopper-v5+mass=0.8..1.2", "brax:ant" or "my_file.py:make". Or the function itself;
            runs can rebuild the environment only if that is defined at the top level of a file.
        engine: "native", "warp" or "mjx", for MuJoCo and Playground tasks. The default depends on
            JAX's default device. For a Gymnasium environment, "async" gives each instance its own
            process.
        episode_length: A time limit, in steps, that replaces the environment's own.
        **arguments: Keyword arguments of a built-in task or of a custom function, or entries of a
            Playground task's configuration. They must be JSON values, because runs store them.
    """
    if not (isinstance(name, str) or callable(name)):
        raise InputError(f"name must be a string such as 'Hopper-v5', or a function; got {name!r}")
    if episode_length is not None:
        require_episode_length(episode_length)
    if not isinstance(engine, str | None):
        raise InputError(f"engine must be a string; got {engine!r}")
    arguments = json.loads(serialise_arguments(arguments))
    if isinstance(name, str):
        base_name, randomise_calls = split_randomised_name(name)
        env = _build_env(base_name, engine, arguments)
        for ranges in randomise_calls:
            env = randomise(env, **ranges)
    else:
        env = _build_from_function(name, arguments)
    if episode_length is not None:
        env = env.replace_fields(episode_length=episode_length)
    return env if engine in (None, env.engine) else env.replace_engine(engine)


def get_env_import_path(name: str) -> str | None:
    """Return the custom function that `make` would call, or Gymnasium's `MODULE:ID`, if any.

    Args:
        name: An environment's name, as for `make`.
    """
    name, _ = split_randomised_name(name)
    prefix, colon, task_name = name.partition(":")
    if prefix.casefold() == "gymnasium" and ":" in task_name:
        return task_name
    return name if colon and prefix.casefold() not in (*ENV_SUITES, "garnet") else None


def check_env_args(env_args: Any) -> dict[str, Any]:
    """Return `env_args` if `make(name, **env_args)` would pass all of them to the environment.

    Args:
        env_args: From `--env-arg` or from a configuration file.
    """
    if not isinstance(env_args, dict):
        raise InputError(f"env_args must be an object of arguments by name; got {env_args!r}")
    flags_by_name = {"name": "--env", "engine": "--engine", "episode_length": "--episode-length"}
    for name, flag in flags_by_name.items():
        if find_name(name, env_args):
            raise InputError(f"{name} is not an environment argument; set it with {flag}")
    return env_args


def is_same_task(name: str, other_name: str) -> bool:
    """Return whether two names select one task or one function, whose file may have moved.

    Args:
        name: An environment's name, as for `make`. Its randomisation is ignored.
        other_name: Another such name.
    """

    def identify_task(name: str) -> str:
        if import_path := get_env_import_path(name):
            return ":" + import_path.rpartition(":")[2]
        return normalise_name(split_randomised_name(name)[0])

    return identify_task(name) == identify_task(other_name)


def _build_env(name: str, engine: str | None, arguments: dict[str, Any]) -> Environment:
    suite, colon, task_name = name.partition(":")
    suite = suite.casefold()
    if suite in ENV_SUITES and colon:
        adapter = import_adapter(suite)
        engine = adapter.resolve_engine(engine) if suite == "playground" else None
        task_name = adapter.resolve_task_name(task_name)
        return _load_external_env(suite, task_name, engine, serialise_arguments(arguments))
    if import_path := get_env_import_path(name):
        return _load_user_env(import_path, arguments)
    if name.endswith(".py"):
        raise InputError(f"name the function that returns the environment, as in {name}:make")
    if not colon:
        name = _resolve_built_in_name(name)
    if name in _MUJOCO_TASKS:
        module = importlib.import_module(f"mosopi_jax.envs.tasks.{_MUJOCO_TASKS[name][0]}")
        return _call_factory(name, getattr(module, name.removesuffix("-v5")), arguments)
    from mosopi_jax.envs.table import make_table_env

    env = make_table_env(name)
    return _call_factory(env.name, lambda: env, arguments)


def _resolve_built_in_name(name: str) -> str:
    names = list_environments()
    if not find_name(name, names):
        import gymnasium

        if env_id := find_name(name, gymnasium.registry):
            advice = suggest_name(name, names) or "it is not built in."
            raise InputError(
                f"unknown environment {name!r}; {advice} Gymnasium's own is 'gymnasium:{env_id}'"
            )
    return resolve_name("environment", name, names)


def _call_factory(
    name: str, factory: Callable, arguments: dict[str, Any], picklable: Callable | None = None
) -> Environment:
    """Build an environment, and record the name and the arguments that rebuild it."""
    arguments = bind_arguments(name or "the function", factory, arguments, _RESERVED_NAMES)
    env = adapt_factory(functools.partial(picklable or factory, **arguments))
    return env.replace_fields(name=name, _arguments_json=serialise_arguments(arguments))


@functools.cache  # adapted environments compare by identity, so a second one would recompile
def _load_external_env(
    suite: str, task_name: str, engine: str | None, arguments_json: str
) -> Environment:
    options = {"engine": engine} if engine else {}
    factory = functools.partial(import_adapter(suite).make_env, task_name, **options)
    return _call_factory(f"{suite}:{task_name}", factory, json.loads(arguments_json))


def _load_user_env(import_path: str, arguments: dict[str, Any]) -> Environment:
    """Call a custom factory, and name its environment by an absolute import path."""
    name, (module_path, _, function_name) = import_path, import_path.rpartition(":")
    if module_path.endswith(".py"):
        name = f"{Path(module_path).expanduser().resolve()}:{function_name}"
    factory = import_object(import_path)
    with wrap_user_errors(import_path):
        return _call_factory(name, factory, arguments, ImportedFunction(name))


def _build_from_function(function: Callable, arguments: dict[str, Any]) -> Environment:
    """Call a custom factory, and name its environment if another process could import it."""
    qualified_name = getattr(function, "__qualname__", "")
    module = sys.modules.get(getattr(function, "__module__", ""))
    if hasattr(module, "__file__") and getattr(module, qualified_name, None) is function:
        record_trust([import_path := get_import_path(function)])
        return _load_user_env(import_path, arguments)
    with wrap_user_errors("building the environment"):
        return _call_factory("", function, arguments)
