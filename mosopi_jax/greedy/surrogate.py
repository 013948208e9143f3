"""A greedy step's input: states, scored actions, and the gain of a candidate policy."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree, Scalar

from mosopi_jax.data.experience import Transition
from mosopi_jax.models.critics import CriticNetwork
from mosopi_jax.models.distributions import Distribution, Normal
from mosopi_jax.models.memory import unroll_memory
from mosopi_jax.models.network_state import BATCH_AXIS
from mosopi_jax.models.policies import Actor
from mosopi_jax.numerics import Number
from mosopi_jax.numerics.statistics import compute_weighted_mean
from mosopi_jax.numerics.trees import get_batch_size


class AdvantageBatch(eqx.Module):
    """The advantages of k actions in each of n states."""

    features: PyTree[Array]
    old: Distribution
    """The current policy, pi_k."""
    actions: Array
    weights: Float[Array, "n k"]
    """Weights that make a sum over the k actions an expectation under pi_k."""
    advantages: Float[Array, "n k"]
    teacher_actions: Array | None = None

    @classmethod
    def from_returns(
        cls, actor: Actor, critic: CriticNetwork, transitions: Transition, returns: Array
    ) -> Self:
        """Score the actions that were taken by their `returns` minus the critic's value."""
        old = jax.vmap(actor)(transitions.observation)
        weights = transitions.valid * jnp.exp(
            old.log_prob(transitions.action) - transitions.behaviour_log_prob
        )
        advantages = returns - jax.vmap(critic)(
            transitions.observation, transitions.normalised_action
        )
        columns = transitions.action[:, None], weights[:, None], advantages[:, None]
        return cls(transitions.observation, old, *columns, transitions.teacher_action)

    @classmethod
    def from_q_values(
        cls,
        actor: Actor,
        critic: CriticNetwork,
        transitions: Transition,
        action_count: int,
        key: PRNGKeyArray,
    ) -> Self:
        """Score `action_count` new samples of pi_k, or all discrete actions, by centred Q."""

        def score_state(step: Transition, key: PRNGKeyArray) -> Any:
            old = actor(step.observation)
            actions, weights = old.quadrature(key, action_count)
            values = critic.compute_q_values(step.observation, old.squash(actions))
            # One action has no others to be compared with, so the mode is its baseline.
            if len(values) == 1:
                advantages = values - critic(step.observation, old.squash(old.mode()))
            else:
                advantages = values - (weights * values).sum()
            return cls(
                step.observation,
                old,
                actions,
                step.valid * weights,
                advantages,
                step.teacher_action,
            )

        return jax.vmap(score_state)(
            transitions, jax.random.split(key, get_batch_size(transitions))
        )


