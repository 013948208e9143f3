"""The state of a run, and which of its fields each consumer needs."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import optax
from jaxtyping import Array, Bool, Int, PRNGKeyArray, Scalar

from mosopi_jax.data.sources import ReplayBufferState
from mosopi_jax.evaluation.base import EvaluationState
from mosopi_jax.greedy.base import GreedyState
from mosopi_jax.models.critics import CriticNetwork
from mosopi_jax.models.inference import Policy
from mosopi_jax.models.normalisation import ObservationNormaliser, ReturnStatistics
from mosopi_jax.models.policies import Actor
from mosopi_jax.numerics.trees import is_finite
from mosopi_jax.spaces import ActionSpace
from mosopi_jax.training.rollout import RolloutState

_DROPPED: Any = None


class LearnerState(eqx.Module):
    """The networks, and the state of the components that update them."""

    actor: Actor
    critic: CriticNetwork
    greedy_state: GreedyState
    evaluation_state: EvaluationState
    log_temperature_ratio: Scalar
    """log(temperature / initial temperature)."""


class State(eqx.Module):
    """The complete state of a run between two iterations. Its leaves are arrays."""

    learner: LearnerState
    observation_normaliser: ObservationNormaliser
    return_statistics: ReturnStatistics
    rollout_state: RolloutState
    replay_buffer: ReplayBufferState
    key: PRNGKeyArray
    iteration: Int[Array, ""]
    """Completed iterations. A count of environment steps could overflow 32 bits."""
    horizon: Int[Array, ""]
    """The iteration at which schedules end. Training may continue past it."""
    random_warmup: Bool[Array, ""]
    """Whether the warm-up takes uniformly random actions; false after a warm start."""
    initial_temperature: Scalar
    """The denominator of `learner.log_temperature_ratio`."""
    dataset_row_count: Int[Array, ""]
    """The rows of the replay buffer that a dataset filled, before the first rollout."""
    action_space: ActionSpace = eqx.field(static=True)
    teacher: Policy | None = None
    """The policy that the distillation step imitates."""

    @property
    def policy(self) -> Policy:
        """The current policy, with its observation normaliser."""
        return Policy(self.learner.actor, self.observation_normaliser, self.action_space)

    def map_env_axes(self, function: Callable[[int | None], Any]) -> Self:
        """Replace each leaf by `function(axis)`, for example to build shardings.

        Args:
            function: Takes the leaf's axis that is sharded by environment, or None.
        """

        def map_leaves(tree: Any, axis: int | None) -> Any:
            return jax.tree.map(lambda _: function(axis), tree)

        return dataclasses.replace(
            map_leaves(self, None),
            rollout_state=map_leaves(self.rollout_state, 0),
            replay_buffer=map_leaves(self.replay_buffer, 1),
        )

    def select_evaluation_fields(self) -> Self:
        """Return this state with None for the large fields that `evaluate` does not read."""
        learner = dataclasses.replace(self.learner, greedy_state=None, evaluation_state=None)
        return dataclasses.replace(
            self, learner=learner, replay_buffer=None, rollout_state=_DROPPED, teacher=None
        )

    def select_inherited_fields(self) -> Self:
        """Return this state with None for the fields that a warm start does not inherit."""
        return dataclasses.replace(
            jax.tree.map(lambda _: None, self),
            learner=self.select_evaluation_fields().learner,
            observation_normaliser=self.observation_normaliser,
            return_statistics=dataclasses.replace(
                self.return_statistics, discounted_return=_DROPPED
            ),
            initial_temperature=self.initial_temperature,
        )

    def has_diverged(self) -> Bool[Array, ""]:
        """Return whether a weight, an optimiser's state or a statistic is NaN or infinite."""
        return ~is_finite((self.learner, self.observation_normaliser, self.return_statistics))

    def roll_back(self, previous: Self, condition: Bool[Array, ""]) -> Self:
        """Restore the learner and the observation normaliser of `previous` if `condition` holds."""
        restored, current = ((x.learner, x.observation_normaliser) for x in (previous, self))
        selected: Any = optax.tree.where(condition, restored, current)
        return dataclasses.replace(self, learner=selected[0], observation_normaliser=selected[1])
