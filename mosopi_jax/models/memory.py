"""Recurrent memory: a GRU in front of a policy's or a critic's feed-forward layers.

Networks remain functions of one step, whose features carry the hidden states from before it. A
batch of such features is a concatenation of sequences, and `unroll_memory` recomputes the states
along each, so that gradients flow back through time.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from mosopi_jax.errors import InputError
from mosopi_jax.models.layers import Dense
from mosopi_jax.models.network_state import BATCH_AXIS
from mosopi_jax.numerics.trees import find_nodes

type HiddenStates = dict[str, Float[Array, "*batch width"]]
"""The state of each recurrent network, by its role: "policy" or "critic"."""


class MemoryOutput(NamedTuple):
    """The input of the feed-forward layers."""

    encoding: Float[Array, "*batch size"]
    next_state: Float[Array, "*batch width"]


class RecurrentFeatures(eqx.Module):
    """The features of one step or of a batch, in a run that has a recurrent network."""

    inputs: PyTree[Array]
    states: HiddenStates
    is_start: Bool[Array, "*batch"] | None = None
    """Whether `states` do not follow from the previous step of the batch, as after a reset."""
    outputs: dict[str, MemoryOutput] = eqx.field(default_factory=dict)
    """The results that are already computed, by role."""
    sequence_length: int = eqx.field(static=True, default=1)

    def get_next_states(self) -> HiddenStates:
        """Return the states after this step, from `outputs`."""
        return {role: output.next_state for role, output in self.outputs.items()}


class Memory(eqx.Module):
    """An encoder, and a GRU (Cho et al., 2014) over its outputs.

    Args:
        encoder: Maps one step's features to a vector.
        encoding_size: The size of that vector.
        width: The size of the hidden state.
        role: "policy" or "critic".
        key: Seeds the weights.
    """

    encoder: Callable[[PyTree[Array]], Array]
    input_gates: Dense
    state_gates: Dense
    role: str = eqx.field(static=True)

    def __init__(
        self, encoder: Any, encoding_size: int, width: int, role: str, key: PRNGKeyArray
    ) -> None:
        input_key, state_key = jax.random.split(key)
        self.encoder, self.role = encoder, role
        self.input_gates = Dense(encoding_size, 3 * width, input_key)
        self.state_gates = Dense(width, 3 * width, state_key)

    @property
    def width(self) -> int:
        return self.state_gates.weight.shape[-2]

    def _update_state(self, state: Array, input_gates: Array) -> Array:
        input_reset, input_keep, input_candidate = jnp.split(input_gates, 3)
        state_reset, state_keep, state_candidate = jnp.split(self.state_gates(state), 3)
        reset = jax.nn.sigmoid(input_reset + state_reset)
        keep = jax.nn.sigmoid(input_keep + state_keep + 1)  # an untrained cell forgets slowly
        return keep * state + (1 - keep) * jnp.tanh(input_candidate + reset * state_candidate)

    def __call__(self, inputs: PyTree[Array], state: Float[Array, " width"]) -> MemoryOutput:
        encoding = self.encoder(inputs)
        return MemoryOutput(encoding, self._update_state(state, self.input_gates(encoding)))

    def unroll(self, features: RecurrentFeatures) -> RecurrentFeatures:
        """Recompute this role's states and outputs along each sequence of a batch."""
        encodings = jax.vmap(self.encoder, axis_name=BATCH_AXIS)(features.inputs)

        def to_time_major(leaf: Array) -> Array:
            return leaf.reshape(-1, features.sequence_length, *leaf.shape[1:]).swapaxes(0, 1)

        def step_sequences(state: Array, step: tuple) -> tuple[Array, tuple[Array, Array]]:
            input_gates, is_start, stored_state = step
            state = jnp.where(is_start[:, None], stored_state, state)
            next_state = jax.vmap(self._update_state)(state, input_gates)
            return next_state, (state, next_state)

        steps = jax.vmap(self.input_gates)(encodings), features.is_start, features.states[self.role]
        steps = jax.tree.map(to_time_major, steps)
        _, results = jax.lax.scan(step_sequences, steps[2][0], steps)
        states, next_states = (leaf.swapaxes(0, 1).reshape(-1, self.width) for leaf in results)
        return dataclasses.replace(
            features,
            states=features.states | {self.role: states},
            outputs=features.outputs | {self.role: MemoryOutput(encodings, next_states)},
        )


def init_hidden_states(networks: Any, batch_shape: tuple[int, ...] = ()) -> HiddenStates:
    """Return the states at an episode's start, for the recurrent ones of the pytree `networks`."""
    memories = find_nodes(networks, Memory)
    return {memory.role: jnp.zeros((*batch_shape, memory.width)) for memory in memories}


def step_memory(networks: Any, inputs: PyTree[Array], states: HiddenStates) -> tuple[PyTree, dict]:
    """Return the features that `networks` take at one step, and their next states."""
    if not states:
        return inputs, {}
    memories = find_nodes(networks, Memory)
    outputs = {memory.role: memory(inputs, states[memory.role]) for memory in memories}
    features = RecurrentFeatures(inputs, states, outputs=outputs)
    return features, features.get_next_states()


def unroll_memory(networks: Any, features: PyTree[Array]) -> PyTree[Array]:
    """Apply `Memory.unroll` of each recurrent one of `networks` to a batch of `features`."""
    for memory in find_nodes(networks, Memory):
        features = memory.unroll(features)
    return features


def get_inputs(features: PyTree[Array]) -> PyTree[Array]:
    """Return `features` without any hidden states."""
    return features.inputs if isinstance(features, RecurrentFeatures) else features


def apply_memory(memory: Memory | None, features: PyTree[Array]) -> PyTree[Array]:
    """Return the input of the feed-forward layers that follow `memory`, for one step."""
    if memory is None:
        return get_inputs(features)
    if not isinstance(features, RecurrentFeatures):
        raise InputError(
            f"the {memory.role} is recurrent, but its features have no hidden state; a custom"
            " evaluation must sample with estimator.compute_targets"
        )
    role = memory.role
    return features.outputs.get(role) or memory(features.inputs, features.states[role])


def get_sequence_length(batch: Any) -> int:
    """Return the number of consecutive samples of the pytree `batch` that must stay together."""
    return max((node.sequence_length for node in find_nodes(batch, RecurrentFeatures)), default=1)


def select_sequences[Batch](batch: Batch, index: Any) -> Batch:
    """Index `batch` by whole sequences, which are single samples if no network is recurrent."""
    length = get_sequence_length(batch)

    def select_rows(leaf: Array) -> Array:
        return leaf.reshape(-1, length, *leaf.shape[1:])[index].reshape(-1, *leaf.shape[1:])

    return jax.tree.map(select_rows if length > 1 else lambda leaf: leaf[index], batch)
