"""The adapter for gymnax's environments, which bypasses their auto-reset and time limit."""

import dataclasses
import inspect
import math
import warnings
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces
from gymnax.environments.environment import Environment
from jaxtyping import Array, PRNGKeyArray, PyTree

from mosopi_jax.envs.adapters.base import AdaptedEnvironment
from mosopi_jax.envs.adapters.constructor_arguments import bind_constructor_arguments
from mosopi_jax.envs.adapters.pruning import PrunedDynamics
from mosopi_jax.envs.error_context import wrap_user_errors
from mosopi_jax.envs.protocol import Outcome
from mosopi_jax.errors import InputError, resolve_name
from mosopi_jax.spaces import ActionSpace, Box, Discrete


def resolve_task_name(name: str) -> str:
    """Return a task's name as gymnax spells it.

    Args:
        name: The name, in any letter case.
    """
    return resolve_name("gymnax task", name, gymnax.registered_envs)


def make_env(name: str, /, **arguments: Any) -> AdaptedEnvironment:
    """Build and adapt a registered gymnax task.

    Args:
        name: From `resolve_task_name`.
        **arguments: Keyword arguments of the task's class, and fields of its `EnvParams`.
    """
    with wrap_user_errors(f"building gymnax:{name}"), warnings.catch_warnings(action="ignore"):
        env, params = gymnax.make(name)
        if not arguments:
            return wrap_env(env, params)
        classes = type(env), type(params)
        arguments = bind_constructor_arguments(f"gymnax:{name}", classes, arguments)
        constructor_names = arguments.keys() & inspect.signature(type(env)).parameters.keys()
        if constructor_names:
            env, params = gymnax.make(name, **{key: arguments[key] for key in constructor_names})
        fields = {key: value for key, value in arguments.items() if key not in constructor_names}
        return wrap_env(env, dataclasses.replace(params, **fields))


def wrap_env(env: Any, params: Any = None) -> AdaptedEnvironment:
    """Adapt a gymnax environment.

    Args:
        env: The environment.
        params: Its `EnvParams`; by default `env.default_params`.
    """
    params = env.default_params if params is None else params
    action_space, observation_space = env.action_space(params), env.observation_space(params)
    if isinstance(observation_space, spaces.Discrete):
        declared_space = Discrete(int(observation_space.n))
        dtype = declared_space.dtype
    else:
        declared_space = None
        # MinAtar's channels are binary: booleans take a quarter of the memory, and skip
        # standardisation.
        dtype = "bool" if "MinAtar" in env.name else "float32"

    # The default `is_truncated` is the time limit, which `episode_length` replaces.
    has_own_truncation = type(env).is_truncated is not Environment.is_truncated

    def cast_observation(observation: PyTree) -> PyTree[Array]:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), observation)

    def reset(key: PRNGKeyArray) -> tuple[Any, PyTree[Array]]:
        observation, state = env.reset_env(key, params)
        return state, cast_observation(observation)

    def step(state: Any, action: Array, key: PRNGKeyArray) -> tuple[Any, Outcome]:
        action = action.reshape(action_space.shape)
        observation, state, reward, terminated, _ = env.step_env(key, state, action, params)
        reward, terminated = jnp.asarray(reward, "float32"), jnp.asarray(terminated, bool)
        truncated = jnp.asarray(has_own_truncation and env.is_truncated(state, params), bool)
        flags = terminated.squeeze(), truncated.squeeze()
        return state, Outcome(cast_observation(observation), reward.squeeze(), *flags)

    dynamics = PrunedDynamics(reset, step, _convert_action_space(action_space))
    return AdaptedEnvironment(
        dynamics, declared_space, episode_length=int(params.max_steps_in_episode)
    )


def _convert_action_space(space: Any) -> ActionSpace:
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n))
    if isinstance(space, spaces.Box):
        return Box(np.ravel(space.low), np.ravel(space.high), math.prod(space.shape))
    raise InputError(f"action_space must be a Discrete or a Box; got {type(space).__name__}")
