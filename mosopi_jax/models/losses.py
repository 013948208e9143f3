"""Value losses: how a critic's outputs represent a value, and how they are fitted to a target."""

import abc
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Scalar

from mosopi_jax.part import Part, size


class Loss(Part):
    """Base class of value losses. Its methods take the output of one critic for one input."""

    linear: ClassVar[bool] = False
    """Whether the value is the output itself."""
    needs_distribution: ClassVar[bool] = False
    """Whether `error` takes a distribution over the bins as its target."""

    @property
    def max_abs_value(self) -> float | None:
        """The bound that reward normalisation keeps returns within, if the values are bounded."""
        return None

    @property
    @abc.abstractmethod
    def outputs(self) -> int:
        """The number of network outputs per value."""

    @abc.abstractmethod
    def value(self, output: Float[Array, " outputs"]) -> Scalar:
        """Convert a network output to a value.

        Args:
            output: The head's output, of size `outputs`.
        """

    @abc.abstractmethod
    def error(self, output: Float[Array, " outputs"], target: Scalar) -> Scalar:
        """Compute the loss of one sample.

        Args:
            output: The head's output, of size `outputs`.
            target: The regression target, in normalised reward units.
        """


class Squared(Loss):
    """Squared error."""

    linear: ClassVar[bool] = True

    @property
    def outputs(self) -> int:
        return 1

    def value(self, output: Float[Array, " outputs"]) -> Scalar:
        return output[0]

    def error(self, output: Float[Array, " outputs"], target: Scalar) -> Scalar:
        return (output[0] - target) ** 2 / 2


class Categorical(Loss):
    """Cross-entropy against a two-hot encoding of the target, which preserves its mean.

    Args:
        bins: Number of bins, sinh-spaced over normalised values from -200 to 200.
    """

    bins: int = size(101, "Number of bins, sinh-spaced over normalised values from -200 to 200.", 2)

    @property
    def outputs(self) -> int:
        return self.bins

    @property
    def _support(self) -> Float[Array, " outputs"]:
        return jnp.asarray(np.sinh(np.linspace(-6, 6, self.bins)))

    def _compute_log_probs(self, output: Float[Array, " outputs"]) -> Float[Array, " outputs"]:
        # Without this prior, the outer bins would dominate an untrained critic's values.
        return jax.nn.log_softmax(output - jnp.log1p(self._support**2))

    def value(self, output: Float[Array, " outputs"]) -> Scalar:
        return (jnp.exp(self._compute_log_probs(output)) * self._support).sum()

    def error(self, output: Float[Array, " outputs"], target: Scalar) -> Scalar:
        bins = jnp.arange(self.bins, dtype=float)
        position = jnp.interp(target, self._support, bins)
        return -(jax.nn.relu(1 - abs(bins - position)) * self._compute_log_probs(output)).sum()


class _UniformBins(Loss):
    bins: int = size(101, "Number of uniformly spaced bins.", 2)
    max_value: int = size(25, "Support: the bins span normalised values from minus this to this.")

    @property
    def outputs(self) -> int:
        return self.bins

    @property
    def max_abs_value(self) -> float:
        return self.max_value

    @property
    def support(self) -> Float[Array, " outputs"]:
        """The bins' centres."""
        return jnp.asarray(np.linspace(-self.max_value, self.max_value, self.bins))

    @property
    def _bin_width(self) -> float:
        return 2 * self.max_value / (self.bins - 1)

    def value(self, output: Float[Array, " outputs"]) -> Scalar:
        return (jax.nn.softmax(output) * self.support).sum()


class HlGauss(_UniformBins):
    """Cross-entropy against a histogram of a normal around the target (Farebrother et al., 2024).

    Args:
        bins: Number of uniformly spaced bins. The normal's standard deviation is 0.75 bins.
        max_value: The bins span [-max_value, max_value]; rewards are scaled to fit.
    """

    def error(self, output: Float[Array, " outputs"], target: Scalar) -> Scalar:
        target = jnp.clip(target, -self.max_value, self.max_value)
        edges = np.arange(self.bins + 1) - self.bins / 2
        cdf = jax.lax.erf((edges - target / self._bin_width) / (0.75 * 2**0.5))
        return optax.softmax_cross_entropy(output, jnp.diff(cdf) / (cdf[-1] - cdf[0]))


class C51(_UniformBins):
    """Cross-entropy against the distributional Bellman target (Bellemare et al., 2017).

    Args:
        bins: Number of uniformly spaced atoms.
        max_value: The atoms span [-max_value, max_value]; rewards are scaled to fit.
    """

    needs_distribution: ClassVar[bool] = True

    def error(self, output: Float[Array, " outputs"], target: Float[Array, " outputs"]) -> Scalar:
        return optax.softmax_cross_entropy(output, target)

    def project(
        self, probs: Float[Array, " outputs"], offset: Scalar, discount: Scalar
    ) -> Float[Array, " outputs"]:
        """Project `offset + discount Z` onto the support, where Z has `probs` on the support."""
        atoms = jnp.clip(offset + discount * self.support, -self.max_value, self.max_value)
        positions = (atoms + self.max_value) / self._bin_width
        lower_indices = jnp.minimum(positions.astype(int), self.bins - 2)
        upper_probs = probs * (positions - lower_indices)
        # On a CPU, these scatters take a tenth of the time of a sum over all pairs of atoms.
        projected = jnp.zeros(self.bins).at[lower_indices].add(probs - upper_probs)
        return projected.at[lower_indices + 1].add(upper_probs)
