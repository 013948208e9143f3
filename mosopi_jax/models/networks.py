"""Torsos: networks from features to the vector that a policy's or a critic's head reads."""

import abc
import functools
import inspect
import itertools
import operator
import re
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from mosopi_jax.errors import InputError
from mosopi_jax.models.batch_norm import BatchNormDense
from mosopi_jax.models.convolution import Conv2d as Conv2d
from mosopi_jax.models.images import LAYOUTS, get_image_shape, to_channels_last
from mosopi_jax.models.layers import Dense, UnitNormDense, normalise_rms
from mosopi_jax.models.memory import Memory
from mosopi_jax.models.network_state import KeySource as KeySource
from mosopi_jax.models.network_state import MovingAverage as MovingAverage
from mosopi_jax.models.network_state import StatefulLayer as StatefulLayer
from mosopi_jax.part import Part, component_field, option, size

Torso = Callable[[PyTree[Array]], Float[Array, " width"]]
type _Layer = Dense | BatchNormDense

_WEIGHT_NORM_HELP = "Weight normalisation: project the weights into each unit to unit norm."
_BATCH_NORM_HELP = "Batch normalisation of the hidden layers."
_CONSTANT_INPUT = 3.0
_ACTIVATIONS = {"relu": jax.nn.relu, "tanh": jnp.tanh, "silu": jax.nn.silu, "elu": jax.nn.elu}


def _flatten_leaves(features: PyTree[Array]) -> list[Float[Array, " _"]]:
    return [leaf.ravel().astype(float) for leaf in jax.tree.leaves(features)]  # a mask is boolean


def _concatenate_leaves(features: PyTree[Array]) -> Float[Array, " size"]:
    return jnp.concatenate(_flatten_leaves(features))


def get_output_size(torso: Torso, features: PyTree[Array]) -> int:
    """Return the size of `torso(features)`, without computing it."""
    return jax.eval_shape(lambda: torso(features)).shape[0]


def _build_layer(
    sizes: tuple[int, int], key: PRNGKeyArray, weight_norm: bool, batch_norm: bool
) -> _Layer:
    layer = (UnitNormDense if weight_norm else Dense)(*sizes, key)
    return BatchNormDense(layer) if batch_norm else layer


class Network(Part):
    """Base class of torso configurations."""

    dense: ClassVar[bool] = False
    """Whether every weight matrix is a `Dense` layer that is applied once per input."""
    recurrent: ClassVar[bool] = False

    def build_memory(
        self, features: PyTree[Array], role: str, key: PRNGKeyArray
    ) -> tuple[Memory | None, PyTree[Array]]:
        """Return the recurrent layers before the torso, if any, and an example of their output.

        Args:
            features: An example of one step's observation features.
            role: "policy" or "critic".
            key: Seeds the weights.
        """
        return None, features

    @abc.abstractmethod
    def build(self, features: PyTree[Array], key: PRNGKeyArray) -> Torso:
        """Initialise a torso: an Equinox module from one input to a vector, with array leaves only.

        Args:
            features: An example input, as a pytree of arrays. A continuous Q critic's is the pair
                (observation features, action).
            key: Seeds the weights.
        """


class _MLPTorso(eqx.Module):
    layers: tuple[_Layer, ...]
    activation: str = eqx.field(static=True)
    normalise: bool = eqx.field(static=True)

    def __call__(self, features: PyTree[Array]) -> Float[Array, " width"]:
        blocks = _flatten_leaves(features)
        for layer in self.layers:
            x = layer(*blocks)
            if self.normalise:
                x = normalise_rms(x)
            blocks = [_ACTIVATIONS[self.activation](x)]
        return _concatenate_leaves(blocks)


class MLP(Network):
    """A multilayer perceptron. With no hidden layers, the head is linear in the features.

    Args:
        hidden: Hidden layer sizes.
        activation: "relu", "tanh", "silu" or "elu".
        normalise: Whether RMSNorm precedes each activation.
        weight_norm: Whether the weights into each unit are projected to unit norm after updates.
        batch_norm: Whether each layer's outputs are batch-normalised, before any RMSNorm.
    """

    hidden: tuple[int, ...] = size((64, 64), "Hidden layer sizes.")
    activation: str = option("relu", "Activation function.", tuple(_ACTIVATIONS))
    normalise: bool = option(False, "RMSNorm before each activation.")
    weight_norm: bool = option(False, _WEIGHT_NORM_HELP)
    batch_norm: bool = option(False, _BATCH_NORM_HELP)

    dense: ClassVar[bool] = True

    def build(self, features: PyTree[Array], key: PRNGKeyArray) -> Torso:
        sizes = itertools.pairwise([get_output_size(_concatenate_leaves, features), *self.hidden])
        layers = tuple(
            _build_layer(pair, jax.random.fold_in(key, index), self.weight_norm, self.batch_norm)
            for index, pair in enumerate(sizes)
        )
        return _MLPTorso(layers, self.activation, self.normalise)


