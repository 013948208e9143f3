"""The native engine: MuJoCo's multithreaded C simulator, behind a stateless host callback."""

import contextlib
import functools
import math

import jax
import mujoco
import numpy as np
from jax.experimental.buffer_callback import Buffer, buffer_callback
from jaxtyping import Array, Bool
from mujoco.batch import Batch, SimulationError

from mosopi_jax.config.cpu_count import get_cpu_count
from mosopi_jax.envs.physics.engines.pool import SimulatorPool
from mosopi_jax.envs.physics.model import (
    INPUT_FIELDS,
    ON_DEMAND_FIELDS,
    STATE_FIELDS,
    Fields,
    Model,
    PhysicsState,
    list_on_demand_functions,
)
from mosopi_jax.numerics.backend import has_accelerator

_MUJOCO_FUNCTIONS = {
    "rne_postconstraint": mujoco.mj_rnePostConstraint,
    "subtree_vel": mujoco.mj_subtreeVel,
}


class _BatchSimulator:
    """A `mujoco.batch.Batch`, loaded with the caller's states at every call."""

    def __init__(self, model: Model, reads: tuple[str, ...], batch_size: int) -> None:
        self.on_demand_fields = [name for name in reads if name in ON_DEMAND_FIELDS]
        self.on_demand_functions = [
            _MUJOCO_FUNCTIONS[name] for name in list_on_demand_functions(reads)
        ]
        thread_count = min(batch_size, get_cpu_count())
        self.batch = Batch(
            model.mj, batch_size, thread_count, persistent=bool(self.on_demand_fields)
        )
        self.output_views = {
            name: self.batch.bind(name) for name in reads if name not in self.on_demand_fields
        }
        self.input_views = {name: self.batch.bind(name) for name in INPUT_FIELDS}
        self.loaded_overrides: dict[str, np.ndarray] = {}
        self.temporary_data = mujoco.MjData(model.mj)
        # A row of `batch.state` holds the state fields in the order of their `mjtState` bits.
        state_flags = [int(STATE_FIELDS[name]) for name in model.state_slices]
        self.state_columns = np.concatenate(
            [
                mujoco.mj_stateSize(model.mj, flag - 1)
                + np.arange(mujoco.mj_stateSize(model.mj, flag))
                for flag in state_flags
            ]
        )

    def simulate(self, substep_count: int, arguments: dict, results: dict) -> None:
        """Step the batch of `arguments`, and write into the arrays of `results`."""
        self._load_arguments(**arguments)
        with contextlib.suppress(SimulationError):  # `batch.status` marks the failed simulations
            self.batch.step(nstep=substep_count) if substep_count else self.batch.forward()
        self._store_results(**results)

    def _load_arguments(
        self, physics_state: np.ndarray, inputs: dict, model_overrides: dict
    ) -> None:
        if model_overrides:
            self._update_models(model_overrides)
        self.batch.state[:, self.state_columns] = physics_state.sum(axis=1, dtype=np.float64)
        for name, view in self.input_views.items():
            view[:] = inputs.get(name, 0)
        self.batch.warning[:] = 0

    def _update_models(self, model_overrides: dict[str, np.ndarray]) -> None:
        # `set_const` rewrites derived fields in float64, so the views cannot show what changed.
        changed_mask = np.full(self.batch.nsim, not self.loaded_overrides)
        for name, values in self.loaded_overrides.items():
            changed_mask |= (model_overrides[name] != values).reshape(len(values), -1).any(axis=1)
        if changed_mask.any():
            for name, values in model_overrides.items():
                self.batch.expand(name)[changed_mask] = values[changed_mask]
            self.batch.set_const(np.flatnonzero(changed_mask))
            self.loaded_overrides = jax.tree.map(np.copy, model_overrides)

    def _store_results(self, physics_state: np.ndarray, fields: dict, failed: np.ndarray) -> None:
        batch = self.batch
        failed[:] = batch.status | batch.warning[:, :, 1].any(axis=1)
        float64_state = batch.state[:, self.state_columns]
        with np.errstate(all="ignore"):  # a float32 overflow is detected as a simulation failure
            physics_state[:, 0] = float64_state
            physics_state[:, 1] = float64_state - physics_state[:, 0]
            for name, view in self.output_views.items():
                fields[name][:] = view
            for index in range(batch.nsim if self.on_demand_fields else 0):
                self._store_on_demand_fields(index, fields)

    def _store_on_demand_fields(self, index: int, fields: dict[str, np.ndarray]) -> None:
        data = self.batch.get_data(index, self.temporary_data)
        for function in self.on_demand_functions:
            function(self.batch.model, data)
        for name in self.on_demand_fields:
            fields[name][index] = getattr(self.temporary_data, name)


