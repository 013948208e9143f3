"""CPI's greedy step."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray, Scalar

from mosopi_jax.greedy.base import Ascent
from mosopi_jax.greedy.surrogate import Surrogate
from mosopi_jax.models.distributions import Distribution
from mosopi_jax.models.policies import Actor
from mosopi_jax.numerics.safe_rate import compute_safe_rate
from mosopi_jax.numerics.statistics import compute_weighted_mean
from mosopi_jax.part import number, option


class Mixture(Ascent):
    """Distils (1 - rate) pi_k + rate greedy into the network (Kakade and Langford, 2002).

    Args:
        rate: The weight of the greedy policy.
        safe: Whether to lower `rate` to the one for which CPI's bound guarantees improvement.
    """

    rate: float = number(0.2, "Mixture rate: the weight of the greedy policy.", above=0, at_most=1)
    safe: bool = option(
        False, "Safe rate: lower the mixture rate to the one that CPI's bound guarantees."
    )

    def objective(self, surrogate: Surrogate, new: Distribution) -> Scalar:
        """The log-likelihood of the mixture's actions; pi_k's term is exact."""
        actions, weights = surrogate.get_greedy_actions()
        greedy = compute_weighted_mean(surrogate.log_probs(new, actions).ravel(), weights.ravel())
        return self.rate * greedy - (1 - self.rate) * surrogate.kl(new)

    def compute_safe_rate(self, surrogate: Surrogate) -> Scalar:
        """(1 - gamma) A / (4 gamma max_s |A(s)|), with A the greedy policy's advantage."""
        _, weights = Surrogate.get_greedy_actions(surrogate)
        chosen = weights / (weights.sum(1, keepdims=True) + 1e-30)
        gains = (chosen * surrogate.soft_advantages).sum(1)
        return compute_safe_rate(gains.mean(), abs(gains).max(), surrogate.gamma, epsilon=1e-30)

    def improve(
        self, actor: Actor, state: Any, surrogate: Surrogate, key: PRNGKeyArray
    ) -> tuple[Actor, Any]:
        rate = jnp.clip(self.compute_safe_rate(surrogate), 0, self.rate) if self.safe else self.rate
        # The safe rate can be 0, which the constructor rejects.
        clipped = eqx.tree_at(lambda mixture: mixture.rate, self, rate)
        return Ascent.improve(clipped, actor, state, surrogate, key)