class Surrogate(eqx.Module):
    """Estimates a candidate's gain over pi_k, by likelihood ratios on k actions in n states."""

    batch: AdvantageBatch
    critic: CriticNetwork
    gamma: Number
    temperature: Number = 0.0
    pace: Number = 1.0
    """The schedule's factor on learning rates."""
    advantage_mean: Number = 0.0
    advantage_std: Number = 1.0
    """It divides both the advantages and the entropy bonus, so it moves no optimum."""
    needs_shuffle: bool = eqx.field(static=True, default=False)
    """Whether neighbouring states are correlated, so that minibatches must be shuffled."""

    @property
    def old(self) -> Distribution:
        """The distributions of the current policy, pi_k."""
        return self.batch.old

    @property
    def advantages(self) -> Float[Array, "n k"]:
        """The advantages of the scored actions; standardised if the greedy step asks for it."""
        return (self.batch.advantages - self.advantage_mean) / self.advantage_std

    @property
    def legal_mask(self) -> Bool[Array, "n k"]:
        """Which scored actions are legal. The others have no weight, and untrained values."""

        def check_actions(actions: Array) -> Array:
            return jnp.broadcast_to(self.old.is_legal(actions), len(actions))

        return jax.vmap(check_actions, 1, 1)(self.batch.actions)

    def with_batch(self, batch: AdvantageBatch) -> Self:
        """Return this surrogate on the states of `batch`, such as a minibatch."""
        return dataclasses.replace(self, batch=batch)

    def standardise_advantages(self) -> Self:
        """Return this surrogate with advantages of mean 0 and standard deviation 1."""
        mean = self.mean(self.batch.advantages)
        std = jnp.sqrt(self.mean((self.batch.advantages - mean) ** 2))
        # If all samples are one action, an unbounded entropy gradient would stall Adam for good.
        std = jnp.maximum(std, self.temperature / 100)
        return dataclasses.replace(self, advantage_mean=mean, advantage_std=std + 1e-8)

    def policy(self, actor: Actor) -> Distribution:
        """Compute a candidate's distributions in the n states.

        Args:
            actor: The candidate's weights.
        """
        return jax.vmap(actor, axis_name=BATCH_AXIS)(unroll_memory(actor, self.batch.features))

    def mean(self, values: Float[Array, "n k"]) -> Scalar:
        """Take the expectation over the states and the actions of pi_k.

        Args:
            values: One value per state and scored action.
        """
        return compute_weighted_mean(values.ravel(), self.batch.weights.ravel())

    def log_probs(self, policy: Distribution, actions: Array) -> Float[Array, "n k"]:
        """Compute the log-probabilities of (n, k) `actions` under the n distributions `policy`."""
        return jax.vmap(policy.log_prob, 1, 1)(actions)

    def ratios(self, new: Distribution) -> Float[Array, "n k"]:
        """Compute pi / pi_k at each scored action.

        Args:
            new: The candidate policy's distributions, from `policy`.
        """
        actions = self.batch.actions
        log_ratios = self.log_probs(new, actions) - self.log_probs(self.old, actions)
        return jnp.exp(jnp.minimum(log_ratios, 20))

    def gains(self, new: Distribution) -> Float[Array, "n k"]:
        """Compute each scored action's gain: ratio times advantage, or the pathwise estimate.

        Args:
            new: The candidate policy's distributions, from `policy`.
        """
        return self.ratios(new) * self.advantages

    def bonus(self, new: Distribution) -> Scalar:
        """Compute the change in the mean entropy bonus.

        Args:
            new: The candidate policy's distributions, from `policy`.
        """
        return self.temperature / self.advantage_std * (new.entropy() - self.old.entropy()).mean()

    def gain(self, new: Distribution) -> Scalar:
        """Compute E_pi A plus the change in the entropy bonus.

        Args:
            new: The candidate policy's distributions, from `policy`.
        """
        return self.mean(self.gains(new)) + self.bonus(new)

    def compute_gain_and_gradient(self, actor: Actor) -> tuple[Scalar, Actor]:
        """Compute the gain of `actor`, and its gradient in the weights."""
        return jax.value_and_grad(lambda actor: self.gain(self.policy(actor)))(actor)

    def kl(self, new: Distribution) -> Scalar:
        """Compute the mean of KL(pi_k || pi).

        Args:
            new: The candidate policy's distributions, from `policy`.
        """
        return self.old.kl(new).mean()

    @property
    def soft_advantages(self) -> Float[Array, "n k"]:
        """The advantages with each action's entropy term: the gain's derivative in pi(a | s)."""
        centred_surprisal = (
            -self.log_probs(self.old, self.batch.actions) - self.old.entropy()[:, None]
        )
        return self.advantages + self.temperature / self.advantage_std * centred_surprisal

    def get_greedy_actions(self) -> tuple[Array, Float[Array, "n k"]]:
        """Return the greedy policy over the scored actions, as (n, k) actions and weights."""
        advantages, weights = self.soft_advantages, self.batch.weights
        if advantages.shape[1] == 1:
            return self.batch.actions, weights * (advantages > 0)
        best = jax.nn.one_hot(
            jnp.where(self.legal_mask, advantages, -jnp.inf).argmax(1), advantages.shape[1]
        )
        return self.batch.actions, best * weights.sum(1, keepdims=True)


class Pathwise(Surrogate):
    """Estimates the same gain by the reparameterisation trick, differentiating through Q."""

    def _compute_values(self, new: Distribution) -> Float[Array, "n k"]:
        def score_state(features: PyTree[Array], old: Any, new: Any, actions: Array) -> Array:
            return self.critic.compute_q_values(
                features, new.squash(new.transform_noise(old.get_noise(actions)))
            )

        return jax.vmap(score_state)(self.batch.features, self.old, new, self.batch.actions)

    def gains(self, new: Distribution) -> Float[Array, "n k"]:
        # The scores of pi_k have no gradient, so XLA drops them when only gradients are used.
        return (
            self.advantages
            + (self._compute_values(new) - self._compute_values(self.old)) / self.advantage_std
        )

    def get_greedy_actions(self) -> tuple[Array, Float[Array, "n k"]]:
        """Move the actions along their soft value's gradient, by under one standard deviation."""

        batch, old = self.batch, self.old
        assert isinstance(old, Normal)

        def compute_soft_value(actions: Array) -> Scalar:
            values = jax.vmap(self.critic.compute_q_values)(batch.features, old.squash(actions))
            return (values - self.temperature * self.log_probs(old, actions)).sum()

        scale = jnp.exp(old.log_scale)[:, None]
        gradient = scale * jax.grad(compute_soft_value)(batch.actions)
        gradient_norm = jnp.linalg.norm(gradient, axis=-1, keepdims=True)
        displacement = scale * gradient / (gradient_norm + gradient_norm.mean() + 1e-12)
        return batch.actions + displacement, batch.weights
