"""The adaptive KL penalty as a greedy step."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import PRNGKeyArray, Scalar

from mosopi_jax.greedy.base import Ascent
from mosopi_jax.greedy.surrogate import Surrogate
from mosopi_jax.models.distributions import Distribution
from mosopi_jax.models.policies import Actor
from mosopi_jax.part import number


class KLPenaltyState(NamedTuple):
    """The state of `KLPenalty`."""

    optimiser_state: optax.OptState
    penalty_scale: Scalar
    """The adapted penalty coefficient, divided by `KLPenalty.weight`."""


class KLPenalty(Ascent):
    """Maximises the gain minus an adaptive weight times KL(pi_k || pi) (Schulman et al., 2017).

    Args:
        kl: Target KL per iteration. The weight doubles or halves outside a factor of 1.5 of it.
        weight: The initial penalty coefficient.
    """

    kl: float = number(0.02, "Target KL per iteration, to which the penalty is adapted.", above=0)
    weight: float = number(1.0, "Initial KL penalty coefficient.", above=0)

    def objective(self, surrogate: Surrogate, new: Distribution) -> Scalar:
        return surrogate.gain(new) - self.weight * surrogate.kl(new)

    def init(self, actor: Actor) -> KLPenaltyState:
        return KLPenaltyState(super().init(actor), jnp.ones(()))

    def get_state_metrics(self, state: KLPenaltyState) -> dict[str, Scalar]:
        return {"kl_weight": self.weight * state.penalty_scale}

    def improve(
        self, actor: Actor, state: KLPenaltyState, surrogate: Surrogate, key: PRNGKeyArray
    ) -> tuple[Actor, KLPenaltyState]:
        optimiser_state, penalty_scale = state
        adapted = dataclasses.replace(self, weight=self.weight * penalty_scale)  # type: ignore[arg-type]
        actor, optimiser_state = Ascent.improve(adapted, actor, optimiser_state, surrogate, key)
        kl_ratio = surrogate.kl(surrogate.policy(actor)) / self.kl
        penalty_scale *= jnp.where(kl_ratio > 1.5, 2, jnp.where(kl_ratio < 1 / 1.5, 0.5, 1))
        return actor, KLPenaltyState(optimiser_state, jnp.clip(penalty_scale, 2**-10, 2**10))
