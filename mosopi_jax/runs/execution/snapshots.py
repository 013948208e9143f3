"""Moving a batch's state to and from the host, without a second copy of its stored images."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mosopi_jax.data.observation_ring import ObservationRing
from mosopi_jax.numerics.trees import is_key
from mosopi_jax.runs.execution.layout import DeviceLayout
from mosopi_jax.runs.storage.chunked_array import ChunkedArray


def take_snapshot(layout: DeviceLayout, tree: Any) -> Any:
    """Copy `tree` to the host. The observations of a ring become views, valid until it changes."""

    def create_view(array: jax.Array) -> ChunkedArray:
        def read_rows(rows: slice) -> np.ndarray:
            chunk = jax.lax.dynamic_slice_in_dim(array, rows.start, rows.stop - rows.start, axis=1)
            return layout.copy_to_host(chunk)

        return ChunkedArray((layout.run_count, *array.shape[1:]), array.dtype, read_rows)

    def copy_node(node: Any) -> Any:
        if not isinstance(node, ObservationRing):
            return layout.copy_to_host(node)
        ring = layout.copy_to_host(dataclasses.replace(node, observations=None))
        return dataclasses.replace(ring, observations=jax.tree.map(create_view, node.observations))

    return jax.tree.map(copy_node, tree, is_leaf=lambda node: isinstance(node, ObservationRing))


def restore_snapshot(layout: DeviceLayout, snapshot: Any, templates: Any) -> Any:
    """Copy `snapshot` to the devices, with the types and shardings of `templates`."""

    def restore_leaf(source: np.ndarray | ChunkedArray, template: Any) -> jax.Array:
        if isinstance(source, ChunkedArray):
            array = jnp.zeros(template.shape, template.dtype, device=template.sharding)
            for rows, chunk in source.iterate_chunks():
                device_chunk = layout.copy_to_devices(chunk, template.sharding)
                array = _write_rows(array, device_chunk, rows.start).block_until_ready()
            return array
        array = layout.copy_to_devices(source, template.sharding)
        return jax.random.wrap_key_data(array) if is_key(template) else array

    return jax.tree.map(restore_leaf, snapshot, templates)


@functools.partial(jax.jit, donate_argnums=0)
def _write_rows(array: jax.Array, chunk: jax.Array, start_index: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(array, chunk, start_index, axis=1)
