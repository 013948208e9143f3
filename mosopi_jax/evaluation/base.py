"""The base class of partial evaluations."""

import abc
from typing import ClassVar

from jaxtyping import Array, PRNGKeyArray, PyTree, Scalar

from mosopi_jax.data.experience import Experience
from mosopi_jax.evaluation.bellman import Bellman
from mosopi_jax.evaluation.estimators import Estimator, OneStep
from mosopi_jax.models.critics import CriticNetwork
from mosopi_jax.numerics import Number
from mosopi_jax.part import Part, component_field

type EvaluationState = PyTree[Array]
"""The arrays that an evaluation keeps between iterations; None if it keeps none."""


class Evaluation(Part):
    """Base class of evaluations, which move the critic towards a fixed policy's value: (T_pi)^m v.

    Args:
        estimator: Computes the regression targets.
    """

    estimator: Estimator = component_field(OneStep(), "Return estimator for the critic's targets.")

    needs_linear_loss: ClassVar[bool] = False

    def check_mapped_fields(self, key: PRNGKeyArray) -> PRNGKeyArray:
        """Return `key`, tied to run-time checks of the fields that `vmap` hid from construction."""
        return key

    def count_gradient_steps(self, target_count: int) -> int | None:
        """Return the critic's gradient steps per iteration on samples of `target_count`, if any."""
        return None

    def init(self, critic: CriticNetwork) -> EvaluationState:
        """Return the arrays that this evaluation keeps between iterations. They are checkpointed.

        Args:
            critic: The initial critic's weights.
        """
        return None

    @abc.abstractmethod
    def evaluate(
        self,
        bellman: Bellman,
        state: EvaluationState,
        experience: Experience,
        pace: Number,
        key: PRNGKeyArray,
    ) -> tuple[CriticNetwork, EvaluationState, Scalar]:
        """Return the updated critic, the next state, and the mean loss.

        Args:
            bellman: The improved policy, the current critic, the discount and the temperature.
            state: From `init`, or from the previous call.
            experience: The transitions to learn from.
            pace: The schedule's factor on learning rates.
            key: A random key for this call.
        """
