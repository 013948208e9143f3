"""ACKTR's greedy step."""

from collections.abc import Iterator
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from mosopi_jax.greedy.base import Greedy
from mosopi_jax.greedy.surrogate import Surrogate
from mosopi_jax.greedy.trust_region import run_line_search
from mosopi_jax.models.layers import Dense
from mosopi_jax.models.policies import Actor
from mosopi_jax.numerics.trees import find_nodes, get_batch_size
from mosopi_jax.part import number


class Factors(eqx.Module):
    """A layer's block of the Fisher matrix, as kron(inputs, outputs). The bias is a last input."""

    inputs: Float[Array, "inputs+1 inputs+1"]
    outputs: Float[Array, "outputs outputs"]


def _is_dense(node: Any) -> bool:
    return isinstance(node, Dense)


def _replace_layers(actor: Actor, layers: Iterator[Any]) -> Actor:
    return jax.tree.map(
        lambda node: next(layers) if _is_dense(node) else node, actor, is_leaf=_is_dense
    )


def compute_factors(actor: Actor, surrogate: Surrogate, key: PRNGKeyArray) -> list[Factors]:
    """Second moments of each layer's inputs, and of the gradients of log pi at its outputs."""
    layers = find_nodes(actor, Dense)

    def compute_log_prob(
        output_perturbations: list[Array], features: PyTree[Array], action: Array
    ) -> tuple[Array, list]:
        inputs = {}

        def instrument_layer(index: int) -> Any:
            def apply_layer(*blocks: Array) -> Array:
                inputs[index] = jnp.concatenate([*blocks, jnp.ones(1)])
                return layers[index](*blocks) + output_perturbations[index]

            return apply_layer

        policy = _replace_layers(actor, map(instrument_layer, range(len(layers))))(features)
        return policy.log_prob(action), [inputs[index] for index in range(len(layers))]

    output_perturbations = [jnp.zeros_like(layer.bias) for layer in layers]
    output_gradients, inputs = jax.vmap(jax.grad(compute_log_prob, has_aux=True), (None, 0, 0))(
        output_perturbations, surrogate.batch.features, surrogate.old.sample(key)
    )
    sample_count = get_batch_size(output_gradients)
    return [
        Factors(a.T @ a / sample_count, g.T @ g / sample_count)
        for a, g in zip(inputs, output_gradients, strict=True)
    ]


class Kronecker(Greedy):
    """A trust-region step along K-FAC's natural gradient (Wu et al., 2017).

    Args:
        kl: Maximum mean KL(pi_k || pi).
        damping: Added to the Fisher matrix's diagonal.
        decay: Decay of the factors' exponential moving average.
    """

    kl: float = number(0.002, "Maximum mean KL per iteration.", above=0)
    damping: float = number(
        0.01, "Damping, added to the Kronecker-factored Fisher matrix.", above=0
    )
    decay: float = number(0.99, "Decay of the factors' moving average.", at_least=0, below=1)

    needs_dense_layers: ClassVar[bool] = True

    def init(self, actor: Actor) -> optax.OptState:
        shapes = [layer.weight.shape for layer in find_nodes(actor, Dense)]
        zero_factors = [Factors(jnp.zeros((i + 1, i + 1)), jnp.zeros((o, o))) for i, o in shapes]
        return optax.ema(0).init(zero_factors)

    def precondition(self, gradient: Dense, block: Factors) -> Dense:
        """(kron(inputs, outputs) + damping I)^-1 gradient, in the factors' eigenbases."""
        (a, left), (g, right) = jnp.linalg.eigh(block.inputs), jnp.linalg.eigh(block.outputs)
        rotated = left.T @ jnp.vstack([gradient.weight, gradient.bias]) @ right
        solved = left @ (rotated / (abs(jnp.outer(a, g)) + self.damping)) @ right.T
        return eqx.tree_at(lambda d: (d.weight, d.bias), gradient, (solved[:-1], solved[-1]))

    def improve(
        self, actor: Actor, state: optax.OptState, surrogate: Surrogate, key: PRNGKeyArray
    ) -> tuple[Actor, optax.OptState]:
        blocks: Any
        blocks, state = optax.ema(self.decay).update(compute_factors(actor, surrogate, key), state)
        baseline_gain, gradient = surrogate.compute_gain_and_gradient(actor)
        layer_directions = map(self.precondition, find_nodes(gradient, Dense), blocks)
        direction = _replace_layers(optax.tree.zeros_like(gradient), layer_directions)
        actor = run_line_search(
            actor, direction, surrogate, baseline_gain, self.kl * surrogate.pace
        )
        return actor, state
