"""Weighted and running means and variances."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

_INLIER_RADIUS = 8
_QUARTILE_SAMPLE_COUNT = 16


def compute_weighted_mean(values: Float[Array, " n *shape"], weights: Float[Array, " n"]) -> Array:
    """Average `values` over the first axis; zero if all `weights` are zero."""
    weights = weights.astype(values.dtype).reshape(-1, *(1,) * (values.ndim - 1))
    return (weights * values).sum(0) / jnp.maximum(weights.sum(), 1e-12)


class RunningStatistics(eqx.Module):
    """Elementwise moments of all the samples so far. `count` is their total weight."""

    count: Float[Array, ""]
    mean: Float[Array, "*shape"]
    variance: Float[Array, "*shape"]
    mean_absolute_deviation: Float[Array, "*shape"]

    @classmethod
    def create(cls, shape: tuple[int, ...] = ()) -> Self:
        """Return the statistics of no samples, each of `shape`."""
        return cls(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape), jnp.ones(shape))

    def update_statistics(
        self, values: Float[Array, " n *shape"], weights: Float[Array, " n"]
    ) -> Self:
        """Merge the batch `values`, with one of `weights` per sample."""
        count = self.count + weights.sum()
        batch_fraction = weights.sum() / jnp.maximum(count, 1)
        mean = compute_weighted_mean(values, weights)
        shift = mean - self.mean
        pooled_variance = (
            batch_fraction * compute_weighted_mean((values - mean) ** 2, weights)
            + (1 - batch_fraction) * self.variance
        )
        variance, mean = (
            pooled_variance + batch_fraction * (1 - batch_fraction) * shift**2,
            self.mean + batch_fraction * shift,
        )
        deviation = (
            batch_fraction * compute_weighted_mean(abs(values - mean), weights)
            + (1 - batch_fraction) * self.mean_absolute_deviation
        )
        return type(self)(count, mean, variance, deviation)

    @property
    def _variance_floor(self) -> Float[Array, "*shape"]:
        """It grows with the mean, so that a constant's rounding error is not amplified."""
        return (1e-4 * self.mean) ** 2 + 1e-12

    def compute_inlier_bounds(self, values: Float[Array, " n *shape"]) -> tuple[Array, Array]:
        """Return the lower and upper bound beyond which an entry of `values` is an outlier.

        The radius is 10 standard deviations of a normal variable, and 4 times the spikes of a
        variable that is otherwise constant. If updates are clipped to it, it grows to include any
        outliers that are more frequent than about 1 in 300. The quartiles of `values` widen it too,
        for the first batch. A variable that has never varied has infinite bounds.
        """
        indices = np.linspace(0, len(values) - 1, _QUARTILE_SAMPLE_COUNT).round().astype(int)
        sorted_values, rank = jnp.sort(values[indices], axis=0, stable=False), len(indices) // 4
        lower, upper = sorted_values[rank], sorted_values[-1 - rank]
        has_varied = (self.count > 0) & (self.variance > self._variance_floor)
        scale = jnp.where(has_varied, self.variance / (self.mean_absolute_deviation + 1e-12), 0)
        radius = _INLIER_RADIUS * jnp.maximum(scale, upper - lower)
        radius = jnp.where(radius > 0, radius, jnp.inf)
        mean = jnp.where(self.count > 0, self.mean, lower)
        return jnp.minimum(mean, lower) - radius, jnp.maximum(mean, upper) + radius

    def standardise(self, values: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Convert `values` to standard deviations, damping features that are rare spikes.

        Without the damping, rare contact forces would be a network's largest inputs.
        """
        scale = jnp.sqrt(self.variance + self._variance_floor)
        # The ratio is 1 for a normal variable. Dividing by it takes a rare spike to about 1.
        outlier_ratio = jnp.maximum(
            jnp.sqrt(2 / jnp.pi * self.variance) / (self.mean_absolute_deviation + 1e-12), 1
        )
        damping = outlier_ratio * jnp.minimum(outlier_ratio, 4)
        return jnp.clip((values - self.mean) / (scale * damping), -10, 10)
