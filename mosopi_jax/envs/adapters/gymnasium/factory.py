"""Creating vector environments from a function that returns a Gymnasium environment."""

import contextlib
import dataclasses
import functools
import inspect
import signal
import threading
from collections.abc import Callable, Mapping
from typing import Any, Self

import gymnasium
import numpy as np

from mosopi_jax.envs.adapters.gymnasium.instance import (
    MASK_METHOD_NAME,
    Instance,
    flatten_action_mask,
)
from mosopi_jax.envs.adapters.gymnasium.spaces import (
    ActionConverter,
    check_observation,
    convert_observation_space,
)
from mosopi_jax.envs.error_context import wrap_user_errors
from mosopi_jax.errors import InputError
from mosopi_jax.spaces import ACTION_MASK_KEY, ActionSpace, Box, MultiDiscrete, ObservationSpace

_RENDER_MODE = "rgb_array"


def get_time_limit(env: Any) -> int | None:
    """Return the step count at which the outermost `TimeLimit` of `env` truncates, if any."""
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            return int(env._max_episode_steps)  # `spec` is None unless `env` is registered
        env = env.env
    return None


def _create_instance(create: Callable, mask_size: int) -> Instance:
    # Only a worker process calls this in its main thread. It must survive a Ctrl-C, which the
    # terminal sends to the process group, until the run has saved a checkpoint.
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    return Instance(create(), mask_size)


def _create_renderable(create: Callable) -> Any:
    if "render_mode" in inspect.signature(create).parameters:
        return create(render_mode=_RENDER_MODE)
    env = create()
    env.unwrapped.render_mode = _RENDER_MODE
    return env


def _check_result(result: Any, method_name: str, field_names: str) -> None:
    field_count = len(field_names.split(","))
    is_tuple = isinstance(result, tuple | list)
    if not (is_tuple and len(result) == field_count and isinstance(result[-1], Mapping)):
        actual = f"({', '.join(type(item).__name__ for item in result)})" if is_tuple else None
        raise InputError(
            f"{method_name} must return ({field_names}); got {actual or type(result).__name__}"
        )


def _get_action_mask(observation: Any) -> Any:
    return observation.get(ACTION_MASK_KEY) if isinstance(observation, Mapping) else None


def _select_legal_action(space: ActionSpace, observation: Any) -> np.ndarray:
    """Return the centre of a `Box`, or the first legal value of each discrete factor."""
    if isinstance(space, Box):
        return np.mean([space.low, space.high], axis=0)
    mask = _get_action_mask(observation)
    mask = flatten_action_mask(np.ones(space.size) if mask is None else mask, space.size)
    counts = space.nvec if isinstance(space, MultiDiscrete) else [space.n]
    return np.add([row.argmax() for row in np.split(mask, np.cumsum(counts)[:-1])], space.start)


@dataclasses.dataclass(frozen=True, eq=False)
class InstanceFactory:
    """A function that returns a `gymnasium.Env`, and what its first instance revealed.

    Args:
        create: The function.
        probe: Its first instance, which is closed.
        observation_space: The converted observation space, with any action mask.
        actions: The converter of actions.
        mask_size: The length of the action mask that `Instance` adds; 0 for none.
        is_async: Whether each instance has its own process.
    """

    create: Callable
    probe: Any
    observation_space: ObservationSpace
    actions: ActionConverter
    mask_size: int
    is_async: bool = False

    @classmethod
    def from_probe(cls, env: Any, create: Callable) -> Self:
        """Check `env`, an instance from `create`, with one reset and one step, and close it."""
        with contextlib.closing(env):
            convert_observation_space(getattr(env, "observation_space", None))
            actions = ActionConverter(getattr(env, "action_space", None))
            with wrap_user_errors("reset"):
                _check_result(result := env.reset(seed=0), "reset", "observation, info")
                check_observation(env.observation_space, result[0])
            has_mask = ACTION_MASK_KEY in result[1] or env.has_wrapper_attr(MASK_METHOD_NAME)
            is_observed = _get_action_mask(result[0]) is not None
            needs_mask = has_mask and not (is_observed or isinstance(actions.space, Box))
            mask_size = actions.space.size if needs_mask else 0
            instance = Instance(env, mask_size)
            with wrap_user_errors("step"):
                action = _select_legal_action(actions.space, instance.observe(*result))
                result = env.step(actions.convert_actions(action))
                _check_result(result, "step", "observation, reward, terminated, truncated, info")
                check_observation(env.observation_space, result[0])
        space = convert_observation_space(instance.observation_space)
        return cls(create, env, space, actions, mask_size)

    def enable_rendering(self) -> Self:
        """Return a factory of instances whose `render` returns an RGB array."""
        if _RENDER_MODE not in (render_modes := self.probe.metadata.get("render_modes", [])):
            raise InputError(
                f"to be rendered, the environment's metadata['render_modes'] must contain"
                f" {_RENDER_MODE!r}; got {render_modes}"
            )
        create = functools.partial(_create_renderable, self.create)
        return dataclasses.replace(self, create=create, is_async=False)

    def create_vector_env(self, env_count: int) -> Any:
        """Return a `gymnasium.vector.VectorEnv` of `env_count` instances, without auto-reset."""
        functions = [functools.partial(_create_instance, self.create, self.mask_size)] * env_count
        options = {"copy": False, "autoreset_mode": gymnasium.vector.AutoresetMode.DISABLED}
        if self.is_async:  # JAX's threads make `fork` unsafe
            return gymnasium.vector.AsyncVectorEnv(functions, context="spawn", **options)
        vector_env = gymnasium.vector.SyncVectorEnv(functions, **options)
        if vector_env.envs[0].unwrapped is self.probe.unwrapped:
            raise InputError("the function must return a new Gymnasium environment at every call")
        return vector_env
