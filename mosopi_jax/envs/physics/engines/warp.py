"""The warp engine: MuJoCo Warp behind one callback per step, on XLA's buffers and stream."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.experimental.buffer_callback import Buffer, ExecutionContext, buffer_callback
from jax.scipy.spatial.transform import Rotation
from jaxtyping import Array, Bool, Float

from mosopi_jax.envs.physics.engines.pool import SimulatorPool
from mosopi_jax.envs.physics.engines.warp_worlds import (
    RowLayout,
    WorldBatch,
    get_field_sizes,
    has_failed,
)
from mosopi_jax.envs.physics.model import Fields, Model, PhysicsState
from mosopi_jax.errors import InputError

# Warp stores these rotation matrices as quaternions.
_QUATERNION_FIELDS = {
    "xmat": "xquat",
    "ximat": "xiquat",
    "geom_xmat": "geom_xquat",
    "site_xmat": "site_xquat",
}
# Warp has fields of these names, but fills them only for some models, or in another layout.
_SOLVER_FIELDS = frozenset({"nidof", "nisland", "qLD", "qLDiagInv"})
_DLPACK_CUDA = 2


@jax.default_matmul_precision("highest")
def _convert_to_matrices(quaternions: Float[Array, " 4*n"]) -> Float[Array, "n 3 3"]:
    return Rotation.from_quat(jnp.roll(quaternions.reshape(-1, 4), -1, axis=1)).as_matrix()


class WarpEngine:
    """The engine for NVIDIA GPUs. Any nesting of `vmap` becomes one batch of worlds.

    Args:
        model: The nominal model.
        reads: The derived `MjData` fields that `simulate` returns.
    """

    float32_component_count = 1

    def __init__(self, model: Model, reads: tuple[str, ...]) -> None:
        self.model, self.reads = model, reads
        try:
            if model.mj.opt.enableflags & mujoco.mjtEnableBit.mjENBL_SLEEP:
                raise NotImplementedError("sleeping bodies are not part of the state")
            sizes = get_field_sizes(model.mj)
        except (NotImplementedError, ValueError) as error:
            message = f"Warp cannot run this model ({error}); use the native engine"
            raise InputError(message) from error

        def is_computed(name: str) -> bool:
            has_same_size = sizes.get(name) == math.prod(model.get_field_shape(name))
            return name in _QUATERNION_FIELDS or (has_same_size and name not in _SOLVER_FIELDS)

        if missing_fields := list(itertools.filterfalse(is_computed, reads)):
            raise InputError(
                f"Warp does not compute {', '.join(missing_fields)}; use the native engine"
            )
        self._state_names = [name for name in model.state_slices if name in sizes]
        output_names = [*self._state_names, *(_QUATERNION_FIELDS.get(name, name) for name in reads)]
        self._output_sizes = {name: sizes[name] for name in output_names if sizes[name]}
        self._simulator_pool: SimulatorPool[WorldBatch] = SimulatorPool()

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def simulate(
        self,
        substep_count: int,
        physics_state: PhysicsState,
        inputs: Fields,
        model_overrides: Fields,
    ) -> tuple[PhysicsState, Fields, Bool[Array, ""]]:
        state, sizes = self.model.unpack_state(physics_state[0]), self._output_sizes
        inputs = {name: state[name] for name in self._state_names} | inputs
        inputs = {name: value for name, value in inputs.items() if value.size}
        row_layout = RowLayout(tuple(model_overrides), tuple(inputs), tuple(sizes))
        values = [*model_overrides.values(), *inputs.values()]
        output_row = buffer_callback(
            functools.partial(self._simulate_in_place, substep_count, row_layout),
            jax.ShapeDtypeStruct((sum(sizes.values()) + 1,), "float32"),
            vmap_method="broadcast_all",
        )(jnp.concatenate([value.ravel().astype("float32") for value in values]))
        *output_values, overflow = jnp.split(output_row, list(itertools.accumulate(sizes.values())))
        outputs = dict(zip(sizes, output_values, strict=True))

        def get_field(name: str) -> Array:
            value = outputs.get(_QUATERNION_FIELDS.get(name, name), jnp.zeros(0, "float32"))
            value = _convert_to_matrices(value) if name in _QUATERNION_FIELDS else value
            return value.reshape(self.model.get_field_shape(name))

        fields = {name: get_field(name) for name in self.reads}
        next_state = self.model.pack_state(state | outputs)[None]
        return next_state, fields, has_failed(overflow[0].astype(int))

    def _simulate_in_place(
        self,
        substep_count: int,
        row_layout: RowLayout,
        context: ExecutionContext,
        outputs: Buffer,
        inputs: Buffer,
    ) -> None:
        device_type, ordinal = inputs.__dlpack_device__()
        if device_type == _DLPACK_CUDA:
            device_name, stream_handle = f"cuda:{ordinal}", context.stream
            addresses = [buffer.__cuda_array_interface__["data"][0] for buffer in (inputs, outputs)]
        else:
            device_name, stream_handle = "cpu", None
            addresses = [np.asarray(buffer).ctypes.data for buffer in (inputs, outputs)]
        arguments = row_layout, math.prod(inputs.shape[:-1]), device_name
        create = functools.partial(WorldBatch, self.model.mj, *arguments)
        with self._simulator_pool.acquire(arguments, create) as worlds:
            worlds.simulate(substep_count, addresses[0], addresses[1], stream_handle)
