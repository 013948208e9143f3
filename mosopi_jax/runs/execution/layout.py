"""Sharding a batch of runs over the devices: by run, or by environment if there is one run."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from mosopi_jax.algorithm import Algorithm
from mosopi_jax.config.overrides import configure, get_leaf_values
from mosopi_jax.errors import InputError
from mosopi_jax.numerics.sharding import ENV_AXIS
from mosopi_jax.numerics.trees import index_tree, is_key
from mosopi_jax.training.state import State

RUN_AXIS = "runs"


def stack_algorithms(algos: Sequence[Algorithm]) -> Algorithm:
    """Return one algorithm whose leaves are those of `algos`, stacked on a leading run axis."""
    # Parsing the leaves again converts `gamma=0` to a float, as reading config.json would.
    parsed_algos = [configure(algo, get_leaf_values(algo)) for algo in algos]

    def stack_leaves(*leaves: Any) -> np.ndarray:
        return np.asarray(leaves, jax.dtypes.canonicalize_dtype(np.asarray(leaves).dtype))

    return jax.tree.map(stack_leaves, *parsed_algos)


@dataclasses.dataclass(frozen=True)
class DeviceLayout:
    """The placement of arrays with a leading run axis, which is padded to shard evenly.

    Args:
        run_count: The number of runs, without the padding.
        mesh: The devices, on `RUN_AXIS`, or on `ENV_AXIS` for a single run.
    """

    run_count: int
    mesh: Mesh

    @classmethod
    def from_run_count(cls, run_count: int, num_envs: int, in_sweep: bool = False) -> Self:
        """Select the devices for a batch.

        Args:
            run_count: The number of runs in the batch.
            num_envs: The number of environments in each run.
            in_sweep: Whether the sweep has more than one run, in any batch.
        """
        devices = jax.devices()
        if jax.process_count() > 1:  # every process must take part
            if run_count == 1 and num_envs % len(devices):
                raise InputError(
                    f"num_envs must be a multiple of the {len(devices)} devices; got {num_envs}"
                )
            device_count = len(devices)
        elif run_count > 1:
            device_count = math.ceil(run_count / math.ceil(run_count / len(devices)))
        elif in_sweep and devices[0].platform == "cpu":
            device_count = (
                1  # a sweep's CPU devices are cores, and sharding a run over them is slow
            )
        else:
            device_count = math.gcd(num_envs, len(devices))
        axis_name = ENV_AXIS if run_count == 1 else RUN_AXIS
        return cls(run_count, Mesh(devices[:device_count], (axis_name,)))

    @classmethod
    def from_device(cls, run_count: int, device: Any) -> Self:
        """Place `run_count` runs on one `device`."""
        return cls(run_count, Mesh([device], (RUN_AXIS,)))

    @property
    def runs_per_device(self) -> int:
        return math.ceil(self.run_count / self.mesh.size)

    @property
    def shards_envs(self) -> bool:
        return self.run_count == 1 and self.mesh.size > 1

    def use_mesh(self) -> contextlib.AbstractContextManager:
        """Return the context to trace and lower in, which sets the mesh if `shards_envs`."""
        return jax.set_mesh(self.mesh) if self.shards_envs else contextlib.nullcontext()

    def get_sharding(self, *axis_names: str | None) -> Any:
        """Return the sharding of an array whose axes after the run axis are on `axis_names`."""
        if self.mesh.size == 1:  # a mesh is part of an array's type, so it would force new traces
            return SingleDeviceSharding(self.mesh.devices.item())
        run_axis_name = RUN_AXIS if self.run_count > 1 else None
        return NamedSharding(self.mesh, PartitionSpec(run_axis_name, *axis_names))

    def get_state_shardings(self, state: State) -> State:
        """Return a sharding for each array of `state`."""

        def get_leaf_sharding(env_axis: int | None) -> Any:
            if env_axis is None or not self.shards_envs:
                return self.get_sharding()
            return self.get_sharding(*(None,) * env_axis, ENV_AXIS)

        return state.map_env_axes(get_leaf_sharding)

    def map_runs(
        self,
        function: Callable,
        *,
        replicate_single_run: bool = False,
        postprocess: Callable = lambda outputs: outputs,
    ) -> Callable:
        """Return `function` mapped over the runs.

        Args:
            function: Takes `(shared_args, run_args)`. Only `run_args` has a run axis.
            replicate_single_run: Whether each device computes all of a single run, instead of a
                shard of its environments.
            postprocess: Applied on each device to the stacked outputs of its runs.
        """

        def map_local_runs(shared_args: Any, run_args: Any) -> Any:
            if self.runs_per_device == 1:  # faster than a vmap over an axis of size 1
                return postprocess(index_tree(function(shared_args, index_tree(run_args, 0)), None))
            return postprocess(jax.vmap(function, (None, 0))(shared_args, run_args))

        if self.mesh.size == 1 or (self.shards_envs and not replicate_single_run):
            return map_local_runs
        run_spec = self.get_sharding().spec
        return jax.shard_map(
            map_local_runs,
            mesh=self.mesh,
            in_specs=(PartitionSpec(), run_spec),
            out_specs=run_spec,
            check_vma=False,
        )

    def copy_to_devices(self, array: np.ndarray, sharding: Any = None) -> jax.Array:
        """Pad the run axis of `array` with its last run, and shard it, by default by run."""
        padded_count = self.runs_per_device * self.mesh.size if self.run_count > 1 else 1
        padded = array[np.minimum(np.arange(padded_count), self.run_count - 1)]
        return jax.make_array_from_callback(
            padded.shape, sharding or self.get_sharding(), padded.__getitem__, padded.dtype
        )

    def copy_to_host(self, tree: Any) -> Any:
        """Gather `tree` on every process, without the padding, and with PRNG keys as raw data."""

        def gather_leaf(leaf: jax.Array) -> np.ndarray:
            leaf = jax.random.key_data(leaf) if is_key(leaf) else leaf
            if not leaf.is_fully_addressable:
                leaf = multihost_utils.process_allgather(leaf, tiled=True)
            return np.asarray(leaf)[: self.run_count].copy()

        return jax.tree.map(gather_leaf, tree)
