"""The policy gradient as a greedy step."""

from typing import ClassVar

import jax
import optax
from jaxtyping import PRNGKeyArray, Scalar

from mosopi_jax.greedy.base import Greedy
from mosopi_jax.greedy.surrogate import Surrogate
from mosopi_jax.models.network_state import enable_training
from mosopi_jax.models.policies import Actor
from mosopi_jax.optimisation.optimisers import (
    Optimiser,
    OptimiserFactory,
    max_grad_norm_field,
    optimiser_field,
)
from mosopi_jax.part import number


class Gradient(Greedy):
    """One step along the gradient of the gain at pi_k, over all the states.

    Args:
        learning_rate: Multiplied by the schedule's factor.
        optimiser: The name of an Optax optimiser, or a function from a learning rate to one.
        max_grad_norm: The maximum global norm of a gradient; None disables clipping.
    """

    learning_rate: float = number(3e-3, "Policy learning rate.", above=0)
    optimiser: OptimiserFactory = optimiser_field("Policy")
    max_grad_norm: float | None = max_grad_norm_field("Policy")

    weight_decay: ClassVar[float] = 0.0

    def init(self, actor: Actor) -> optax.OptState:
        return Optimiser.from_config(self).init_state(actor)

    def improve(
        self, actor: Actor, state: optax.OptState, surrogate: Surrogate, key: PRNGKeyArray
    ) -> tuple[Actor, optax.OptState]:
        def compute_loss(actor: Actor) -> Scalar:
            return -surrogate.gain(surrogate.policy(enable_training(actor, key)))

        optimiser = Optimiser.from_config(self, surrogate.pace)
        return optimiser.apply_gradient(actor, state, jax.grad(compute_loss)(actor))
