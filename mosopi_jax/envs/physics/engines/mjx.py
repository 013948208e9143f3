"""The mjx engine: MJX's JAX implementation, compiled into the XLA program."""

import contextlib
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jaxtyping import Array, Bool

from mosopi_jax.envs.physics.mjx_internals import (
    get_data_fields,
    insert_rotation_barriers,
    mjx,
    use_mujoco_contact_frames,
)
from mosopi_jax.envs.physics.model import Fields, Model, PhysicsState, list_on_demand_functions
from mosopi_jax.errors import InputError
from mosopi_jax.numerics.backend import has_accelerator
from mosopi_jax.numerics.trace_cache import cache_trace, hash_package
from mosopi_jax.numerics.tracing import trace_once

_MAX_FUSED_CHAIN_DEPTH = 6
_IGNORED_MODEL_FIELDS = (
    "actuator_actearly actuator_armature actuator_damping actuator_dampingpoly actuator_delay"
    " dof_dampingpoly geom_adhesion geom_surfacevel jnt_stiffnesspoly pair_adhesion sensor_delay"
    " sensor_interval tendon_dampingpoly tendon_stiffnesspoly"
).split()


def _limit_xla_fusion(model: Model) -> contextlib.AbstractContextManager:
    """While tracing a deep model for a CPU, stop XLA fusing one body's rotation with the next's.

    Its fused code recomputes shared terms, in a time that grows steeply with the depth: the
    kinematics of Pusher's ten links ran 200 times slower without these barriers.
    """
    depths = [0]
    for parent in model.mj.body_parentid[1:]:
        depths.append(depths[parent] + 1)
    if max(depths) <= _MAX_FUSED_CHAIN_DEPTH or has_accelerator():
        return contextlib.nullcontext()
    return insert_rotation_barriers()


def _list_ignored_features(mj: mujoco.MjModel) -> list[str]:
    """Return the features of `mj` that MJX accepts but does not simulate."""
    has_fluid = mj.opt.density > 0 or mj.opt.viscosity > 0
    values = {name: getattr(mj, name) for name in _IGNORED_MODEL_FIELDS} | {
        "actuatorgroupdisable": mj.opt.disableactuator,
        "noslip_iterations": mj.opt.noslip_iterations,
        "the sleep flag": mj.opt.enableflags & mujoco.mjtEnableBit.mjENBL_SLEEP,
        "the ipc flag": mj.opt.enableflags & mujoco.mjtEnableBit.mjENBL_IPC,
        "ellipsoid fluidshape": has_fluid and mj.geom_fluid[:, 0],
        "plugins": mj.nplugin,
    }
    return [name for name, value in values.items() if np.any(value)]


class MjxEngine:
    """The engine for TPUs, and for GPUs without Warp.

    Args:
        model: The nominal model.
        reads: The derived `MjData` fields that `simulate` returns.
    """

    float32_component_count = 1

    def __init__(self, model: Model, reads: tuple[str, ...]) -> None:
        self.model, self.reads = model, reads
        try:
            if ignored_features := _list_ignored_features(model.mj):
                raise NotImplementedError(f"it does not simulate {', '.join(ignored_features)}")
            with jax.ensure_compile_time_eval():
                self._nominal_model = mjx.put_model(model.mj, impl="jax")
                self._default_data = mjx.make_data(model.mj, impl="jax")
        except NotImplementedError as error:
            raise InputError(
                f"MJX cannot run this model ({error}); use the native engine"
            ) from error
        if missing_fields := set(reads) - set(get_data_fields(self._default_data)):
            raise InputError(
                f"MJX does not compute {', '.join(missing_fields)}; use the native engine"
            )
        self._step_functions: dict[int, Callable] = {}

    def simulate(
        self,
        substep_count: int,
        physics_state: PhysicsState,
        inputs: Fields,
        model_overrides: Fields,
    ) -> tuple[PhysicsState, Fields, Bool[Array, ""]]:
        if substep_count not in self._step_functions:
            self._step_functions[substep_count] = cache_trace(
                trace_once(functools.partial(self._simulate, substep_count)),
                lambda: (self.model.fingerprint, self.reads, substep_count, hash_package(mjx)),
            )
        return self._step_functions[substep_count](physics_state, inputs, model_overrides)

    def _simulate(
        self,
        substep_count: int,
        physics_state: PhysicsState,
        inputs: Fields,
        model_overrides: Fields,
    ) -> tuple[PhysicsState, Fields, Bool[Array, ""]]:
        model = self._nominal_model.tree_replace(model_overrides)
        data = self._make_data(physics_state, inputs)
        with _limit_xla_fusion(self.model), use_mujoco_contact_frames():
            if substep_count:
                data = jax.lax.fori_loop(0, substep_count, lambda _, x: mjx.step(model, x), data)
            else:
                data = mjx.forward(model, data)
        state_vector = self.model.pack_state(
            {name: getattr(data, name) for name in self.model.state_slices}
        )
        return state_vector[None], self._read_fields(model, data), jnp.array(False)

    def _make_data(self, physics_state: PhysicsState, inputs: Fields) -> mjx.Data:
        fields = self.model.unpack_state(physics_state[0]) | inputs
        return self._default_data.replace(
            **{
                name: value.astype(getattr(self._default_data, name).dtype)
                for name, value in fields.items()
            }
        )

    def _read_fields(self, model: mjx.Model, data: mjx.Data) -> Fields:
        for name in list_on_demand_functions(self.reads):
            data = getattr(mjx, name)(model, data)
        fields = get_data_fields(data)
        return {  # in MuJoCo's shapes: MJX does not flatten its rotation matrices
            name: fields[name].astype("float32").reshape(self.model.get_field_shape(name))
            for name in self.reads
        }
