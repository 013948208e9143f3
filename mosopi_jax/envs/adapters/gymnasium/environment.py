"""A Gymnasium environment as an `ImpureEnvironment`: the traced side of `InstancePool`."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray, PyTree

from mosopi_jax.envs.adapters.base import list_privileged_keys
from mosopi_jax.envs.adapters.gymnasium.factory import InstanceFactory, get_time_limit
from mosopi_jax.envs.adapters.gymnasium.pool import InstancePool
from mosopi_jax.envs.impure import Handles, ImpureEnvironment
from mosopi_jax.envs.protocol import Outcome
from mosopi_jax.errors import InputError, resolve_name
from mosopi_jax.numerics.callbacks import call_host, wait_for_callbacks
from mosopi_jax.spaces import ActionSpace, ObservationSpace

_DEFAULT_RENDER_FPS = 25

_pool_ids = itertools.count(1)


class _PoolRegistry(dict[int, InstancePool]):
    """The pools of a factory. It compares by identity, as a static field must be hashable."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # type: ignore[assignment]


class GymnasiumEnvironment(ImpureEnvironment):
    """A Gymnasium environment. Observation keys that begin with "privileged" are privileged.

    Args:
        factory: Creates its instances.
        episode_length: The time limit, in steps.
    """

    factory: InstanceFactory = eqx.field(static=True, repr=False)
    _pools: _PoolRegistry = eqx.field(static=True, repr=False)
    _pool_id: ArrayLike = eqx.field(repr=False)
    """A pytree leaf, so that all pools share the compiled programs. Pool 0 is never closed."""

    def __init__(self, factory: InstanceFactory, episode_length: int) -> None:
        self.factory, self.episode_length = factory, episode_length
        self._pools, self._pool_id = _PoolRegistry({0: InstancePool(factory)}), 0

    @property
    def action_space(self) -> ActionSpace:
        return self.factory.actions.space

    @property
    def observation_space(self) -> ObservationSpace:
        return self.factory.observation_space

    @property
    def privileged(self) -> tuple[str, ...]:
        return list_privileged_keys(self.observation_space)

    @property
    def engine(self) -> str | None:
        return "async" if self.factory.is_async else None

    @property
    def control_timestep(self) -> float | None:
        """That of a MuJoCo task. In other environments, `dt` has no agreed meaning."""
        env = self.factory.probe.unwrapped
        return getattr(env, "dt", None) if hasattr(env, "frame_skip") else None

    def convert_action(self, action: ArrayLike) -> Any:
        """Return a policy's `action` as an element of Gymnasium's action space."""
        return self.factory.actions.convert_actions(np.asarray(action))

    def replace_engine(self, engine: str) -> Self:
        is_async = resolve_name("Gymnasium engine", engine, ("sync", "async")) == "async"
        return self._replace_factory(dataclasses.replace(self.factory, is_async=is_async))

    def _replace_factory(self, factory: InstanceFactory) -> Self:
        pools = _PoolRegistry({0: InstancePool(factory)})
        return self.replace_fields(factory=factory, _pools=pools, _pool_id=0)

    def to_host(self) -> Self:
        return self

    def check_episode_length(self) -> None:
        time_limit = get_time_limit(self.factory.probe)
        if time_limit and time_limit < self.episode_length:
            raise InputError(
                f"episode_length must be at most {time_limit}, the limit of the environment's own"
                f" TimeLimit wrapper; got {self.episode_length}"
            )

    @contextlib.contextmanager
    def manage_instances(self) -> Iterator[Self]:
        pool_id = next(_pool_ids)
        pool = self._pools[pool_id] = InstancePool(self.factory)
        try:
            yield self.replace_fields(_pool_id=pool_id)
            jax.effects_barrier()
        except Exception:
            if pool.error is None:
                raise
            raise pool.error from pool.error.__cause__
        finally:
            wait_for_callbacks()
            self._pools.pop(pool_id).close()

    def reset_batch(self, keys: PRNGKeyArray) -> tuple[Handles, PyTree[Array]]:
        expired_handles = jnp.zeros((len(keys), 2), "int32")
        return self._reset(expired_handles, jnp.ones(len(keys), bool), keys)

    def step_batch(self, handles: Handles, actions: Array) -> tuple[Handles, Outcome]:
        flags = jax.ShapeDtypeStruct((len(handles),), bool)
        rewards = jax.ShapeDtypeStruct((len(handles),), "float32")
        outcomes: Any = self._get_observation_types(len(handles)), rewards, flags, flags, flags
        return self._call_pool(InstancePool.step, (handles, Outcome(*outcomes)), handles, actions)

    def reset_instances(
        self,
        handles: Handles,
        observations: PyTree[Array],
        mask: Bool[Array, " envs"],
        keys: PRNGKeyArray,
    ) -> tuple[Handles, PyTree[Array]]:
        return jax.lax.cond(
            mask.any(), lambda: self._reset(handles, mask, keys), lambda: (handles, observations)
        )

    def stop_instances(self, handles: Handles, mask: Bool[Array, " envs"]) -> Handles:
        return jax.lax.cond(
            mask.any(),
            lambda: self._call_pool(InstancePool.stop, handles, handles, mask),
            lambda: handles,
        )

    def enable_rendering(self) -> tuple[Self, float]:
        fps = self.factory.probe.metadata.get("render_fps") or _DEFAULT_RENDER_FPS
        return self._replace_factory(self.factory.enable_rendering()), 1 / fps

    def render_frame(self, handles: Handles) -> np.ndarray:
        frame = self._get_pool(self._pool_id).call(InstancePool.render, np.asarray(handles))
        if frame.ndim != 3 or frame.shape[2] != 3 or frame.dtype != np.uint8:
            raise InputError(
                "render must return a uint8 array of shape (height, width, 3);"
                f" got {frame.dtype}{list(frame.shape)}"
            )
        return frame

    def _reset(self, handles: Handles, mask: Array, keys: PRNGKeyArray) -> tuple[Handles, PyTree]:
        seeds = jax.random.key_data(keys)[:, -1] >> 1  # some simulators take a signed 32-bit seed
        result_types = handles, self._get_observation_types(len(handles))
        return self._call_pool(InstancePool.reset, result_types, handles, mask, seeds)

    def _get_observation_types(self, env_count: int) -> PyTree[jax.ShapeDtypeStruct]:
        return jax.tree.map(
            lambda space: jax.ShapeDtypeStruct((env_count, *space.shape), space.dtype),
            self.observation_space,
        )

    def _get_pool(self, pool_id: Any) -> InstancePool:
        if (pool := self._pools.get(int(pool_id))) is None:
            raise InputError("this environment was used after its manage_instances context ended")
        return pool

    def _call_pool(self, method: Callable, result_types: PyTree, *arguments: Array) -> Any:
        # The callback outlives the trace, so it must not hold this environment's tracers.
        get_pool = self.replace_fields(_pool_id=0, _progress=None)._get_pool

        def call_method(pool_id: np.ndarray, *arrays: np.ndarray) -> Any:
            return get_pool(pool_id).call(method, *arrays)

        return call_host(call_method, result_types, *self._forbid_vmap(self._pool_id, *arguments))

    def _forbid_vmap(self, *arguments: ArrayLike) -> tuple:
        """Return `arguments`, through an identity that raises `InputError` under `vmap`."""
        name = self.name or "a Gymnasium environment"

        def reject_vmap(*_: Any) -> NoReturn:
            raise InputError(
                f"{name} keeps its state outside JAX, so vmap cannot map over it; use"
                " mosopi.sweep, which trains the runs in turn"
            )

        identity = jax.custom_batching.custom_vmap(lambda *arrays: arrays)
        identity.def_vmap(reject_vmap)
        return identity(*map(jnp.asarray, arguments))
