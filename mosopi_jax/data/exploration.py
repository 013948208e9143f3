"""How the behaviour policy mu, which collects data, differs from the policy."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Scalar

from mosopi_jax.models.distributions import Distribution, sample_with_uniform
from mosopi_jax.numerics import Number
from mosopi_jax.part import Part, fraction_field, number, size


class Exploration(Part):
    """Base class: mu = (1 - uniform_share) behaviour + uniform_share uniform. log mu is stored."""

    has_density: ClassVar[bool] = True
    """Whether the stored log mu is conditional on the past, as importance weights need."""

    def init_state(self) -> PyTree[Array]:
        """Return the arrays that `sample_action` keeps for one environment; None by default."""
        return None

    def sample_action(
        self,
        policy: Distribution,
        last_noise: Float[Array, " size"],
        state: PyTree[Array],
        uniform_probability: Number,
        keys: tuple[PRNGKeyArray, PRNGKeyArray],
    ) -> tuple[Array, Scalar, PyTree[Array]]:
        """Return one environment's action, its log mu, and the next state.

        Args:
            policy: The policy's distribution in the environment's state.
            last_noise: `get_noise` of this environment's previous action.
            state: From `init_state`, or from the previous call.
            uniform_probability: From `uniform_share`, or 1 during the warm-up.
            keys: Two random keys for this call.
        """
        behaviour = self.behaviour(policy, last_noise)
        return *sample_with_uniform(behaviour, uniform_probability, *keys), state

    def behaviour(self, policy: Distribution, last_noise: Float[Array, " size"]) -> Distribution:
        """Return the distribution to sample in one state.

        Args:
            policy: The policy's distribution in that state.
            last_noise: `get_noise` of this environment's previous action.
        """
        return policy

    def uniform_share(self, progress: Scalar) -> Number:
        """Return the probability of a uniformly random action.

        Args:
            progress: The completed fraction of the schedule, from 0 to 1.
        """
        return 0.0


class OnPolicy(Exploration):
    """Samples the policy itself."""


class EpsilonGreedy(Exploration):
    """A uniformly random action, with a probability that decays linearly from 1.

    Args:
        epsilon: The final probability.
        anneal: The fraction of the run over which it decays.
    """

    epsilon: float = fraction_field(
        0.05, "Final exploration rate: the probability of a random action."
    )
    anneal: float = number(
        0.2,
        "Exploration fraction: the part of the run over which epsilon decays.",
        above=0,
        at_most=1,
    )

    def uniform_share(self, progress: Scalar) -> Number:
        return self.epsilon + (1 - self.epsilon) * jnp.maximum(1 - progress / self.anneal, 0)


class Correlated(Exploration):
    """The policy's noise as an AR(1) process in time. A discrete action is repeated instead.

    Args:
        correlation: Autocorrelation of successive noise samples.
    """

    correlation: float = number(
        0.5, "Autocorrelation of successive noise samples.", at_least=0, below=1
    )

    def behaviour(self, policy: Distribution, last_noise: Float[Array, " size"]) -> Distribution:
        return policy.condition_on_noise(last_noise, self.correlation)


class Repeated(Exploration):
    """Holds the policy's noise for k steps, with P(k) proportional to k^-exponent.

    A discrete action is held instead (Dabney et al., 2021). The stored log mu is the marginal one.

    Args:
        exponent: Of the zeta distribution of durations.
        max_steps: The longest duration.
    """

    exponent: float = number(2.0, "Exponent of the zeta distribution of durations.", at_least=0)
    max_steps: int = size(16, "Maximum number of steps for which the noise is held.")

    has_density: ClassVar[bool] = False

    def init_state(self) -> Int[Array, ""]:
        return jnp.zeros((), int)

    def sample_action(
        self,
        policy: Distribution,
        last_noise: Float[Array, " size"],
        state: Int[Array, ""],
        uniform_probability: Number,
        keys: tuple[PRNGKeyArray, PRNGKeyArray],
    ) -> tuple[Array, Scalar, Int[Array, ""]]:
        # `state` counts the remaining repeats. The warm-up's uniform actions are not held.
        action, log_prob, _ = super().sample_action(
            policy, last_noise, None, uniform_probability, keys
        )
        logits = -self.exponent * jnp.log(jnp.arange(1, self.max_steps + 1))
        repeat_count = jax.random.categorical(jax.random.fold_in(keys[0], 1), logits)
        held_action = policy.transform_noise(last_noise)
        is_held = (state > 0) & policy.is_legal(held_action)
        return (
            jnp.where(is_held, held_action, action),
            jnp.where(is_held, policy.log_prob(held_action), log_prob),
            jnp.where(is_held, state - 1, repeat_count * (uniform_probability < 1)),
        )
