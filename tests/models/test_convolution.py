"""Convolutions, against loops in NumPy, and the layouts of images."""

import jax
import numpy as np
import pytest

import mosopi_jax as mosopi
from mosopi_jax import Tensor
from mosopi_jax.models import convolution
from mosopi_jax.models.images import get_image_shape, to_channels_last
from mosopi_jax.models.networks import Conv2d, Custom, StridedConvolution
from mosopi_jax.models.normalisation import Normalisation

KEY = jax.random.key(0)


def convolve_in_numpy(image, weight, kernel_size, stride):
    """Advance the kernel until it has covered the last pixel."""
    padded = np.pad(image, ((0, kernel_size), (0, kernel_size), (0, 0)))
    rows, columns = (range(0, max(n - kernel_size, 0) + stride, stride) for n in image.shape[:2])
    patches = [
        [padded[i : i + kernel_size, j : j + kernel_size].ravel() for j in columns] for i in rows
    ]
    return np.array(patches) @ weight


@pytest.mark.parametrize(
    ("shape", "kernel_size", "stride"),
    [
        ((20, 17, 2), 8, 4),
        ((8, 7, 3), 3, 2),
        ((5, 6, 2), 3, 1),
        pytest.param((3, 15, 1), 6, 4, marks=pytest.mark.slow),
        pytest.param((5, 4, 2), 2, 2, marks=pytest.mark.slow),
    ],
)
def test_convolution_and_its_derivative_match_numpy(shape, kernel_size, stride):
    rng = np.random.default_rng(0)
    image, image_tangent = rng.normal(size=(2, *shape)).astype("float32")

    @jax.jit
    def differentiate(image, image_tangent):
        layers = [Conv2d(shape[-1], 3, kernel_size, stride, key) for key in jax.random.split(KEY)]
        tangents = layers[1], image_tangent
        pair = jax.jvp(Conv2d.__call__, (layers[0], image), tangents)
        return layers[0].weight, layers[1].weight, layers[0](image), *pair

    weight, weight_tangent, *outputs, tangent = jax.device_get(differentiate(image, image_tangent))
    for output in outputs:
        expected = convolve_in_numpy(image, weight, kernel_size, stride)
        np.testing.assert_allclose(output, expected, atol=1e-5)
    expected = convolve_in_numpy(image_tangent, weight, kernel_size, stride)
    expected += convolve_in_numpy(image, weight_tangent, kernel_size, stride)
    np.testing.assert_allclose(tangent, expected, atol=1e-5)


@pytest.mark.parametrize("has_accelerator", [False, True])
def test_gradient_uses_xla_convolution_only_on_an_accelerator(has_accelerator, monkeypatch):
    monkeypatch.setattr(convolution, "has_accelerator", lambda: has_accelerator)
    layer = jax.eval_shape(lambda: Conv2d(1, 2, 4, 2, KEY))
    jaxpr = jax.make_jaxpr(jax.grad(lambda layer: layer(np.ones((8, 8, 1))).sum()))(layer)
    assert ("conv_general_dilated" in str(jaxpr)) == has_accelerator


@pytest.mark.parametrize(
    ("shape", "layout", "expected"),
    [
        ((84, 84, 4), "auto", (84, 84, 4)),
        ((4, 84, 84), "auto", (84, 84, 4)),
        ((1, 10, 10), "auto", (10, 10, 1)),
        ((4, 64, 48, 3), "auto", (64, 48, 12)),
        ((84, 84), "auto", (84, 84, 1)),
        ((6, 7, 20), "auto", (6, 7, 20)),
        ((6, 7, 20), "frames_first", (7, 20, 6)),
        ((4, 84, 84), "channels_last", (4, 84, 84)),
        ((4, 17), "auto", None),
        ((2, 2, 3), "auto", None),
        ((128,), "auto", None),
    ],
)
def test_image_shape_follows_layout(shape, layout, expected):
    assert get_image_shape(shape, layout) == expected


@pytest.mark.parametrize("frame_shape", [(8, 9), (8, 9, 3)])
def test_leading_frames_become_channels_in_order(frame_shape):
    frames = np.random.default_rng(0).integers(256, size=(2, *frame_shape), dtype="uint8")
    np.testing.assert_array_equal(jax.jit(to_channels_last)(frames), np.dstack(frames))


def test_only_uint8_images_are_scaled_without_statistics():
    space = {"image": Tensor((20, 20), "uint8"), "ram": Tensor((128,), "uint8")}
    space["depth"] = Tensor((20, 20, 1))
    normaliser = Normalisation(scale_images=True).init_observation_normaliser(space)
    assert [key for key, leaf in normaliser.features.items() if not leaf.moments] == ["image"]
    np.testing.assert_allclose(normaliser.features["image"](np.uint8([0, 51, 255])), [0, 0.2, 1])


def test_configuration_without_scale_images_keeps_standardising():
    """`config.json` of format 1 has no such field."""
    algo = mosopi.configure(mosopi.Algorithm(), {"normalisation": {"observations": True}})
    space = Tensor((20, 20, 1), "uint8")
    normaliser = jax.eval_shape(lambda: algo.normalisation.init_observation_normaliser(space))
    assert normaliser.features.moments.mean.shape == space.shape


@pytest.mark.parametrize(
    ("build_network", "message"),
    [
        (lambda: StridedConvolution(channels=(8, 8)), r"one length.*got \(8, 8\)"),
        (lambda: StridedConvolution((), (), ()), "of at least 1"),
        (lambda: StridedConvolution(strides=(4, 2, 4)), "strides must be at most kernel_sizes"),
        (lambda: StridedConvolution(strides=(4, 2, 0)), "StridedConvolution.strides"),
        (StridedConvolution, r"\(height, width, channels\); got \(4, 5\)"),
        (lambda: Custom(lambda *_: jax.nn.relu, flatten=False), r"vector; got shape \(4, 5\)"),
    ],
)
def test_unusable_network_is_rejected(build_network, message):
    with pytest.raises(mosopi.InputError, match=message):
        jax.eval_shape(lambda: build_network().build(np.zeros((4, 5), "float32"), KEY))
