"""Softened greedy steps. Each finds a `pi'` with `T_pi' v >= T_pi v` in every state."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import rel_entr
from jaxtyping import Array, Float, Int, Scalar

from mosopi_jax.exact import bellman, bounds
from mosopi_jax.exact.bellman import ActionValues, Policy, Values
from mosopi_jax.exact.tables import Table
from mosopi_jax.exact.validation import check_in_interval
from mosopi_jax.numerics import Number

_BISECTION_STEP_COUNT = 24


class Situation(eqx.Module):
    """The inputs of a greedy step at iteration `k`.

    Args:
        table: The MDP.
        gamma: Discount factor.
        policy: The current policy `pi_k`, of shape (states, actions).
        q: The one-step lookahead on the current values `v_k`, of shape (states, actions).
        iteration: The iteration index `k`, counted from 0.
    """

    table: Table
    gamma: Number
    policy: Policy
    q: ActionValues
    iteration: Int[Array, ""]


class Greedy(eqx.Module):
    """Base class of policy improvement steps. A subclass must implement `improve`."""

    @abc.abstractmethod
    def improve(self, at: Situation) -> Policy:
        """Return the next policy `pi'`, of shape (states, actions).

        Args:
            at: The current policy, its action values and the MDP.
        """

    def entropy_weight(self, iteration: Number) -> Number:
        """Return the temperature of the entropy bonus that policy evaluation adds; 0 by default.

        Args:
            iteration: The iteration index, counted from 0.
        """
        return 0.0

    def optimal_backup(self, q: ActionValues) -> Values:
        """Apply the optimality operator whose fixed point this step targets; `max_a q` by default.

        `solve` tests convergence with this operator's residual.

        Args:
            q: The one-step lookahead on the current values, of shape (states, actions).
        """
        return q.max(-1)


def _get_max_step_size(q: ActionValues) -> float:
    return float(jnp.finfo(q.dtype).max) ** 0.5


def _floor_probabilities(policy: Policy) -> Policy:
    """Keep probabilities positive: a multiplicative update cannot recover from underflow to 0."""
    return jnp.maximum(policy, jnp.finfo(policy.dtype).eps)


def _apply_exponentiated_update(at: Situation, step_size: Number) -> Policy:
    """Normalise `pi exp(step_size q)`, which maximises `E_pi' q - KL(pi' | pi) / step_size`."""
    step_size = jnp.minimum(step_size, _get_max_step_size(at.q))
    log_policy = jnp.log(_floor_probabilities(at.policy))
    return jax.nn.softmax(log_policy + step_size * bellman.subtract_max(at.q))


def _mix_policies(policy: Policy, other_policy: Policy, rate: Number) -> Policy:
    return (1 - rate) * policy + rate * other_policy


class Hard(Greedy):
    """The greedy or epsilon-greedy step.

    It improves on any epsilon-soft policy, and converges to the best of them.

    Args:
        epsilon: Probability of a uniform random action, in [0, 1].
    """

    epsilon: Number = 0.0

    def __check_init__(self) -> None:
        check_in_interval("epsilon", self.epsilon, at_least=0, at_most=1)

    def _compute_policy(self, q: ActionValues) -> Policy:
        return _mix_policies(bellman.greedy_policy(q), jnp.ones_like(q) / q.shape[-1], self.epsilon)

    def improve(self, at: Situation) -> Policy:
        return self._compute_policy(at.q)

    def optimal_backup(self, q: ActionValues) -> Values:
        return bellman.compute_state_values(self._compute_policy(q), q)


class Mixture(Greedy):
    """CPI's step at a fixed rate: `(1 - rate) pi + rate greedy`.

    Args:
        rate: Mixture weight of the greedy policy, in [0, 1].
    """

    rate: Number = 0.5

    def __check_init__(self) -> None:
        check_in_interval("rate", self.rate, at_least=0, at_most=1)

    def improve(self, at: Situation) -> Policy:
        return _mix_policies(at.policy, bellman.greedy_policy(at.q), self.rate)


class SafeMixture(Greedy):
    """CPI's step at `bounds.safe_rate`. It converges slowly: the rate decays with the advantage."""

    def improve(self, at: Situation) -> Policy:
        greedy_policy = bellman.greedy_policy(at.q)
        advantage, max_advantage = bounds.policy_advantage(
            at.table, at.policy, greedy_policy, at.gamma, at.q
        )
        rate = bounds.safe_rate(advantage, max_advantage, at.gamma)
        return _mix_policies(at.policy, greedy_policy, rate)


class Entropy(Greedy):
    """SAC's step, `softmax(q / temperature)`, which also adds an entropy bonus to the evaluation.

    Args:
        temperature: Initial coefficient of the entropy bonus; positive.
        decay: Factor that multiplies `temperature` at each iteration, in (0, 1]. At 1 the step
            converges to the regularised optimum, and below 1 to the unregularised one.
    """

    temperature: Number = 0.1
    decay: Number = 1.0

    def __check_init__(self) -> None:
        check_in_interval("temperature", self.temperature, above=0)
        check_in_interval("decay", self.decay, above=0, at_most=1)

    def entropy_weight(self, iteration: Number) -> Number:
        return self.temperature * self.decay**iteration

    def improve(self, at: Situation) -> Policy:
        return bellman.compute_soft_greedy_policy(at.q, self.entropy_weight(at.iteration))

    def optimal_backup(self, q: ActionValues) -> Values:
        final_temperature = jnp.where(self.decay < 1, 0, self.temperature)
        policy = bellman.compute_soft_greedy_policy(q, final_temperature)
        return bellman.compute_state_values(policy, q, final_temperature)


