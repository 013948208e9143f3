"""The live instances of a Gymnasium environment: the host side of `GymnasiumEnvironment`."""

import dataclasses
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from mosopi_jax.envs.adapters.gymnasium.factory import InstanceFactory
from mosopi_jax.envs.adapters.gymnasium.instance import STOP_OPTION
from mosopi_jax.envs.adapters.gymnasium.spaces import convert_observation
from mosopi_jax.envs.error_context import wrap_user_errors
from mosopi_jax.envs.protocol import Outcome

MAX_BATCH_COUNT = 16
"""Nothing signals that a training state was dropped, so the least recently used batch is closed."""


@dataclasses.dataclass
class _Batch:
    """A vector environment. Its handle is the pair of `identifier` and `version`."""

    vector_env: Any
    identifier: int
    stopped_mask: np.ndarray
    version: int = 0

    @property
    def handle(self) -> tuple[int, int]:
        return self.identifier, self.version


class InstancePool:
    """Batches of instances by handle. The methods take and return NumPy arrays.

    Args:
        factory: Creates the instances.

    Attributes:
        error: The latest exception of `call`.
    """

    def __init__(self, factory: InstanceFactory) -> None:
        self.error: BaseException | None = None
        self._factory = factory
        self._batches: dict[tuple[int, int], _Batch] = {}  # least recently used first
        self._identifiers = itertools.count(1)
        self._executor = ThreadPoolExecutor(1, "gymnasium")

    def call(self, method: Callable, *arguments: Any) -> Any:
        """Return `method(self, *arguments)`.

        XLA calls back from varying threads, but an OpenGL context or a database connection belongs
        to the thread that created it. So all calls run in one thread.
        """
        try:
            return self._executor.submit(method, self, *arguments).result()
        except BaseException as error:
            self.error = error
            raise

    def reset(self, handles: np.ndarray, mask: np.ndarray, seeds: np.ndarray) -> tuple:
        """Reset the instances in `mask`, or with expired `handles` all of an unused batch."""
        if batch := self._batches.get(_get_handle(handles)):
            arguments: dict[str, Any] = {"options": {"reset_mask": mask}}
        else:
            batch, arguments = self._acquire_batch(len(mask)), {"seed": seeds.tolist()}
        with wrap_user_errors("reset"):
            observations, _ = batch.vector_env.reset(**arguments)
            return self._renew_handles(batch), self._convert_observations(observations, len(mask))

    def step(self, handles: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, Outcome]:
        """Step a batch. With expired `handles`, return `broken` placeholders."""
        env_count = len(handles)
        if not (batch := self._batches.get(_get_handle(handles))):
            observation = jax.tree.map(lambda _: 0, self._factory.observation_space)
            return handles, Outcome(observation, 0, broken=True)
        actions = self._factory.actions.convert_actions(actions, (env_count,))
        with wrap_user_errors("step"):
            observations, *results, _ = batch.vector_env.step(actions)
            outcomes = Outcome(self._convert_observations(observations, env_count), *results)
        return self._renew_handles(batch), outcomes

    def stop(self, handles: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Make the instances in `mask` ignore steps."""
        if not (batch := self._batches.get(_get_handle(handles))):
            return handles
        batch.vector_env.reset(options={"reset_mask": mask, STOP_OPTION: True})
        batch.stopped_mask |= mask
        return self._renew_handles(batch)

    def render(self, handles: np.ndarray) -> np.ndarray:
        """Return the frame of a batch's first instance."""
        with wrap_user_errors("render"):
            return np.array(self._batches[_get_handle(handles)].vector_env.render()[0])

    def close(self) -> None:
        """Close every instance, and end the thread."""
        try:
            self._executor.submit(self._close_batches, 0).result()
        finally:
            self._executor.shutdown()

    def _acquire_batch(self, env_count: int) -> _Batch:
        """Return a new batch, which takes over the instances of a stopped one if it can."""
        for handle, batch in self._batches.items():
            if len(batch.stopped_mask) == env_count and batch.stopped_mask.all():
                vector_env = self._batches.pop(handle).vector_env
                break
        else:
            self._close_batches(MAX_BATCH_COUNT - 1)
            with wrap_user_errors("creating an instance"):
                vector_env = self._factory.create_vector_env(env_count)
        batch = _Batch(vector_env, next(self._identifiers), np.zeros(env_count, bool))
        self._batches[batch.handle] = batch
        return batch

    def _close_batches(self, remaining_count: int) -> None:
        while len(self._batches) > remaining_count:
            vector_env = self._batches.pop(next(iter(self._batches))).vector_env
            with wrap_user_errors("close"):
                # After an error, a worker process may never reply.
                vector_env.close(terminate=self.error is not None)

    def _renew_handles(self, batch: _Batch) -> np.ndarray:
        del self._batches[batch.handle]
        batch.version = (batch.version + 1) % 2**31
        self._batches[batch.handle] = batch
        return np.array(batch.handle, "int32")

    def _convert_observations(self, observations: Any, env_count: int) -> Any:
        return convert_observation(self._factory.observation_space, observations, (env_count,))


def _get_handle(handles: np.ndarray) -> tuple[int, int]:
    return tuple(handles[0].tolist())
