"""Sharding one run's environments and minibatches over devices."""

from collections.abc import Callable

import jax
from jax.sharding import PartitionSpec

ENV_AXIS = "envs"
"""Under `jax.set_mesh`, the mesh axis that a run's environments and batches are sharded over."""


def get_shard_count() -> int:
    """Return the number of devices that share a run's environments and batches."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[ENV_AXIS] if ENV_AXIS in mesh.auto_axes else 1


def shard_axis[Tree](tree: Tree, axis: int = 0) -> Tree:
    """Shard `axis` of each leaf. XLA then sums gradients and statistics across the devices."""
    if get_shard_count() == 1:
        return tree
    return jax.lax.with_sharding_constraint(tree, PartitionSpec(*(None,) * axis, ENV_AXIS))


def vmap_sharded(function: Callable) -> Callable:
    """`vmap`, with each device running its own shard, so that simulators never synchronise."""
    if get_shard_count() == 1:
        return jax.vmap(function)
    spec = PartitionSpec(ENV_AXIS)
    return jax.shard_map(jax.vmap(function), in_specs=spec, out_specs=spec, check_vma=False)