class KLPenalty(Greedy):
    """The maximiser of `E_pi' q - weight KL(pi' | pi)`.

    Args:
        weight: Initial coefficient of the KL penalty; positive.
        decay: Factor that multiplies `weight` at each iteration, in (0, 1].
    """

    weight: Number = 1.0
    decay: Number = 1.0

    def __check_init__(self) -> None:
        check_in_interval("weight", self.weight, above=0)
        check_in_interval("decay", self.decay, above=0, at_most=1)

    def improve(self, at: Situation) -> Policy:
        return _apply_exponentiated_update(at, 1 / (self.weight * self.decay**at.iteration))


class TrustRegion(Greedy):
    """TRPO's step: maximise `E_pi' q` subject to `KL(pi' | pi) <= max_kl`.

    The objective and the constraint are both uniform means over states.

    Args:
        max_kl: Upper bound on the mean KL divergence of a step; positive.
    """

    max_kl: Number = 0.01

    def __check_init__(self) -> None:
        check_in_interval("max_kl", self.max_kl, above=0)

    def improve(self, at: Situation) -> Policy:
        # By duality the solution is a KL-penalised step. Its KL increases with the step size, so
        # bisect on the log step size.
        def bisect_bracket(_: int, bracket: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
            low, high = bracket
            midpoint = (low + high) / 2
            new_policy = _apply_exponentiated_update(at, jnp.exp(midpoint))
            kl = rel_entr(new_policy, _floor_probabilities(at.policy)).sum(-1).mean()
            is_feasible = kl <= self.max_kl
            return jnp.where(is_feasible, midpoint, low), jnp.where(is_feasible, high, midpoint)

        max_log_step_size = jnp.log(_get_max_step_size(at.q))
        log_step_size, _ = jax.lax.fori_loop(
            0, _BISECTION_STEP_COUNT, bisect_bracket, (-max_log_step_size, max_log_step_size)
        )
        return _apply_exponentiated_update(at, jnp.exp(log_step_size))


class Kronecker(Greedy):
    """ACKTR's step: the natural gradient, scaled by a quadratic model of the KL divergence.

    Tabular logits need no Kronecker factors: `F^-1 g` is the advantage, and `g F^-1 g` is the
    advantage's variance under `pi`, averaged over states.

    Args:
        max_kl: Mean KL divergence of a step under the quadratic model; positive.
    """

    max_kl: Number = 0.002

    def __check_init__(self) -> None:
        check_in_interval("max_kl", self.max_kl, above=0)

    def improve(self, at: Situation) -> Policy:
        policy, q = _floor_probabilities(at.policy), bellman.subtract_max(at.q)
        advantage = q - bellman.compute_state_values(policy, q)[:, None]
        curvature = bellman.compute_state_values(policy, advantage**2).mean()
        return _apply_exponentiated_update(at, jnp.sqrt(2 * self.max_kl / curvature))


class Clip(Greedy):
    """PPO's step: maximise `E_pi' q` subject to `|pi' / pi - 1| <= epsilon` for every action.

    Args:
        epsilon: Clip range of the probability ratio, in (0, 1].
    """

    epsilon: Number = 0.2

    def __check_init__(self) -> None:
        check_in_interval("epsilon", self.epsilon, above=0, at_most=1)

    def improve(self, at: Situation) -> Policy:
        # Remove a fraction `epsilon` of every action's probability, then reassign that mass in
        # descending order of `q`, up to each action's maximum ratio.
        order = jnp.argsort(-at.q)
        sorted_policy = jnp.take_along_axis(_floor_probabilities(at.policy), order, -1)
        preceding_mass = sorted_policy.cumsum(-1) - sorted_policy
        reassigned_mass = jnp.clip(1 - 2 * preceding_mass, 0, 2 * sorted_policy)
        new_policy = _mix_policies(sorted_policy, reassigned_mass, self.epsilon)
        new_policy = new_policy / new_policy.sum(-1, keepdims=True)
        return jnp.take_along_axis(new_policy, order.argsort(), -1)


def _project_simplex(points: Float[Array, "states actions"]) -> Policy:
    """Project each row onto the simplex: shift it until its positive part sums to 1."""
    partial_sums = jnp.sort(points, descending=True).cumsum(-1)
    threshold = ((partial_sums - 1) / jnp.arange(1, points.shape[-1] + 1)).max(-1, keepdims=True)
    return jnp.maximum(points - threshold, 0)


class Gradient(Greedy):
    """Projected gradient ascent on each state's `E_pi q`, parameterised by the probabilities.

    Args:
        step_size: Initial step size; positive.
        decay: Factor that divides `step_size` at each iteration, in (0, 1].
    """

    step_size: Number = 1.0
    decay: Number = 1.0

    def __check_init__(self) -> None:
        check_in_interval("step_size", self.step_size, above=0)
        check_in_interval("decay", self.decay, above=0, at_most=1)

    def improve(self, at: Situation) -> Policy:
        step_size = jnp.minimum(self.step_size / self.decay**at.iteration, _get_max_step_size(at.q))
        return _project_simplex(at.policy + step_size * bellman.subtract_max(at.q))


# A fixed hyperparameter in reward units suits one MDP and stalls on another, so these decay.
GREEDY: dict[str, Greedy] = {
    "hard": Hard(),
    "mixture": Mixture(),
    "safe_mixture": SafeMixture(),
    "entropy": Entropy(decay=0.9),
    "kl_penalty": KLPenalty(decay=0.9),
    "trust_region": TrustRegion(),
    "kronecker": Kronecker(),
    "clip": Clip(),
    "gradient": Gradient(decay=0.9),
}
"""The greedy steps by name, each configured to converge to the unregularised optimum."""