class _ResidualTorso(eqx.Module):
    embedding: _Layer
    blocks: tuple[tuple[_Layer, _Layer], ...]
    batch_norm: bool = eqx.field(static=True)

    def __call__(self, features: PyTree[Array]) -> Float[Array, " width"]:
        # Normalisation would discard the features' magnitude; its ratio to a constant survives.
        first, *others = _flatten_leaves(features)
        x = self.embedding(jnp.append(first, _CONSTANT_INPUT), *others)
        for expand, contract in self.blocks:
            if self.batch_norm:
                x += jax.nn.relu(contract(jax.nn.relu(expand(x))))
            else:
                x += contract(jax.nn.relu(expand(normalise_rms(x))))
        return normalise_rms(x)


class Residual(Network):
    """A linear embedding of the features and a constant, pre-norm residual blocks, and RMSNorm.

    The design follows SimBa and SimbaV2 (Lee et al., 2024, 2025).

    Args:
        width: Size of the residual stream, and of the output.
        depth: Number of blocks, each of two layers.
        expansion: Size of a block's hidden layer, as a multiple of `width`.
        weight_norm: Whether the weights into each unit are projected to unit norm after updates.
        batch_norm: Whether the blocks are FlashSAC's, with batch normalisation and ReLU after both
            layers, in place of the leading RMSNorm.
    """

    width: int = size(128, "Size of the residual stream.")
    depth: int = size(2, "Number of residual blocks.")
    expansion: int = size(4, "Size of a block's hidden layer, as a multiple of the width.")
    weight_norm: bool = option(False, _WEIGHT_NORM_HELP)
    batch_norm: bool = option(False, _BATCH_NORM_HELP)

    dense: ClassVar[bool] = True

    def build(self, features: PyTree[Array], key: PRNGKeyArray) -> Torso:
        keys = iter(jax.random.split(key, 1 + 2 * self.depth))

        def build_layer(sizes: tuple[int, int], batch_norm: bool = self.batch_norm) -> _Layer:
            return _build_layer(sizes, next(keys), self.weight_norm, batch_norm)

        input_size = get_output_size(_concatenate_leaves, features) + 1
        hidden_size = self.expansion * self.width
        blocks = tuple(
            (build_layer((self.width, hidden_size)), build_layer((hidden_size, self.width)))
            for _ in range(self.depth)
        )
        embedding = build_layer((input_size, self.width), batch_norm=False)
        return _ResidualTorso(embedding, blocks, self.batch_norm)


class GRU(Network):
    """An encoder, a GRU, and an MLP over the encoding and the hidden state.

    The members of a critic's ensemble share the encoder and the GRU. Only the MLP sees an action.

    Args:
        width: Size of the hidden state.
        encoder: The feed-forward network from the observation to the GRU's input.
        hidden: Hidden layer sizes of the MLP.
        activation: Of the MLP: "relu", "tanh", "silu" or "elu".
        normalise: Whether RMSNorm precedes each of the MLP's activations.
    """

    width: int = size(64, "Size of the hidden state.")
    encoder: Network = component_field(MLP((64,)), "Network from the observation to the GRU.")
    hidden: tuple[int, ...] = size((64,), "Hidden layer sizes after the GRU.")
    activation: str = option("relu", "Activation function.", tuple(_ACTIVATIONS))
    normalise: bool = option(False, "RMSNorm before each activation.")

    recurrent: ClassVar[bool] = True

    def __check_init__(self) -> None:
        if getattr(self.encoder, "recurrent", False):
            raise InputError("GRU.encoder must be a feed-forward network; got a recurrent one")

    def build_memory(
        self, features: PyTree[Array], role: str, key: PRNGKeyArray
    ) -> tuple[Memory, PyTree[Array]]:
        encoder_key, cell_key = jax.random.split(jax.random.fold_in(key, 2**31 - 1))
        encoder = self.encoder.build(features, encoder_key)
        memory = Memory(encoder, get_output_size(encoder, features), self.width, role, cell_key)
        return memory, memory(features, jnp.zeros(self.width))

    def build(self, features: PyTree[Array], key: PRNGKeyArray) -> Torso:
        return MLP(self.hidden, self.activation, self.normalise).build(features, key)


