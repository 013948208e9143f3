"""The interface of a physics engine, and its selection by name or by device."""

import functools
import importlib.util
from typing import Protocol

import jax.extend.backend
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mosopi_jax.envs.physics.model import Fields, Model, PhysicsState
from mosopi_jax.errors import resolve_name
from mosopi_jax.numerics.backend import get_platform


class Engine(Protocol):
    """A physics simulator as a pure function of one instance's state. `build_engine` builds one."""

    float32_component_count: int
    """The number of float32 components in this engine's `PhysicsState`."""

    def simulate(
        self,
        substep_count: int,
        physics_state: PhysicsState,
        inputs: Fields,
        model_overrides: Fields,
    ) -> tuple[PhysicsState, Fields, Bool[Array, ""]]:
        """Return the next state, the derived fields as `mj_step` leaves them, and a failure flag.

        Args:
            substep_count: Physics steps; 0 computes the derived fields without stepping.
            physics_state: The state to start from.
            inputs: `ctrl`, and optionally `qfrc_applied` and `xfrc_applied`, which default to zero.
            model_overrides: `MjModel` fields that replace the model's, by attribute path, such as
                `body_mass` or `opt.gravity`.
        """


def make_physics_state(engine: Engine, state_vector: Float[Array, " size"]) -> PhysicsState:
    """Pad a state vector with zero components, to an engine's `PhysicsState`.

    Args:
        engine: The engine that will step the state.
        state_vector: From `Model.pack_state`.
    """
    return jnp.pad(state_vector[None], ((0, engine.float32_component_count - 1), (0, 0)))


def choose_engine(name: str | None) -> str:
    """Return the canonical name of an engine.

    Args:
        name: "mjx", "native" or "warp", in any letter case. None or an empty string selects the
            fastest engine on JAX's default device.
    """
    if name:
        return resolve_name("engine", name, ("mjx", "native", "warp"))
    if get_platform() == "cpu":
        return "native"
    return "warp" if get_platform() == "gpu" and _can_run_warp() else "mjx"


def _can_run_warp() -> bool:
    backends = jax.extend.backend.backends()
    if "rocm" in backends or not importlib.util.find_spec("warp"):
        return False
    from mosopi_jax.envs.physics.engines.warp_worlds import wp

    return "cuda" not in backends or wp.is_cuda_available()  # it may need a newer driver than JAX


@functools.cache
def build_engine(name: str, model: Model, reads: tuple[str, ...]) -> Engine:
    """Build an engine, once per process, or raise `InputError` if it cannot simulate the model.

    Args:
        name: From `choose_engine`.
        model: The nominal model.
        reads: The derived `MjData` fields that `simulate` returns.
    """
    if name == "native":
        from mosopi_jax.envs.physics.engines.native import NativeEngine

        return NativeEngine(model, reads)
    if name == "warp":
        from mosopi_jax.envs.physics.engines.warp import WarpEngine

        return WarpEngine(model, reads)
    from mosopi_jax.envs.physics.engines.mjx import MjxEngine

    return MjxEngine(model, reads)
