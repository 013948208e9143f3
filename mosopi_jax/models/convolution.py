"""A two-dimensional convolution whose gradient is fast on a CPU."""

import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mosopi_jax.models.layers import Dense
from mosopi_jax.numerics.backend import has_accelerator
from mosopi_jax.validation import require_integer

type _Image = Float[Array, "height width channels"]


def count_positions(length: int, kernel_size: int, stride: int) -> int:
    """Return the fewest positions of a kernel that cover `length` pixels."""
    return max(-(-(length - kernel_size) // stride), 0) + 1


def _get_padding(image: _Image, kernel_size: int, stride: int) -> list[tuple[int, int]]:
    return [
        (0, (count_positions(length, kernel_size, stride) - 1) * stride + kernel_size - length)
        for length in image.shape[:2]
    ]


def _multiply_patches(kernel_size: int, stride: int, image: _Image, weight: Array) -> _Image:
    padding = _get_padding(image, kernel_size, stride)
    if any(after for _, after in padding):
        image = jnp.pad(image, [*padding, (0, 0)])
    # Blocks of pixels become channels, so an 8 x 8 kernel with stride 4 takes 4 slices, not 64.
    block = math.gcd(kernel_size, stride)
    height, width, span, step = (n // block for n in (*image.shape[:2], kernel_size, stride))
    if block > 1:
        image = image.reshape(height, block, width, -1).swapaxes(1, 2).reshape(height, width, -1)
        blocks = weight.reshape(span, block, span, block, -1)
        weight = blocks.swapaxes(1, 2).reshape(weight.shape)
    end_row, end_column, channel_count = height - span + 1, width - span + 1, image.shape[-1]
    shifts = [
        jax.lax.slice(
            image, (i, j, 0), (i + end_row, j + end_column, channel_count), (step, step, 1)
        )
        for i in range(span)
        for j in range(span)
    ]
    return jnp.concatenate(shifts, -1) @ weight


def _convolve(kernel_size: int, stride: int, image: _Image, weight: Array) -> _Image:
    return jax.lax.conv_general_dilated(
        image[None].astype(weight.dtype),
        weight.reshape(kernel_size, kernel_size, image.shape[-1], -1),
        (stride, stride),
        _get_padding(image, kernel_size, stride),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )[0]


# Inside a loop on a CPU, XLA's gradient of a convolution takes 6 to 9 times as long as that of a
# product with the patches. Its forward pass is the faster one, and stores no patches.
_convolve_on_cpu = jax.custom_jvp(_convolve, nondiff_argnums=(0, 1))


@_convolve_on_cpu.defjvp
def _differentiate_patches(kernel_size: int, stride: int, primals: tuple, tangents: tuple) -> tuple:
    return jax.jvp(functools.partial(_multiply_patches, kernel_size, stride), primals, tangents)


class Conv2d(eqx.Module):
    """A convolution of one image (height, width, channels).

    Zeros pad the bottom and the right edge, only as far as needed for every pixel to be read.

    Args:
        input_channels: Channels of the image.
        output_channels: Channels of the result.
        kernel_size: Height and width of the kernel.
        stride: Pixels between the kernel's positions; at most `kernel_size`.
        key: Seeds the weights.
    """

    weight: Float[Array, "kernel_size*kernel_size*input_channels output_channels"]
    bias: Float[Array, " output_channels"]
    kernel_size: int = eqx.field(static=True)
    stride: int = eqx.field(static=True)

    def __init__(
        self,
        input_channels: int,
        output_channels: int,
        kernel_size: int,
        stride: int,
        key: PRNGKeyArray,
    ) -> None:
        self.kernel_size = require_integer(kernel_size, "Conv2d.kernel_size", at_least=1)
        self.stride = require_integer(stride, "Conv2d.stride", at_least=1, at_most=kernel_size)
        dense = Dense(kernel_size**2 * input_channels, output_channels, key)
        self.weight, self.bias = dense.weight, dense.bias

    def __call__(self, image: _Image, *, key: PRNGKeyArray | None = None) -> _Image:
        """Convolve `image`. `key` is ignored; `eqx.nn.Sequential` passes it."""
        convolve = _convolve if has_accelerator() else _convolve_on_cpu
        if self.stride == 1:
            convolve = _multiply_patches
        return self.bias + convolve(self.kernel_size, self.stride, image, self.weight)
