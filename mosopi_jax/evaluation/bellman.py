"""The terms of the Bellman operator T_pi, from which return estimators are built."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree, Scalar

from mosopi_jax.data.experience import Transition
from mosopi_jax.models.critics import CriticNetwork
from mosopi_jax.models.losses import C51
from mosopi_jax.models.policies import Actor
from mosopi_jax.numerics import Number
from mosopi_jax.numerics.statistics import compute_weighted_mean
from mosopi_jax.numerics.trees import merge_leading_axes


class Targets(eqx.Module):
    """Transitions, and the regression target of each."""

    steps: Transition
    returns: Float[Array, " n"]
    probs: Float[Array, "n bins"] | None = None
    """The distribution of each return, if the critic's loss needs it."""


class Bellman(eqx.Module):
    """A policy, and the critic to bootstrap from. Transitions have leading axes (time, n)."""

    actor: Actor
    critic: CriticNetwork
    gamma: Number
    temperature: Number = 0.0
    target_entropy: Number = 0.0

    def compute_entropy_bonus(self, entropy: Array) -> Array:
        """Compute temperature (`entropy` - target entropy)."""
        return self.temperature * (entropy - self.target_entropy)

    def get_discount(self, terminated: Bool[Array, "*batch"]) -> Float[Array, "*batch"]:
        """Return gamma, or zero where `terminated`."""
        return jnp.where(terminated, 0, self.gamma)

    def compute_td_targets(self, steps: Transition, key: PRNGKeyArray) -> tuple[Array, Array]:
        """Compute r + gamma (v(s') + entropy bonus), and v(s'), for `steps`. `key` samples a'."""

        def evaluate_step(features: PyTree[Array], key: PRNGKeyArray) -> tuple[Array, Array]:
            policy = self.actor(features)
            return self.critic.compute_state_value(features, policy, key), policy.entropy()

        keys = jax.random.split(key, steps.reward.size)
        outputs = jax.vmap(evaluate_step)(merge_leading_axes(steps.next_observation), keys)
        value, entropy = (leaf.reshape(steps.reward.shape) for leaf in outputs)
        return steps.reward + self.get_discount(steps.terminated) * (
            value + self.compute_entropy_bonus(entropy)
        ), value

    def compute_target_distribution(
        self, step: Transition, offset: Scalar, discount: Scalar, key: PRNGKeyArray
    ) -> tuple[Scalar, Float[Array, " bins"]]:
        """Compute the mean and the projection of `offset + discount (r + gamma Z(s'))`, for C51.

        Args:
            step: One transition, whose next state is bootstrapped from.
            offset: The discounted rewards before `step`.
            discount: The discount on `step`'s reward.
            key: Samples a'.
        """
        loss = self.critic.loss
        assert isinstance(loss, C51)
        policy = self.actor(step.next_observation)
        probs = self.critic.compute_state_probs(step.next_observation, policy, key)
        next_discount = discount * self.get_discount(step.terminated)
        offset += discount * step.reward + next_discount * self.compute_entropy_bonus(
            policy.entropy()
        )
        mean = offset + next_discount * (probs * loss.support).sum()
        return mean, loss.project(probs, offset, next_discount)

    def compute_residual(self, steps: Transition, key: PRNGKeyArray) -> Scalar:
        """Compute the root mean square of T_pi v - v, sampled at `steps` with `key`."""
        returns, _ = self.compute_td_targets(steps, key)
        errors = returns - self.compute_values_and_ratios(steps)[0]
        return jnp.sqrt(compute_weighted_mean(errors.ravel() ** 2, steps.valid.ravel()))

    def compute_values_and_ratios(self, steps: Transition) -> tuple[Array, Array]:
        """Compute Q(s, a) and pi/mu for the actions of `steps`."""

        def evaluate_step(step: Transition) -> tuple[Array, Array]:
            log_ratio = self.actor(step.observation).log_prob(step.action) - step.behaviour_log_prob
            return self.critic(step.observation, step.normalised_action), jnp.exp(log_ratio)

        value, ratio = jax.vmap(evaluate_step)(merge_leading_axes(steps))
        return value.reshape(steps.reward.shape), ratio.reshape(steps.reward.shape)
