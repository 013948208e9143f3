"""A batch of MuJoCo Warp worlds at fixed addresses, stepped by graphs that are captured once."""

import contextlib
import dataclasses
import functools
import io
import operator
import threading
from collections.abc import Callable
from typing import Any

import mujoco
import numpy as np

from mosopi_jax.config.extras import require_extra
from mosopi_jax.envs.physics.model import list_on_demand_functions

with (
    require_extra("warp", "simulations on the warp engine"),
    contextlib.redirect_stdout(io.StringIO()),
):
    import warp as wp
    from mujoco.mjx.third_party import mujoco_warp as mjw

wp.config.log_level = max(wp.config.log_level, wp.LOG_WARNING)  # Warp logs each module load

_Overflow = mjw.OverflowType
_ITERATION_LIMITS = _Overflow.ITERATIONS | _Overflow.LS_ITERATIONS
_CONTACT_OVERFLOWS = _Overflow.BROADPHASE | _Overflow.NARROWPHASE | _Overflow.CCD
_CONSTRAINT_OVERFLOWS = _Overflow.NEFC | _Overflow.NJMAX_NNZ
_MAX_RESIZE_COUNT = 10
_MAX_INITIAL_CONTACTS = 32
_MAX_INITIAL_CONTACT_ROWS = 64

# Warp's current device and graph capture are global, and XLA calls from one thread per device.
_LOCK = threading.RLock()


@dataclasses.dataclass(frozen=True)
class BufferCapacity:
    """Buffer sizes per world. A batch's worlds pool their contacts, but not their constraint rows.

    Args:
        contact_count: Warp's `nconmax`.
        constraint_row_count: Warp's `njmax`.
    """

    contact_count: int
    constraint_row_count: int

    @classmethod
    def estimate(cls, model: mujoco.MjModel) -> "BufferCapacity":
        """Size the buffers for two contacts per moving geom, and every other constraint active.

        Args:
            model: The model to simulate.
        """
        collision_mask = (model.geom_contype | model.geom_conaffinity) != 0
        moving_mask = model.body_weldid[model.geom_bodyid] != 0
        contact_count = 2 * (
            int((collision_mask & moving_mask).sum()) + model.npair + model.nflexvert
        )
        dimension = max([1, *model.geom_condim[collision_mask], *model.pair_dim])
        contact_row_count = contact_count * max(2 * (int(dimension) - 1), 1)
        one_row_constraints = (
            model.jnt_limited,
            model.tendon_limited,
            model.dof_frictionloss,
            model.tendon_frictionloss,
        )
        other_row_count = 6 * model.neq + sum(map(np.count_nonzero, one_row_constraints))
        return cls(
            min(max(contact_count, 1), _MAX_INITIAL_CONTACTS),
            max(int(other_row_count) + min(contact_row_count, _MAX_INITIAL_CONTACT_ROWS), 1),
        )

    def grow(self, overflow: int) -> "BufferCapacity":
        """Double the size of each buffer that overflowed.

        Args:
            overflow: An `OverflowType` bitmask.
        """
        return BufferCapacity(
            self.contact_count * (2 if overflow & _CONTACT_OVERFLOWS else 1),
            self.constraint_row_count * (2 if overflow & _CONSTRAINT_OVERFLOWS else 1),
        )


@dataclasses.dataclass(frozen=True)
class RowLayout:
    """The fields in a world's input and output rows, in order.

    Args:
        model_inputs: The `Model` fields at the start of an input row.
        data_inputs: The `Data` fields that follow them.
        data_outputs: The `Data` fields of an output row, before its overflow bitmask.
    """

    model_inputs: tuple[str, ...]
    data_inputs: tuple[str, ...]
    data_outputs: tuple[str, ...]


@functools.cache
def _build_copy_kernel(source_dtype: Any, target_dtype: Any) -> wp.Kernel:
    # With one generic kernel, Warp 1.20 copied a second model's floats as integers.
    @wp.kernel(module="unique", enable_backward=False)
    def copy_columns(
        source: wp.array2d[source_dtype],
        source_start: int,
        target: wp.array2d[target_dtype],
        target_start: int,
    ) -> None:
        world, column = wp.tid()  # type: ignore[misc]
        value = source[world, source_start + column]  # type: ignore[index]
        target[world, target_start + column] = target_dtype(value)  # type: ignore[index]

    return copy_columns


def _view_as_rows(field: wp.array) -> wp.array:
    """View a field as scalars, with one row per world."""
    dtype = getattr(field.dtype, "_wp_scalar_type_", field.dtype)
    shape = len(field), field.size * wp.types.type_size(field.dtype) // len(field)
    return wp.array(ptr=field.ptr, dtype=dtype, shape=shape, device=field.device)


def get_field_sizes(model: mujoco.MjModel) -> dict[str, int]:
    """Return the scalars per world of each `Data` field that Warp allocates.

    Args:
        model: The model to simulate.

    Raises:
        NotImplementedError: If Warp does not simulate a feature of the model.
    """
    with _LOCK, wp.ScopedDevice("cpu"):
        mjw.put_model(model)
        fields = vars(mjw.make_data(model))
    return {
        name: field.size * wp.types.type_size(field.dtype)
        for name, field in fields.items()
        if isinstance(field, wp.array)
    }


def has_failed(overflow: Any) -> Any:
    """Return whether an overflow invalidates a step. A solver's iteration limit does not.

    Args:
        overflow: An `OverflowType` bitmask.
    """
    return overflow & int(_Overflow.ALL & ~_ITERATION_LIMITS) != 0


