"""Pytrees whose leaves share a leading axis."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PRNGKeyArray, UInt32

from mosopi_jax.numerics.backend import has_accelerator


def get_batch_size(tree: Any) -> int:
    """Return the size of the leading axis of `tree`'s leaves."""
    return len(jax.tree.leaves(tree)[0])


def index_tree[Tree](tree: Tree, index: Any) -> Tree:
    """Apply `index` to each leaf of `tree`."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def find_nodes[Node](tree: Any, cls: type[Node]) -> list[Node]:
    """Return the outermost instances of `cls` in `tree`, in the order of its leaves."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, cls))
    return [node for node in nodes if isinstance(node, cls)]


def stack_trees[Tree](trees: Sequence[Tree]) -> Tree:
    """Stack leaves on a new leading axis. Static fields, such as closures, are the first tree's."""
    leaves = zip(*map(jax.tree.leaves, trees), strict=True)
    return jax.tree.unflatten(jax.tree.structure(trees[0]), map(jnp.stack, leaves))


def map_members(function: Callable[..., Array], members: Any, *shared: Any) -> Array:
    """Stack `function(member, *shared)` over the few stacked networks in `members`."""
    count = get_batch_size(members)
    if not has_accelerator():  # a CPU is slow at batched products
        return jnp.stack([function(index_tree(members, index), *shared) for index in range(count)])
    # With an input per member, the first layer is a batched product and needs no transposes.
    copies = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *jnp.shape(leaf))), shared)
    return jax.vmap(function)(members, *copies)


def merge_leading_axes[Tree](tree: Tree) -> Tree:
    """Merge the two leading axes of each leaf of `tree`."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), tree)


def is_key(leaf: Any) -> bool:
    """Return whether `leaf` is a typed random key."""
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_finite(tree: Any) -> Array:
    """Return whether no floating-point leaf of `tree` holds NaN or an infinity."""
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(x), jnp.inexact)]
    return jnp.isfinite(ravel_pytree(floats)[0]).all()


def sample_permutation(count: int, key: PRNGKeyArray) -> UInt32[Array, " count"]:
    """Sample a permutation of `range(count)`, by one sort with random bits above the index bits.

    `jax.random.permutation` sorts pairs, twice, which takes a quarter of PPO's update time.
    """
    index_mask = np.uint32(2 ** (count - 1).bit_length() - 1)
    packed = jax.random.bits(key, (count,), "uint32") & ~index_mask | jnp.arange(
        count, dtype="uint32"
    )
    return jax.lax.sort(packed, is_stable=False) & index_mask
