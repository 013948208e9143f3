"""Return estimators: how a step's regression target is computed from the steps after it."""

import abc
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from mosopi_jax.data.experience import Experience
from mosopi_jax.data.sequences import sample_with_memory
from mosopi_jax.evaluation.bellman import Bellman, Targets
from mosopi_jax.numerics import Number
from mosopi_jax.numerics.returns import compute_trace_returns
from mosopi_jax.numerics.trees import index_tree, merge_leading_axes
from mosopi_jax.part import Part, fraction_field, size


class Estimator(Part):
    """Base class of return estimators."""

    needs_rollout: ClassVar[bool] = False
    needs_density: ClassVar[bool] = False
    """Whether it weights by pi/mu."""
    gives_distribution: ClassVar[bool] = False
    """Whether it fills `Targets.probs` for a loss that needs it."""

    @property
    def lookahead(self) -> int:
        """The steps after a step that its target reads. Only recurrent replay needs to know."""
        return 0

    def compute_targets(
        self, bellman: Bellman, experience: Experience, key: PRNGKeyArray
    ) -> Targets:
        """Return `targets`; with a recurrent network, on sequences with current hidden states."""
        if not experience.is_recurrent:
            return self.targets(bellman, experience, key)
        sequence_key, target_key = jax.random.split(key)
        return sample_with_memory(
            lambda sequences: self.targets(bellman, sequences, target_key),
            (bellman.actor, bellman.critic),
            experience,
            experience.sample_sizes and experience.sample_sizes[1],
            self.lookahead,
            sequence_key,
        )

    @abc.abstractmethod
    def targets(self, bellman: Bellman, experience: Experience, key: PRNGKeyArray) -> Targets:
        """Sample transitions, and compute their regression targets.

        Args:
            bellman: The policy, and the target network to bootstrap from.
            experience: The data to sample.
            key: A random key for this call.
        """


def _compute_n_step_targets(
    n: int, bellman: Bellman, experience: Experience, key: PRNGKeyArray
) -> Targets:
    sequence_key, action_key = jax.random.split(key)
    sequences = experience.sample_sequences(n, sequence_key)
    steps = sequences.steps
    alive_mask = jnp.cumprod(sequences.continuation_mask, axis=0)
    # Only a sequence's last step evaluates the networks, so any n costs as much as one.
    last_index = alive_mask.sum(0)
    next_entropy_bonus = bellman.gamma * bellman.compute_entropy_bonus(
        -jnp.roll(steps.behaviour_log_prob, -1, axis=0)
    )
    soft_rewards = jnp.where(alive_mask, steps.reward + next_entropy_bonus, 0)
    offset = (bellman.gamma ** jnp.arange(n)[:, None] * soft_rewards).sum(0)
    last_step, discount = sequences.get_step(last_index), bellman.gamma**last_index
    if bellman.critic.loss.needs_distribution:
        keys = jax.random.split(action_key, len(offset))
        returns, probs = jax.vmap(bellman.compute_target_distribution)(
            last_step, offset, discount, keys
        )
        return Targets(sequences.get_step(0), returns, probs)
    bootstrap_target, _ = bellman.compute_td_targets(index_tree(last_step, None), action_key)
    return Targets(sequences.get_step(0), offset + discount * bootstrap_target[0])


class OneStep(Estimator):
    """r + gamma E_pi Q(s', a'): one application of T_pi, whatever policy gathered the data."""

    gives_distribution: ClassVar[bool] = True

    def targets(self, bellman: Bellman, experience: Experience, key: PRNGKeyArray) -> Targets:
        return _compute_n_step_targets(1, bellman, experience, key)


class _SequenceEstimator(Estimator):
    n: int = size(3, "Steps in an n-step return.")

    @property
    def lookahead(self) -> int:
        return self.n - 1


class NStep(_SequenceEstimator):
    """n rewards and then the critic's value, with no off-policy correction."""

    gives_distribution: ClassVar[bool] = True

    def targets(self, bellman: Bellman, experience: Experience, key: PRNGKeyArray) -> Targets:
        return _compute_n_step_targets(self.n, bellman, experience, key)


class _OffPolicyEstimator(_SequenceEstimator):
    needs_density: ClassVar[bool] = True

    @abc.abstractmethod
    def compute_trace(self, ratio: Array) -> Array: ...

    def targets(self, bellman: Bellman, experience: Experience, key: PRNGKeyArray) -> Targets:
        sequence_key, action_key = jax.random.split(key)
        sequences = experience.sample_sequences(self.n, sequence_key)
        td_targets, _ = bellman.compute_td_targets(sequences.steps, action_key)
        next_steps = index_tree(sequences.steps, slice(1, None) if self.n > 1 else slice(None))
        value, ratio = (
            jnp.resize(leaf, td_targets.shape)
            for leaf in bellman.compute_values_and_ratios(next_steps)
        )
        trace = jnp.where(sequences.continuation_mask, bellman.gamma * self.compute_trace(ratio), 0)
        return Targets(sequences.get_step(0), compute_trace_returns(td_targets, value, trace)[0])


class ImportanceSampling(_OffPolicyEstimator):
    """n-step returns weighted by pi/mu: unbiased for T_pi^n, with a variance that grows in n."""

    def compute_trace(self, ratio: Array) -> Array:
        return ratio


class Retrace(_OffPolicyEstimator):
    """Traces lambda min(1, pi/mu), whose fixed point is Q_pi (Munos et al., 2016)."""

    lam: float = fraction_field(1.0, "Retrace lambda: the decay of the trace.")

    def compute_trace(self, ratio: Array) -> Array:
        return self.lam * jnp.minimum(ratio, 1)


def _compute_lambda_targets(
    lam: Number, bellman: Bellman, experience: Experience, key: PRNGKeyArray
) -> Targets:
    sequences = experience.get_trajectories()
    td_targets, value = bellman.compute_td_targets(sequences.steps, key)
    returns = compute_trace_returns(
        td_targets, value, bellman.gamma * lam * sequences.continuation_mask
    )
    return merge_leading_axes(Targets(sequences.steps, returns))


class TDLambda(Estimator):
    """The lambda-return. Minus V(s), it is GAE: sum_j (gamma lambda)^j delta_{t+j}."""

    lam: float = fraction_field(0.95, "GAE lambda: the decay of the trace.")

    needs_rollout: ClassVar[bool] = True

    def targets(self, bellman: Bellman, experience: Experience, key: PRNGKeyArray) -> Targets:
        return _compute_lambda_targets(self.lam, bellman, experience, key)


class MonteCarlo(Estimator):
    """All rewards to the episode's end; it bootstraps only at a truncation or the rollout's end."""

    needs_rollout: ClassVar[bool] = True

    def targets(self, bellman: Bellman, experience: Experience, key: PRNGKeyArray) -> Targets:
        return _compute_lambda_targets(1.0, bellman, experience, key)
