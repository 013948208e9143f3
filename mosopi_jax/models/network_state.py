"""State in a network: arrays that follow the data, and that no optimiser trains or decays.

A network is a function of one input, without a state argument or a second result. So the change of
a `MovingAverage` leaves the network as that leaf's cotangent, in the backward pass of training.
Random keys enter the same way as weights: a gradient step puts them in each `KeySource`.
"""

import abc
import itertools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mosopi_jax.numerics.trees import find_nodes

BATCH_AXIS = "minibatch"
"""The name of the `vmap` axis over the samples of a gradient step."""


@jax.custom_vjp
def _assign_cotangent(output: Array, leaf: Array, cotangent: Array) -> Array:
    """Return `output`. In the backward pass, `leaf` receives `cotangent`."""
    return output


_assign_cotangent.defvjp(
    lambda output, _, cotangent: (output, cotangent),
    lambda cotangent, output_cotangent: (output_cotangent, cotangent, jnp.zeros_like(cotangent)),
)


class MovingAverage(eqx.Module):
    """An exponential moving average of minibatch means.

    Args:
        average: The initial value.
        rate: The weight of each minibatch.
    """

    average: Array
    rate: float = eqx.field(static=True)

    def get_value(self) -> Array:
        """Return the average, as a constant for differentiation."""
        return jax.lax.stop_gradient(self.average)

    def record_sample(self, sample: Array, output: Array) -> Array:
        """Average `sample` in at this gradient step. Return `output`, which the loss must use."""
        decrement = self.rate / jax.lax.axis_size(BATCH_AXIS) * (self.average - sample)
        return _assign_cotangent(output, self.average, jax.lax.stop_gradient(decrement))


class StatefulLayer(eqx.Module):
    """A layer that updates its `MovingAverage` fields in a gradient step, and only there."""

    @abc.abstractmethod
    def __call__(self, *inputs: Array) -> Array:
        """Apply the layer to one sample."""

    @abc.abstractmethod
    def apply_in_training(self, *inputs: Array) -> Array:
        """Apply the layer to one sample of a minibatch, under a `vmap` named `BATCH_AXIS`."""


class _TrainingLayer(eqx.Module):
    layer: StatefulLayer

    def __call__(self, *inputs: Array) -> Array:
        return self.layer.apply_in_training(*inputs)


class KeySource(eqx.Module):
    """A field of a network that supplies a random key in gradient steps, as dropout needs."""

    placeholder: Float[Array, "*members 0"] = eqx.field(default_factory=lambda: jnp.zeros(0))
    """Empty. In a critic it has the axis of the ensemble, whose members get a key each."""

    def get_key(self) -> PRNGKeyArray | None:
        """Return the key of this sample, member and gradient step; None outside such a step."""
        return None


class _TrainingKeySource(eqx.Module):
    key: PRNGKeyArray

    def get_key(self) -> PRNGKeyArray:
        return jax.random.fold_in(self.key, jax.lax.axis_index(BATCH_AXIS))


def _has_training_form(node: Any) -> bool:
    return isinstance(node, StatefulLayer | KeySource)


def _is_state(node: Any) -> bool:
    return isinstance(node, MovingAverage)


def enable_training[Model](model: Model, key: PRNGKeyArray | None = None) -> Model:
    """Return `model` as a gradient step calls it, under a `vmap` named `BATCH_AXIS`.

    Args:
        model: Each of its `StatefulLayer` nodes will call `apply_in_training`.
        key: Seeds each of its `KeySource` nodes; None leaves them without a key.
    """
    source_indices = itertools.count()

    def convert_node(node: Any) -> Any:
        if isinstance(node, KeySource) and key is not None:
            source_key = jax.random.fold_in(key, next(source_indices))
            return _TrainingKeySource(jax.random.split(source_key, node.placeholder.shape[:-1]))
        return _TrainingLayer(node) if isinstance(node, StatefulLayer) else node

    return jax.tree.map(convert_node, model, is_leaf=_has_training_form)


def split_state[Model](model: Model) -> tuple[Model, Model]:
    """Partition `model`, or its gradient, into the state and the weights."""
    return eqx.partition(model, _is_state, is_leaf=_is_state)


def merge_state[Model](state: Model, weights: Model) -> Model:
    """Invert `split_state`."""
    return eqx.combine(state, weights, is_leaf=_is_state)


def has_state(model: Any) -> bool:
    """Return whether `model` contains a `MovingAverage`."""
    return bool(find_nodes(model, MovingAverage))


def has_key_source(model: Any) -> bool:
    """Return whether `model` contains a `KeySource`."""
    return bool(find_nodes(model, KeySource))
