"""Distributions over actions. Leading axes are a batch.

A continuous action is stored as it was sampled, before any squashing, so that its log-probability
stays finite where tanh saturates. `squash` takes it to [-1, 1].
"""

import abc
import math
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from mosopi_jax.numerics import Number

_HALF_LOG_TAU = math.log(math.tau) / 2
_MIN_PROBABILITY = 1e-30  # replaces a probability of zero, whose logarithm would turn sums to NaN
_ILLEGAL_LOG_PROB = -1e9  # marks an illegal action, whose probability is then exactly zero


class Distribution(eqx.Module):
    """A distribution over actions. The leading axes of its arrays are a batch of states."""

    @abc.abstractmethod
    def sample(self, key: PRNGKeyArray) -> Array:
        """Sample one action per state with `key`, before squashing."""

    @abc.abstractmethod
    def log_prob(self, action: Array) -> Float[Array, "*batch"]:
        """Compute the log-probability, or log-density, of the unsquashed `action`."""

    @abc.abstractmethod
    def mode(self) -> Array:
        """Return the unsquashed action of the deterministic policy."""

    @abc.abstractmethod
    def squash(self, action: Array) -> Array:
        """Map `action` to [-1, 1], where critics take it. A discrete action is unchanged."""

    @abc.abstractmethod
    def entropy(self) -> Float[Array, "*batch"]:
        """Compute the entropy in nats."""

    @abc.abstractmethod
    def kl(self, other: Self) -> Float[Array, "*batch"]:
        """Compute KL(self || `other`) in nats."""

    @abc.abstractmethod
    def quadrature(self, key: PRNGKeyArray, count: int) -> tuple[Array, Float[Array, " k"]]:
        """Return actions and weights whose weighted sum is an expectation, for one state.

        Args:
            key: Seeds the samples.
            count: Number of continuous actions, in antithetic pairs, or of factored ones. The
                actions of a `Discrete` space are enumerated.
        """

    @abc.abstractmethod
    def sample_uniform(self, key: PRNGKeyArray) -> Array:
        """Sample an action with `key` that is uniform once squashed."""

    @abc.abstractmethod
    def log_uniform(self, action: Array) -> Float[Array, "*batch"]:
        """Compute the log-density of `action` under `sample_uniform`."""

    @abc.abstractmethod
    def get_noise(self, action: Array) -> Float[Array, "*batch size"]:
        """Return the standardised noise of `action`, or its one-hot code. Zeros mean no action."""

    @abc.abstractmethod
    def transform_noise(self, noise: Float[Array, "*batch size"]) -> Array:
        """Return the action that has `noise`: the inverse of `get_noise`."""

    @abc.abstractmethod
    def condition_on_noise(self, noise: Float[Array, "*batch size"], correlation: Number) -> Self:
        """Condition on the previous step's `noise`, with the autocorrelation `correlation`."""

    def unsquash(self, normalised_action: Array) -> Array:
        """Return a finite action that `squash` maps to `normalised_action`, up to rounding."""
        return normalised_action

    def is_legal(self, action: Array) -> Bool[ArrayLike, "*batch"]:
        """Return whether the state's action mask, if any, allows `action`."""
        return np.True_