class NativeEngine:
    """The engine for CPUs. Any nesting of `vmap` becomes one batch of simulations.

    Args:
        model: The nominal model.
        reads: The derived `MjData` fields that `simulate` returns.
    """

    # The remainder keeps 48 bits of MuJoCo's float64, which JAX cannot carry without 64-bit mode.
    float32_component_count = 2

    def __init__(self, model: Model, reads: tuple[str, ...]) -> None:
        self.model, self.reads = model, reads
        self._simulator_pool: SimulatorPool[_BatchSimulator] = SimulatorPool()

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def simulate(
        self,
        substep_count: int,
        physics_state: PhysicsState,
        inputs: Fields,
        model_overrides: Fields,
    ) -> tuple[PhysicsState, Fields, Bool[Array, ""]]:
        result_types = {
            "physics_state": jax.ShapeDtypeStruct(physics_state.shape, "float32"),
            "fields": {
                name: jax.ShapeDtypeStruct(self.model.get_field_shape(name), "float32")
                for name in self.reads
            },
            "failed": jax.ShapeDtypeStruct((), "bool"),
        }
        arguments = {
            "physics_state": physics_state,
            "inputs": inputs,
            "model_overrides": model_overrides,
        }
        if has_accelerator():
            callback = functools.partial(self._simulate_on_copies, substep_count, result_types)
            results = jax.pure_callback(
                callback, result_types, arguments, vmap_method="broadcast_all"
            )
        else:  # unlike `pure_callback`, this passes XLA's buffers without making JAX arrays of them
            in_place = functools.partial(self._simulate_in_place, substep_count)
            results = buffer_callback(in_place, result_types, vmap_method="broadcast_all")(
                arguments
            )
        return results["physics_state"], results["fields"], results["failed"]

    def _simulate_on_copies(self, substep_count: int, result_types: dict, arguments: dict) -> dict:
        """Simulate on host copies, as MuJoCo cannot access an accelerator's buffers."""
        batch_shape = arguments["physics_state"].shape[:-2]
        results = jax.tree.map(
            lambda template: np.empty(batch_shape + template.shape, template.dtype), result_types
        )
        self._simulate_in_place(substep_count, None, results, arguments)
        return results

    def _simulate_in_place(
        self, substep_count: int, _context: object, results: dict, arguments: dict
    ) -> None:
        batch_shape = np.shape(results["failed"])
        batch_size = math.prod(batch_shape)

        def merge_batch_axes(buffer: Buffer) -> np.ndarray:
            array = np.asarray(buffer)
            return array.reshape(batch_size, *array.shape[len(batch_shape) :])

        # A `Batch` keeps its overridden fields, so it serves only callers that set all of them.
        # Resets, which do not step, override them with other values than the steps in between.
        pool_key = batch_size, *arguments["model_overrides"]
        if arguments["model_overrides"]:
            pool_key += (substep_count > 0,)
        create = functools.partial(_BatchSimulator, self.model, self.reads, batch_size)
        with self._simulator_pool.acquire(pool_key, create) as simulator:
            simulator.simulate(substep_count, *jax.tree.map(merge_batch_axes, (arguments, results)))
