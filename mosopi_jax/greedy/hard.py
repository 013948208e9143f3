"""The greedy step of value and policy iteration."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree, Scalar

from mosopi_jax.greedy.base import Ascent
from mosopi_jax.greedy.surrogate import Surrogate
from mosopi_jax.models.critics import CriticNetwork
from mosopi_jax.models.distributions import Categorical, Distribution
from mosopi_jax.models.normalisation import get_action_mask
from mosopi_jax.models.policies import Actor
from mosopi_jax.part import fraction_field, option
from mosopi_jax.spaces import Discrete, get_legal_actions


class _ArgmaxActor(Actor):
    """Epsilon-greedy on a classifier's scores, or on a snapshot of Q."""

    action_value_model: Actor | CriticNetwork
    epsilon: Scalar
    action_count: int = eqx.field(static=True)

    def __call__(self, features: PyTree[Array]) -> Distribution:
        actions = jnp.arange(self.action_count)
        if isinstance(self.action_value_model, CriticNetwork):
            action_values = self.action_value_model.compute_q_values(features, actions)
        else:
            action_values = self.action_value_model(features).log_prob(actions)
        legal_mask = get_legal_actions(Discrete(self.action_count), get_action_mask(features))
        best = actions == jnp.where(legal_mask, action_values, -jnp.inf).argmax()
        uniform_probability = 1 / jnp.sum(legal_mask, dtype=float)
        probs = (1 - self.epsilon) * best + self.epsilon * uniform_probability
        return Categorical.from_probs(probs, legal_mask)


class Hard(Ascent):
    """The action of highest Q, or with probability epsilon any action.

    The policy is a snapshot of Q, frozen through the evaluation. With `classify` it is instead a
    network of its own, fitted by cost-sensitive classification (Scherrer et al., 2015).

    Args:
        epsilon: The policy's own probability of a uniformly random action.
        classify: Whether to train a policy network; if not, `Ascent`'s fields are unused.
    """

    epsilon: float = fraction_field(0.0, "Epsilon-greedy probability of the target policy itself.")
    classify: bool = option(
        False, "Fit a policy network by classification; otherwise act by the argmax of Q."
    )

    needs_all_actions: ClassVar[bool] = True

    def objective(self, surrogate: Surrogate, new: Distribution) -> Scalar:
        """A convex bound on the value lost by ranking an action above the best one."""
        advantages = jnp.where(surrogate.legal_mask, surrogate.advantages, -jnp.inf)
        action_values = surrogate.log_probs(new, surrogate.batch.actions)
        best = jnp.take_along_axis(action_values, advantages.argmax(1, keepdims=True), axis=1)
        costs = jnp.where(surrogate.legal_mask, advantages.max(1, keepdims=True) - advantages, 0)
        return -(costs * jax.nn.softplus(action_values - best)).sum(1).mean()

    def wrap_actor(self, actor: Actor, critic: CriticNetwork) -> Actor:
        action_count = critic.heads.bias.shape[-1] // critic.loss.outputs
        model = actor if self.classify else jax.tree.map(jnp.copy, critic)
        return _ArgmaxActor(model, jnp.array(self.epsilon, float), action_count)

    @property
    def acts_with_critic(self) -> bool:
        return not self.classify

    def init(self, actor: Any) -> Any:
        return super().init(actor.action_value_model) if self.classify else None

    def improve(
        self, actor: Any, state: Any, surrogate: Surrogate, key: PRNGKeyArray
    ) -> tuple[Actor, Any]:
        model: Actor | CriticNetwork = surrogate.critic
        if self.classify:
            model, state = super().improve(actor.action_value_model, state, surrogate, key)
        return dataclasses.replace(
            actor, action_value_model=model, epsilon=jnp.array(self.epsilon, float)
        ), state