class WorldBatch:
    """Warp's model and data for a batch of worlds. No state persists between calls of `simulate`.

    Args:
        model: The nominal model.
        row_layout: The fields that `simulate` reads and writes.
        world_count: The batch size.
        device_name: A Warp device, such as "cpu" or "cuda:0".
    """

    def __init__(
        self, model: mujoco.MjModel, row_layout: RowLayout, world_count: int, device_name: str
    ) -> None:
        self.model, self.row_layout, self.world_count = model, row_layout, world_count
        with _LOCK:
            self.device = wp.get_device(device_name)
            self._streams: dict[int, wp.Stream] = {}
            self._allocate(BufferCapacity.estimate(model))

    def _allocate(self, capacity: BufferCapacity) -> None:
        self.capacity, world_count = capacity, self.world_count
        self._graphs: dict[Callable, Any] = {}
        with wp.ScopedDevice(self.device):
            paths = self.row_layout.model_inputs
            options = [path.removeprefix("opt.") for path in paths if path.startswith("opt.")]
            batch_sizes = {path: world_count for path in paths if not path.startswith("opt.")}
            model = mjw.put_model(self.model, batch_sizes)
            for name in options:  # `put_model` does not batch these, but the kernels index them
                setattr(model.opt, name, wp.zeros(world_count, getattr(model.opt, name).dtype))
            model.opt.warn_overflow = 0
            data = mjw.make_data(
                self.model,
                world_count,
                nconmax=capacity.contact_count,
                njmax=capacity.constraint_row_count,
            )
            self._model, self._data = model, data
            inputs = [operator.attrgetter(path)(model) for path in paths]
            inputs += [getattr(data, name) for name in self.row_layout.data_inputs]
            outputs = [getattr(data, name) for name in (*self.row_layout.data_outputs, "overflow")]
            self._input_fields = list(map(_view_as_rows, inputs))
            self._output_fields = list(map(_view_as_rows, outputs))
            self._inputs, self._outputs = (
                wp.zeros((world_count, sum(field.shape[1] for field in fields)), float)
                for fields in (self._input_fields, self._output_fields)
            )
            self._overflow = wp.zeros(world_count, int, device="cpu", pinned=self.device.is_cuda)
            if self.device.is_cuda:  # the steps run on XLA's stream, after these allocations
                wp.synchronize_stream(self.device.stream)

    def _load_inputs(self) -> None:
        self._data.overflow.zero_()
        start = 0
        for field in self._input_fields:
            kernel = _build_copy_kernel(wp.float32, field.dtype)
            wp.launch(kernel, field.shape, [self._inputs, start, field, 0])
            start += field.shape[1]

    def _forward(self) -> None:
        mjw.forward(self._model, self._data)

    def _step(self) -> None:
        mjw.step(self._model, self._data)

    def _store_outputs(self) -> None:
        for name in list_on_demand_functions(self.row_layout.data_outputs):
            getattr(mjw, name)(self._model, self._data)
        start = 0
        for field in self._output_fields:
            kernel = _build_copy_kernel(field.dtype, wp.float32)
            wp.launch(kernel, field.shape, [field, 0, self._outputs, start])
            start += field.shape[1]

    def _launch_stage(self, stage: Callable[[], None]) -> None:
        if stage in self._graphs:
            wp.capture_launch(self._graphs[stage])
            return
        stage()  # kernels compile here, so the capture, which other threads can break, is short
        with wp.ScopedCapture(force_module_load=False) as capture:
            stage()
        self._graphs[stage] = capture.graph

    def _get_stream(self, handle: int | None) -> wp.Stream | None:
        if handle is not None and handle not in self._streams:
            self._streams[handle] = wp.Stream(self.device, cuda_stream=handle)
        return None if handle is None else self._streams[handle]

    def simulate(
        self, substep_count: int, input_address: int, output_address: int, stream_handle: int | None
    ) -> None:
        """Step every world. If a buffer overflows, enlarge it and repeat the step.

        Args:
            substep_count: Physics steps; 0 computes the derived fields without stepping.
            input_address: Address of the float32 input rows, on the worlds' device.
            output_address: Address of the output rows. Their last column is the overflow bitmask.
            stream_handle: The CUDA stream that orders the work; None on a CPU.
        """
        stages = [self._load_inputs, *([self._step] * substep_count or [self._forward])]
        for remaining_resizes in reversed(range(_MAX_RESIZE_COUNT + 1)):
            with _LOCK, wp.ScopedDevice(self.device):
                stream = self._get_stream(stream_handle)
                with wp.ScopedStream(stream, sync_enter=False):
                    wp.copy(self._inputs, self._view_address(input_address, self._inputs))
                    for stage in (*stages, self._store_outputs):
                        self._launch_stage(stage)
                    wp.copy(self._view_address(output_address, self._outputs), self._outputs)
                    wp.copy(self._overflow, self._data.overflow)
            if stream:  # outside the lock, so that other devices keep working
                wp.synchronize_stream(stream)
            with _LOCK:
                capacity = self.capacity.grow(int(np.bitwise_or.reduce(self._overflow.numpy())))
                if capacity == self.capacity or not remaining_resizes:
                    return
                self._allocate(capacity)

    def _view_address(self, address: int, template: wp.array) -> wp.array:
        return wp.array(ptr=address, dtype=float, shape=template.shape, device=self.device)
