"""Any Optax optimiser over minibatches, for policies and critics alike."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray, Scalar

from mosopi_jax.models.layers import has_unit_norm_layers, project_weights
from mosopi_jax.models.memory import get_sequence_length, select_sequences
from mosopi_jax.models.network_state import (
    enable_training,
    has_key_source,
    has_state,
    merge_state,
    split_state,
)
from mosopi_jax.numerics import Number
from mosopi_jax.numerics.backend import has_accelerator
from mosopi_jax.numerics.sharding import shard_axis
from mosopi_jax.numerics.trees import get_batch_size, index_tree, sample_permutation
from mosopi_jax.optimisation.packing import ParameterPacker
from mosopi_jax.part import function_field, optional_number

type OptimiserFactory = str | Callable[[Any], optax.GradientTransformation]
"""The name of a function of Optax, or any function from a learning rate to a transformation."""

# Others, such as `optax.contrib.muon`, are given as functions or by import path.
_OPTIMISERS = {
    name: getattr(optax, name)
    for name in (
        "adam adabelief adadelta adafactor adagrad adamax adamw adan amsgrad lamb lars lion nadam"
        " novograd radam rmsprop sgd sign_sgd yogi"
    ).split()
}


def optimiser_field(owner: str) -> Any:
    """Declare the `OptimiserFactory` of `owner`, which is "Policy" or "Critic"."""
    return function_field(
        "adam", f"{owner} optimiser, or the import path of a factory.", _OPTIMISERS
    )


def max_grad_norm_field(owner: str) -> Any:
    """Declare the gradient clipping of `owner`, which is "Policy" or "Critic"."""
    return optional_number(f"{owner} gradient clipping: the maximum global norm.", above=0)


class Optimiser(eqx.Module):
    """Gradient clipping, an Optax transformation, decoupled weight decay, and weight projection.

    Args:
        factory: Builds the transformation. It is called while tracing, so rates may be vmapped.
        learning_rate: Passed to `factory`. It also multiplies `weight_decay`, as in AdamW.
        weight_decay: Decoupled weight decay.
        max_grad_norm: The maximum global norm of a gradient; None disables clipping.
    """

    factory: OptimiserFactory = eqx.field(static=True)
    learning_rate: Number
    weight_decay: Number = 0.0
    max_grad_norm: Number | None = None

    @classmethod
    def from_config(cls, config: Any, schedule_factor: Number = 1.0) -> Self:
        """Build from the fields of the component `config`, and scale its learning rate."""
        learning_rate = config.learning_rate * schedule_factor
        return cls(config.optimiser, learning_rate, config.weight_decay, config.max_grad_norm)

    def _build_transformation(self) -> optax.GradientTransformation:
        factory = _OPTIMISERS[self.factory] if isinstance(self.factory, str) else self.factory
        return factory(self.learning_rate)

    def init_state(self, model: Any) -> optax.OptState:
        """Return the transformation's initial state for the weights `model`."""
        state = self._build_transformation().init(split_state(model)[1])
        # A scan's carry must keep its types, so none may be weak.
        return jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), state)

    def create_packer(self, model: Any) -> ParameterPacker:
        """Return the packer for `model`. Packing needs an elementwise update, and slows a CPU."""
        is_elementwise = self.factory == "adam" and not (
            has_unit_norm_layers(model) or has_state(model) or has_key_source(model)
        )
        return ParameterPacker(model, has_accelerator() and is_elementwise)

    def apply_gradient(
        self, model: Any, state: optax.OptState, gradient: Any
    ) -> tuple[Any, optax.OptState]:
        """Take one step that descends `gradient`. Return the new `model` and `state`."""
        (averages, weights), (decrements, gradient) = split_state(model), split_state(gradient)
        if self.max_grad_norm is not None:
            clip = optax.clip_by_global_norm(self.max_grad_norm)
            gradient, _ = clip.update(gradient, optax.EmptyState())
        updates, state = self._build_transformation().update(gradient, state, weights)
        updates = optax.tree.add_scale(updates, -self.learning_rate * self.weight_decay, weights)
        weights = project_weights(optax.apply_updates(weights, updates))
        return merge_state(optax.tree.sub(averages, decrements), weights), state

    def run_epoch[Model, Dataset](
        self,
        compute_loss: Callable[[Model, Dataset], Array],
        model: Model,
        state: optax.OptState,
        dataset: Dataset,
        batch_size: int,
        shuffle_key: PRNGKeyArray | None,
        dropout_key: PRNGKeyArray | None = None,
    ) -> tuple[Model, optax.OptState, Scalar]:
        """Minimise a loss for one pass over `dataset`. Return the model, state and mean loss.

        Args:
            compute_loss: Maps the model and a minibatch to a loss, or to an array of its terms.
                Terms are summed only after the last step, which saves a GPU two kernels per step.
                Its `vmap` of the model over the minibatch is named `BATCH_AXIS`.
            model: The weights.
            state: From `init_state`, or from the previous epoch.
            dataset: Arrays with a leading sample axis. A partial last minibatch is dropped.
            batch_size: Samples per gradient step, rounded to whole recurrent sequences.
            shuffle_key: Seeds the order of the samples; None keeps their order.
            dropout_key: Seeds each `KeySource` of `model`; None disables dropout. It may be
                `shuffle_key`.
        """
        length = get_sequence_length(dataset)
        sequence_count = get_batch_size(dataset) // length
        sequences_per_batch = min(max(batch_size // length, 1), sequence_count)
        indices: Any = slice(sequence_count // sequences_per_batch * sequences_per_batch)
        if shuffle_key is not None:
            indices = sample_permutation(sequence_count, shuffle_key)[indices]
        batches = jax.tree.map(
            lambda leaf: leaf.reshape(-1, sequences_per_batch * length, *leaf.shape[1:]),
            select_sequences(dataset, indices),
        )

        step_keys = None
        if dropout_key is not None and has_key_source(model):
            step_keys = jax.random.split(
                jax.random.fold_in(dropout_key, 0), get_batch_size(batches)
            )

        def update_minibatch(carry: tuple, step_inputs: tuple) -> tuple[tuple, None]:
            (model, state, loss_sum), (batch, key) = carry, step_inputs
            loss, vjp = jax.vjp(
                lambda model: compute_loss(enable_training(model, key), batch), model
            )
            [gradient] = vjp(jnp.ones_like(loss))
            return (*self.apply_gradient(model, state, gradient), loss_sum + loss), None

        loss_type = jax.eval_shape(compute_loss, model, index_tree(batches, 0))
        initial_carry = model, state, optax.tree.zeros_like(loss_type)
        (model, state, loss_sum), _ = jax.lax.scan(
            update_minibatch, initial_carry, (shard_axis(batches, axis=1), step_keys)
        )
        return model, state, loss_sum.sum() / get_batch_size(batches)