class _ConvTorso(eqx.Module):
    filters: PyTree[Conv2d | tuple[Callable, ...] | None]
    """The layers for each leaf of the features; None for a leaf that is no image."""
    mlp: Torso
    layout: str = eqx.field(static=True)

    def __call__(self, features: PyTree[Array]) -> Float[Array, " width"]:
        def convolve(x: Array, layers: Conv2d | tuple[Callable, ...] | None) -> Array:
            if layers is None:
                return x
            x = to_channels_last(x, self.layout).astype(float)
            for layer in layers if isinstance(layers, tuple) else [layers]:
                x = jax.nn.relu(layer(x))
            return x

        return self.mlp(jax.tree.map(convolve, features, self.filters))


def _build_conv_torso(
    features: PyTree[Array], filters: PyTree, layout: str, mlp: MLP, key: PRNGKeyArray
) -> Torso:
    if not jax.tree.leaves(filters):
        raise InputError(
            "a convolution needs an observation shaped (height, width, channels); got"
            f" {jax.tree.map(jnp.shape, features)}"
        )
    convolved = _ConvTorso(filters, _concatenate_leaves, layout)(features)
    return _ConvTorso(filters, mlp.build(convolved, key), layout)


class Convolution(Network):
    """One 3 x 3 convolution over each small image (height, width, channels), then an MLP.

    Args:
        channels: Output channels of the convolution.
        hidden: Hidden layer sizes of the MLP.
        normalise: Whether RMSNorm precedes each of the MLP's activations.
    """

    channels: int = size(16, "Output channels of the convolution.")
    hidden: tuple[int, ...] = size((128,), "Hidden layer sizes after the convolution.")
    normalise: bool = option(False, "RMSNorm before each dense layer's activation.")

    def build(self, features: PyTree[Array], key: PRNGKeyArray) -> Torso:
        filter_key, mlp_key = jax.random.split(key)

        def build_filter(x: Array) -> Conv2d | None:
            if x.ndim != 3 or not get_image_shape(x.shape, "channels_last"):
                return None
            return Conv2d(x.shape[-1], self.channels, 3, 1, filter_key)

        filters, mlp = (
            jax.tree.map(build_filter, features),
            MLP(self.hidden, "relu", self.normalise),
        )
        return _build_conv_torso(features, filters, "channels_last", mlp, mlp_key)


class StridedConvolution(Network):
    """Convolutions with ReLU over each image, then an MLP over them and the other features.

    The defaults are the layers of DQN (Mnih et al., 2015), for 84 x 84 pixels. Stacked frames are
    treated as channels.

    Args:
        channels: Output channels of each convolution.
        kernel_sizes: Height and width of each convolution's kernel.
        strides: Stride of each convolution; at most its kernel size.
        hidden: Hidden layer sizes of the MLP.
        normalise: Whether RMSNorm precedes each of the MLP's activations.
        layout: The meaning of three axes: "channels_last" is (height, width, channels), and
            "frames_first" is (frames, height, width). "auto" selects the latter if the first axis
            is at most half as long as the others. Four axes are (frames, height, width, channels).
        embedding_size: If there are other inputs, such as an action, a normalised dense layer first
            reduces each image to this many values, so that it does not outweigh them.
    """

    channels: tuple[int, ...] = size((32, 64, 64), "Output channels of each convolution.")
    kernel_sizes: tuple[int, ...] = size((8, 4, 3), "Kernel size of each convolution.")
    strides: tuple[int, ...] = size((4, 2, 1), "Stride of each convolution.")
    hidden: tuple[int, ...] = size((512,), "Hidden layer sizes after the convolutions.")
    normalise: bool = option(False, "RMSNorm before each dense layer's activation.")
    layout: str = option("auto", "Order of the axes of an image that has three.", LAYOUTS)
    embedding_size: int = size(64, "Values per image, if the MLP has other inputs too.")

    def __check_init__(self) -> None:
        super().__check_init__()  # Equinox would run it only after this one
        if not 0 < len(self.channels) == len(self.kernel_sizes) == len(self.strides):
            raise InputError(
                "StridedConvolution.channels, kernel_sizes and strides must have one length, of at"
                f" least 1; got {self.channels}, {self.kernel_sizes} and {self.strides}"
            )
        if any(map(operator.gt, self.strides, self.kernel_sizes)):
            raise InputError(
                f"StridedConvolution.strides must be at most kernel_sizes {self.kernel_sizes}, or"
                f" pixels would be skipped; got {self.strides}"
            )

    def build(self, features: PyTree[Array], key: PRNGKeyArray) -> Torso:
        mlp_key, embedding_key, *filter_keys = jax.random.split(key, 2 + len(self.channels))
        shapes = [get_image_shape(x.shape, self.layout) for x in jax.tree.leaves(features)]

        def build_filters(shape: tuple[int, int, int] | None) -> tuple[Callable, ...] | None:
            if shape is None:
                return None
            channels = (shape[-1], *self.channels[:-1]), self.channels
            layers = tuple(map(Conv2d, *channels, self.kernel_sizes, self.strides, filter_keys))
            if all(shapes):
                return layers
            convolved = functools.reduce(lambda x, layer: layer(x), layers, jnp.zeros(shape))
            embedding = MLP((self.embedding_size,), normalise=True)
            return *layers, embedding.build(convolved, embedding_key)

        filters = jax.tree.unflatten(jax.tree.structure(features), map(build_filters, shapes))
        mlp = MLP(self.hidden, "relu", self.normalise)
        return _build_conv_torso(features, filters, self.layout, mlp, mlp_key)


