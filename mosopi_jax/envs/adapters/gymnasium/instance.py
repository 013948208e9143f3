"""The wrapper around each instance of a Gymnasium environment."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from mosopi_jax.errors import InputError
from mosopi_jax.spaces import ACTION_MASK_KEY

OBSERVATION_KEY = "observation"
"""The key of an observation that becomes a dictionary only to hold an action mask."""
MASK_METHOD_NAME = "action_masks"  # as in sb3-contrib
STOP_OPTION = "stop"


def add_action_mask(observation: Any, action_mask: Any) -> dict[str, Any]:
    """Return a dictionary of `observation` and `action_mask`, or of their spaces."""
    items = observation if isinstance(observation, Mapping) else {OBSERVATION_KEY: observation}
    return {**items, ACTION_MASK_KEY: action_mask}


def flatten_action_mask(action_mask: Any, size: int) -> np.ndarray:
    """Return `action_mask`, an array or a tuple of one per factor, as `size` booleans."""
    mask = np.hstack(action_mask) if isinstance(action_mask, tuple) else np.ravel(action_mask)
    if len(mask) != size:
        raise InputError(
            f"{ACTION_MASK_KEY} must have {size} elements, one per value of each discrete action;"
            f" got {len(mask)}"
        )
    return mask != 0


class Instance(gymnasium.Wrapper):
    """Moves an action mask into the observation, drops `info`, and can be stopped.

    A vector environment steps all its instances, but no instance may be stepped after its episode
    has ended. After `reset(options={STOP_OPTION: True})`, steps only repeat the last observation.

    Args:
        env: The environment.
        mask_size: The length of the action mask in `info` or from `action_masks()`; 0 for none.
    """

    def __init__(self, env: Any, mask_size: int) -> None:
        super().__init__(env)
        self.metadata = dict(env.metadata)  # a vector environment modifies it
        self._mask_size, self._is_stopped = mask_size, False
        self._observation: Any = None
        if mask_size:
            mask_space = gymnasium.spaces.MultiBinary(mask_size)
            self.observation_space = gymnasium.spaces.Dict(
                add_action_mask(env.observation_space, mask_space)
            )

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        self._is_stopped = bool(options and options.get(STOP_OPTION))
        if not self._is_stopped:
            observation, info = self.env.reset(seed=seed)
            self._observation = self.observe(observation, info)
        return self._observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if self._is_stopped:
            return self._observation, 0.0, False, False, {}
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._observation = self.observe(observation, info, terminated)
        reward = reward.item() if isinstance(reward, np.ndarray) else reward
        return self._observation, reward, terminated, truncated, {}

    def observe(self, observation: Any, info: dict, terminated: bool = False) -> Any:
        """Return the environment's `observation`, with the action mask that belongs to it."""
        if not self._mask_size:
            return observation
        if ACTION_MASK_KEY in info:
            action_mask = info[ACTION_MASK_KEY]
        elif terminated:
            action_mask = np.ones(self._mask_size, bool)
        elif self.env.has_wrapper_attr(MASK_METHOD_NAME):
            action_mask = self.env.get_wrapper_attr(MASK_METHOD_NAME)()
        else:
            raise InputError(f"info has {ACTION_MASK_KEY!r} after the first reset, but not later")
        return add_action_mask(observation, flatten_action_mask(action_mask, self._mask_size))
