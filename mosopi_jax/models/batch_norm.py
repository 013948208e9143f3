"""Batch normalisation that computes the same function in training and in inference."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mosopi_jax.models.layers import Dense
from mosopi_jax.models.network_state import BATCH_AXIS, MovingAverage, StatefulLayer

_EPSILON = 1e-3
_AVERAGING_RATE = 0.1


class BatchNormDense(StatefulLayer):
    """A dense layer, then batch renormalisation without clipping (Ioffe, 2017).

    The output always uses the moving averages; only the gradient is that of batch normalisation.
    So a critic's targets come from the function that was fitted, and a policy's ratios start at 1.

    Args:
        dense: The layer whose outputs are normalised.
    """

    dense: Dense
    gain: Float[Array, " outputs"]
    """The scale minus 1, so that weight decay moves the scale towards 1."""
    bias: Float[Array, " outputs"]
    mean: MovingAverage
    variance: MovingAverage

    def __init__(self, dense: Dense) -> None:
        self.dense = dense
        self.gain, self.bias = jnp.zeros_like(dense.bias), jnp.zeros_like(dense.bias)
        self.mean = MovingAverage(jnp.zeros_like(dense.bias), _AVERAGING_RATE)
        self.variance = MovingAverage(jnp.ones_like(dense.bias), _AVERAGING_RATE)

    def _scale_deviation(self, deviation: Array) -> Array:
        scale = (1 + self.gain) * jax.lax.rsqrt(self.variance.get_value() + _EPSILON)
        return deviation * scale + self.bias

    def __call__(self, *inputs: Array) -> Array:
        return self._scale_deviation(self.dense(*inputs) - self.mean.get_value())

    def apply_in_training(self, *inputs: Array) -> Array:
        x = self.dense(*inputs)
        batch_mean = jax.lax.pmean(x, BATCH_AXIS)
        batch_std = jnp.sqrt(jax.lax.pmean((x - batch_mean) ** 2, BATCH_AXIS) + _EPSILON)
        # This equals x minus the moving mean, with the gradient of the standardised batch.
        deviation = (x - batch_mean) * (jax.lax.stop_gradient(batch_std) / batch_std)
        deviation += jax.lax.stop_gradient(batch_mean) - self.mean.get_value()
        output = self.mean.record_sample(x, self._scale_deviation(deviation))
        return self.variance.record_sample(deviation**2, output)
