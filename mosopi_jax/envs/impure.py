"""The protocol of environments whose state is in Python objects on the host, outside JAX."""

import abc
from typing import NoReturn, Self

import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree, UInt8

from mosopi_jax.envs.protocol import Environment, Outcome
from mosopi_jax.errors import InputError

Handles = Int[Array, "envs 2"]
"""Refers to a batch of instances at one moment. Each call returns new handles, and expires the old.

So does the end of the process: a checkpoint holds expired handles.
"""


class ImpureEnvironment(Environment):
    """An environment that `VectorEnvironment` resets and steps as a batch, through host callbacks.

    The methods on `Handles` work under `jit` and in loops, but not under `vmap`.
    """

    def reset(self, key: PRNGKeyArray) -> NoReturn:
        self._reject_pure_call("reset")

    def step(self, state: PyTree[Array], action: Array, key: PRNGKeyArray) -> NoReturn:
        self._reject_pure_call("step")

    def _reject_pure_call(self, method_name: str) -> NoReturn:
        raise InputError(
            f"{self.name or 'this environment'} keeps its state outside JAX, so it has no pure"
            f" {method_name}; to modify it, apply Gymnasium's wrappers in the function that"
            " returns it"
        )

    @abc.abstractmethod
    def check_episode_length(self) -> None:
        """Raise `InputError` if the instances would truncate episodes before `episode_length`."""

    @abc.abstractmethod
    def reset_batch(self, keys: PRNGKeyArray) -> tuple[Handles, PyTree[Array]]:
        """Start an episode in one unused instance per key, and return their observations."""

    @abc.abstractmethod
    def step_batch(self, handles: Handles, actions: Array) -> tuple[Handles, Outcome]:
        """Step each instance. With expired `handles`, none is stepped, and all are `broken`.

        Args:
            handles: The instances. Each whose episode ended must have been reset or stopped.
            actions: One element of `action_space` per instance.
        """

    @abc.abstractmethod
    def reset_instances(
        self,
        handles: Handles,
        observations: PyTree[Array],
        mask: Bool[Array, " envs"],
        keys: PRNGKeyArray,
    ) -> tuple[Handles, PyTree[Array]]:
        """Start the next episode of some instances, and return the observations of all.

        Args:
            handles: The instances. If they have expired, this is `reset_batch(keys)`.
            observations: Their current observations.
            mask: Which to reset.
            keys: One per instance. Live instances continue their own random streams instead.
        """

    @abc.abstractmethod
    def stop_instances(self, handles: Handles, mask: Bool[Array, " envs"]) -> Handles:
        """Make the instances in `mask` ignore later steps. A batch with no other is unused."""

    @abc.abstractmethod
    def enable_rendering(self) -> tuple[Self, float]:
        """Return a copy that supports `render_frame`, and the seconds of video per step."""

    @abc.abstractmethod
    def render_frame(self, handles: Handles) -> UInt8[np.ndarray, "height width 3"]:
        """Return an RGB image of the first instance. This method cannot be traced."""