def _convert_features(features: PyTree[Array], flatten: bool) -> PyTree[Array]:
    if flatten:
        return _concatenate_leaves(features)
    return jax.tree.map(lambda leaf: leaf.astype(float), features)  # a mask is boolean


class _PartitionedTorso(eqx.Module):
    """Any module, with all but its weights made static, so that a state has array leaves only."""

    weights: Any
    static: Any = eqx.field(static=True)
    flatten: bool = eqx.field(static=True)
    key_source: KeySource | None

    def __call__(self, features: PyTree[Array]) -> Float[Array, " width"]:
        module = eqx.combine(self.weights, self.static)
        inputs = _convert_features(features, self.flatten)
        if self.key_source is None:
            return module(inputs)
        key = self.key_source.get_key()
        return (eqx.nn.inference_mode(module) if key is None else module)(inputs, key=key)


class Custom(Network):
    """Any Equinox module from one sample's features to a vector.

    Args:
        make: A named function that builds the module from the input size and a random key. Without
            `flatten`, its first argument is an example of the input.
        flatten: Whether the input is one vector. If not, it has the shapes and the keys of the
            observation; a Q critic of actions that are not `Discrete` gets (observation, action).
        dropout: Whether the module is called with the keyword `key`. In a gradient step that is a
            new key for each sample. Elsewhere it is None, and `eqx.nn.inference_mode` applies.
    """

    make: Callable[[Any, PRNGKeyArray], Any] = eqx.field(static=True)
    flatten: bool = option(True, "Concatenate the network's inputs into one vector.")
    dropout: bool = option(False, "Pass the network a random key in gradient steps.")

    def __check_init__(self) -> None:
        try:
            signature = inspect.signature(self.make, follow_wrapped=False)
        except (TypeError, ValueError):  # a built-in, or a non-callable, which `Part` rejects
            return
        try:
            signature.bind("inputs", "key")
        except TypeError as error:
            raise InputError(
                f"Custom.make must accept (inputs, key); got {self.make!r}: {error}"
            ) from None

    def build(self, features: PyTree[Array], key: PRNGKeyArray) -> Torso:
        inputs = _convert_features(features, self.flatten)
        module = self.make(len(inputs) if self.flatten else inputs, key)
        weights, static = eqx.partition(module, eqx.is_inexact_array)
        key_source = KeySource() if self.dropout else None
        torso = _PartitionedTorso(weights, static, self.flatten, key_source)
        _check_custom_torso(torso, features)
        return torso


def _check_custom_torso(torso: _PartitionedTorso, features: PyTree[Array]) -> None:
    try:
        output = jax.eval_shape(lambda: torso(features))
    except (RuntimeError, TypeError) as error:
        if not re.search(r"requires a key|argument:? 'key'", str(error)):
            raise
        raise InputError(
            "a custom network gets the keyword `key` if and only if Custom.dropout is true, and it"
            f" is {str(torso.key_source is not None).lower()}: {error}"
        ) from None
    if getattr(output, "ndim", None) != 1:
        raise InputError(
            f"a custom network must return a vector; got shape {jax.tree.map(jnp.shape, output)}"
        )