class Categorical(Distribution):
    """A distribution over discrete actions."""

    log_probs: Float[Array, "*batch actions"]

    @classmethod
    def from_probs(
        cls, probs: Float[Array, "*batch actions"], legal_mask: ArrayLike = True
    ) -> Self:
        """Build from normalised `probs`, which may contain zeros, and are zero off `legal_mask`."""
        log_probs = jnp.log(jnp.maximum(probs, _MIN_PROBABILITY))
        return cls(jnp.where(legal_mask, log_probs, _ILLEGAL_LOG_PROB))

    @classmethod
    def from_logits(cls, logits: Float[Array, "*batch actions"], legal_mask: ArrayLike) -> Self:
        """Build the softmax of `logits` over the actions of `legal_mask`."""
        log_probs = jax.nn.log_softmax(jnp.where(legal_mask, logits, _ILLEGAL_LOG_PROB))
        return cls(jnp.where(legal_mask, log_probs, _ILLEGAL_LOG_PROB))

    @property
    def legal_mask(self) -> Bool[Array, "*batch actions"]:
        return self.log_probs > _ILLEGAL_LOG_PROB

    def is_legal(self, action: Array) -> Bool[Array, "*batch"]:
        return self.log_prob(action) > _ILLEGAL_LOG_PROB

    @property
    def probs(self) -> Float[Array, "*batch actions"]:
        return jnp.exp(self.log_probs)

    @property
    def size(self) -> int:
        return self.log_probs.shape[-1]

    def sample(self, key: PRNGKeyArray) -> Array:
        return jax.random.categorical(key, self.log_probs)

    def log_prob(self, action: Array) -> Float[Array, "*batch"]:
        return (self.get_noise(action) * self.log_probs).sum(-1)

    def mode(self) -> Array:
        return self.log_probs.argmax(-1)

    def squash(self, action: Array) -> Array:
        return action

    def entropy(self) -> Float[Array, "*batch"]:
        return -(self.probs * self.log_probs).sum(-1)

    def kl(self, other: Self) -> Float[Array, "*batch"]:
        # The last two terms cancel. They make the curvature in `other.log_probs` the Fisher's.
        return (self.probs * (self.log_probs - other.log_probs) + other.probs - self.probs).sum(-1)

    def quadrature(self, key: PRNGKeyArray, count: int) -> tuple[Array, Float[Array, " k"]]:
        return jnp.arange(self.size), self.probs

    def sample_uniform(self, key: PRNGKeyArray) -> Array:
        legal_counts = self.legal_mask.cumsum(-1)
        rank = jax.random.randint(key, self.log_probs.shape[:-1], 0, legal_counts[..., -1])
        return (legal_counts > rank[..., None]).argmax(-1)

    def log_uniform(self, action: Array) -> Float[Array, "*batch"]:
        return jnp.where(self.is_legal(action), -jnp.log(self.legal_mask.sum(-1)), -jnp.inf)

    def get_noise(self, action: Array) -> Float[Array, "*batch size"]:
        return jax.nn.one_hot(action, self.size)

    def transform_noise(self, noise: Float[Array, "*batch size"]) -> Array:
        return noise.argmax(-1)

    def condition_on_noise(self, noise: Float[Array, "*batch size"], correlation: Number) -> Self:
        repeat_probs = correlation * noise * self.legal_mask
        probs = repeat_probs + (1 - repeat_probs.sum(-1, keepdims=True)) * self.probs
        return self.from_probs(probs, self.legal_mask)


class MultiCategorical(Distribution):
    """Independent categorical factors, which are the last batch axis of `factors`."""

    factors: Categorical

    def sample(self, key: PRNGKeyArray) -> Array:
        return self.factors.sample(key)

    def log_prob(self, action: Array) -> Float[Array, "*batch"]:
        return self.factors.log_prob(action).sum(-1)

    def mode(self) -> Array:
        return self.factors.mode()

    def squash(self, action: Array) -> Array:
        return action

    def entropy(self) -> Float[Array, "*batch"]:
        return self.factors.entropy().sum(-1)

    def kl(self, other: Self) -> Float[Array, "*batch"]:
        return self.factors.kl(other.factors).sum(-1)

    def quadrature(self, key: PRNGKeyArray, count: int) -> tuple[Array, Float[Array, " k"]]:
        return jax.vmap(self.sample)(jax.random.split(key, count)), jnp.full(count, 1 / count)

    def sample_uniform(self, key: PRNGKeyArray) -> Array:
        return self.factors.sample_uniform(key)

    def log_uniform(self, action: Array) -> Float[Array, "*batch"]:
        return self.factors.log_uniform(action).sum(-1)

    def is_legal(self, action: Array) -> Bool[Array, "*batch"]:
        return self.factors.is_legal(action).all(-1)

    def _split_noise(self, noise: Float[Array, "*batch size"]) -> Array:
        return noise.reshape(*noise.shape[:-1], -1, self.factors.size)

    def get_noise(self, action: Array) -> Float[Array, "*batch size"]:
        return self.factors.get_noise(action).reshape(*action.shape[:-1], -1)

    def transform_noise(self, noise: Float[Array, "*batch size"]) -> Array:
        return self.factors.transform_noise(self._split_noise(noise))

    def condition_on_noise(self, noise: Float[Array, "*batch size"], correlation: Number) -> Self:
        return type(self)(self.factors.condition_on_noise(self._split_noise(noise), correlation))


