"""PPO's greedy step."""

import jax.numpy as jnp
from jaxtyping import Scalar

from mosopi_jax.greedy.base import Ascent
from mosopi_jax.greedy.surrogate import Surrogate
from mosopi_jax.models.distributions import Distribution
from mosopi_jax.part import number


class Clip(Ascent):
    """Maximises E[min(r A, clip(r, 1 - epsilon, 1 + epsilon) A)] (Schulman et al., 2017).

    Args:
        epsilon: Clip range of the probability ratio r = pi / pi_k.
    """

    epsilon: float = number(0.2, "Clip range of the probability ratio.", above=0)

    def objective(self, surrogate: Surrogate, new: Distribution) -> Scalar:
        ratios, advantages = surrogate.ratios(new), surrogate.advantages
        clipped_gains = jnp.clip(ratios, 1 - self.epsilon, 1 + self.epsilon) * advantages
        # The minimum, written so that the gain below it can also be the pathwise one.
        gains = jnp.where(clipped_gains < ratios * advantages, clipped_gains, surrogate.gains(new))
        return surrogate.mean(gains) + surrogate.bonus(new)

    def diagnostics(self, surrogate: Surrogate, new: Distribution) -> dict[str, Scalar]:
        is_clipped = abs(surrogate.ratios(new) - 1) > self.epsilon
        return {"clip_fraction": surrogate.mean(is_clipped.astype(float))}
