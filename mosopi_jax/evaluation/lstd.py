"""Full evaluation on linear features: m = infinity in one solve."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PRNGKeyArray, Scalar

from mosopi_jax.data.experience import Experience
from mosopi_jax.errors import InputError
from mosopi_jax.evaluation.base import Evaluation
from mosopi_jax.evaluation.bellman import Bellman
from mosopi_jax.evaluation.regression import compute_loss_terms
from mosopi_jax.models.critics import CriticNetwork
from mosopi_jax.numerics import Number
from mosopi_jax.part import number

_MAX_WEIGHT_COUNT = 4096


class LSTD(Evaluation):
    """Least-squares temporal differences: the fixed point of the regression, for the head alone.

    The torso is not trained; it gives the features. Every estimator's returns are affine in the
    head's weights, so one Newton step finds where the regression's gradient is zero. With
    `TDLambda` that is LSTD(lambda), and with a Q critic and `OneStep` it is LSTD-Q.

    Args:
        ridge: Regularisation towards the previous weights.
    """

    ridge: float = number(1e-3, "Ridge regularisation towards the previous weights.", above=0)

    needs_linear_loss: ClassVar[bool] = True

    def init(self, critic: CriticNetwork) -> None:
        weight_count = sum(leaf.size for leaf in jax.tree.leaves(critic.heads))
        if weight_count > _MAX_WEIGHT_COUNT:
            raise InputError(
                f"lstd solves for at most {_MAX_WEIGHT_COUNT:,} weights, and the critic's head has"
                f" {weight_count:,}; narrow the last of critic.network.hidden"
            )

    def evaluate(
        self,
        bellman: Bellman,
        state: None,
        experience: Experience,
        pace: Number,
        key: PRNGKeyArray,
    ) -> tuple[CriticNetwork, None, Scalar]:
        weights, unravel = ravel_pytree(bellman.critic.heads)

        def build_critic(weights: Array) -> CriticNetwork:
            return dataclasses.replace(bellman.critic, heads=unravel(weights))

        def compute_gradient(weights: Array) -> tuple[Array, Scalar]:
            operator = dataclasses.replace(bellman, critic=build_critic(weights))
            targets = self.estimator.compute_targets(operator, experience, key)
            compute_loss = jax.value_and_grad(
                lambda w: compute_loss_terms(build_critic(w), targets).sum()
            )
            loss, gradient = compute_loss(weights)
            return gradient, loss

        with jax.default_matmul_precision("highest"):
            gradient, jvp, loss = jax.linearize(compute_gradient, weights, has_aux=True)
            identity = jnp.eye(len(weights))
            jacobian = jax.lax.map(jvp, identity, batch_size=128).T
            step = jnp.linalg.solve(jacobian + self.ridge * identity, gradient)
        return build_critic(weights - step), None, loss