class Normal(Distribution):
    """A diagonal normal distribution. `squash` clips its samples to [-1, 1]."""

    mean: Float[Array, "*batch size"]
    log_scale: Float[Array, "*batch size"]

    def transform_noise(self, noise: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        """Return the action of the standard normal `noise`: the reparameterisation."""
        return self.mean + jnp.exp(self.log_scale) * noise

    def get_noise(self, action: Array) -> Float[Array, "*batch size"]:
        return (action - self.mean) * jnp.exp(-self.log_scale)

    def sample(self, key: PRNGKeyArray) -> Array:
        return self.transform_noise(jax.random.normal(key, self.mean.shape))

    def log_prob(self, action: Array) -> Float[Array, "*batch"]:
        return -(self.get_noise(action) ** 2 / 2 + self.log_scale + _HALF_LOG_TAU).sum(-1)

    def mode(self) -> Array:
        return self.mean

    def squash(self, action: Array) -> Array:
        return jnp.clip(action, -1, 1)

    def entropy(self) -> Float[Array, "*batch"]:
        return (self.log_scale + _HALF_LOG_TAU + 0.5).sum(-1)

    def kl(self, other: Self) -> Float[Array, "*batch"]:
        log_ratio = self.log_scale - other.log_scale
        return ((jnp.expm1(2 * log_ratio) + other.get_noise(self.mean) ** 2) / 2 - log_ratio).sum(
            -1
        )

    def quadrature(self, key: PRNGKeyArray, count: int) -> tuple[Array, Float[Array, " k"]]:
        noise = jax.random.normal(key, (-(-count // 2), *self.mean.shape))
        antithetic = (noise * jnp.array([1, -1])[:, None, None]).reshape(-1, len(self.mean))[:count]
        return self.transform_noise(antithetic), jnp.full(count, 1 / count)

    def sample_uniform(self, key: PRNGKeyArray) -> Array:
        return jax.random.uniform(key, self.mean.shape, minval=-1, maxval=1)

    def log_uniform(self, action: Array) -> Float[Array, "*batch"]:
        return jnp.where(abs(action) <= 1, -math.log(2), -jnp.inf).sum(-1)

    def condition_on_noise(self, noise: Float[Array, "*batch size"], correlation: Number) -> Self:
        log_scale_shift = jnp.log1p(-jnp.square(correlation)) / 2
        return type(self)(
            self.transform_noise(correlation * noise), self.log_scale + log_scale_shift
        )


def _compute_tanh_log_det(x: Array) -> Array:
    """Compute log(1 - tanh(x)^2) without cancellation."""
    return 2 * (math.log(2) - abs(x) - jnp.log(1 + jnp.exp(-2 * abs(x))))


class TanhNormal(Normal):
    """The tanh of a normal. Densities and entropy are those of the squashed action."""

    def squash(self, action: Array) -> Array:
        return jnp.tanh(action)

    def unsquash(self, normalised_action: Array) -> Array:
        return jnp.arctanh(normalised_action * (1 - 1e-6))

    def log_prob(self, action: Array) -> Float[Array, "*batch"]:
        return super().log_prob(action) - _compute_tanh_log_det(action).sum(-1)

    def entropy(self) -> Float[Array, "*batch"]:
        # Coordinates are independent, so four Gauss-Hermite nodes replace sampling.
        nodes, weights = np.polynomial.hermite_e.hermegauss(4)
        log_det = sum(
            float(weight) * _compute_tanh_log_det(self.transform_noise(jnp.float32(node)))
            for node, weight in zip(nodes, weights / weights.sum(), strict=True)
        )
        return super().entropy() + jnp.sum(log_det, -1)

    def sample_uniform(self, key: PRNGKeyArray) -> Array:
        return self.unsquash(super().sample_uniform(key))

    def log_uniform(self, action: Array) -> Float[Array, "*batch"]:
        return super().log_uniform(jnp.zeros_like(action))


def sample_with_uniform(
    policy: Distribution, epsilon: Number, mixture_key: PRNGKeyArray, action_key: PRNGKeyArray
) -> tuple[Array, Float[Array, ""]]:
    """Sample `(1 - epsilon) policy + epsilon uniform` in one state, with the log-density."""
    is_uniform = jax.random.bernoulli(mixture_key, epsilon)
    action = jnp.where(is_uniform, policy.sample_uniform(action_key), policy.sample(action_key))
    log_density = jnp.logaddexp(
        jnp.log1p(-jnp.asarray(epsilon)) + policy.log_prob(action),
        jnp.log(epsilon) + policy.log_uniform(action),
    )
    return action, log_density
