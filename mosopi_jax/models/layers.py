"""The layers that the built-in networks are made of."""

import itertools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mosopi_jax.numerics.backend import has_accelerator
from mosopi_jax.numerics.trees import find_nodes


class Dense(eqx.Module):
    """`x @ weight + bias`. Under `vmap` on a CPU it is faster than Equinox's `weight @ x`."""

    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]

    def __init__(
        self, input_size: int, output_size: int, key: PRNGKeyArray, gain: float = 1.0
    ) -> None:
        bound = gain * math.sqrt(3 / input_size)
        self.weight = jax.random.uniform(
            key, (input_size, output_size), minval=-bound, maxval=bound
        )
        self.bias = jnp.zeros(output_size)

    def __call__(self, *blocks: Float[Array, " _"]) -> Float[Array, " outputs"]:
        """Apply the layer to concatenated `blocks`. A state's product serves all its actions."""
        if has_accelerator():  # one product is one kernel, and its gradient needs no concatenation
            blocks = (jnp.concatenate(blocks, -1),)
        total = self.bias
        end_indices = list(itertools.accumulate(piece.shape[-1] for piece in blocks))
        for x, weight in zip(blocks, jnp.split(self.weight, end_indices[:-1]), strict=True):
            # On a CPU, XLA's product with one column takes several times as long as this sum.
            total += x @ weight if len(self.bias) > 1 else (x * weight[:, 0]).sum(-1, keepdims=True)
        return total


class UnitNormDense(Dense):
    """A layer whose weights into each output have unit norm, restored after every update.

    The weights then cannot grow, so the effective learning rate stays constant.
    """

    def __init__(self, input_size: int, output_size: int, key: PRNGKeyArray) -> None:
        self.weight = _normalise_columns(jax.random.normal(key, (input_size, output_size)))
        self.bias = jnp.zeros(output_size)


def _normalise_columns(weight: Float[Array, "*members inputs outputs"]) -> Array:
    return weight * jax.lax.rsqrt(jnp.square(weight).sum(-2, keepdims=True) + 1e-12)


def _is_unit_norm_layer(node: Any) -> bool:
    return isinstance(node, UnitNormDense)


def has_unit_norm_layers(model: Any) -> bool:
    """Return whether `model` contains a `UnitNormDense`."""
    return bool(find_nodes(model, UnitNormDense))


def project_weights[Model](model: Model) -> Model:
    """Restore the constraint of each `UnitNormDense` in `model`."""

    def project_node(node: Any) -> Any:
        if not _is_unit_norm_layer(node):
            return node
        return eqx.tree_at(lambda layer: layer.weight, node, replace_fn=_normalise_columns)

    return jax.tree.map(project_node, model, is_leaf=_is_unit_norm_layer)


@jax.custom_jvp
def _prevent_fusion(x: Array) -> Array:
    """The identity. XLA fuses nothing across it, except derivatives."""
    return jax.lax.optimization_barrier(x)


_prevent_fusion.defjvps(lambda tangent, *_: tangent)


def normalise_rms(x: Float[Array, " width"]) -> Float[Array, " width"]:
    """Apply RMSNorm without a gain."""
    square_sum = (x * x).sum()
    if has_accelerator():  # XLA would emit Triton kernels, which take a third of the compilation
        square_sum = _prevent_fusion(square_sum)
    return x * jax.lax.rsqrt(square_sum / x.size + 1e-2)
