"""Performance bounds of approximate and conservative policy iteration. Norms are sup norms."""

import jax.numpy as jnp
from jaxtyping import Array, Scalar

from mosopi_jax.exact import bellman
from mosopi_jax.exact.bellman import ActionValues, Policy, Values
from mosopi_jax.exact.tables import Table
from mosopi_jax.exact.validation import check_in_interval, check_shape
from mosopi_jax.numerics import Number
from mosopi_jax.numerics.safe_rate import compute_safe_rate


def greedy_loss(error: Number, gamma: Number) -> Array:
    """Bound `|v_pi - v*|` for a `pi` that is greedy on `v`: `2 gamma error / (1 - gamma)`.

    Args:
        error: Upper bound on `|v - v*|`.
        gamma: Discount factor, in [0, 1).
    """
    check_in_interval("error", error, allow_infinity=True, at_least=0)
    return step_loss(error, 0.0, gamma)


def step_loss(evaluation_error: Number, greedy_error: Number, gamma: Number) -> Array:
    """Bound the decrease of any state's value in one step of approximate policy iteration.

    The bound is `(greedy_error + 2 gamma evaluation_error) / (1 - gamma)`.

    Args:
        evaluation_error: Upper bound on `|v_k - v_{pi_k}|`.
        greedy_error: Upper bound on `|T_{pi_{k+1}} v_k - T v_k|`.
        gamma: Discount factor, in [0, 1).
    """
    check_in_interval("evaluation_error", evaluation_error, allow_infinity=True, at_least=0)
    check_in_interval("greedy_error", greedy_error, allow_infinity=True, at_least=0)
    check_in_interval("gamma", gamma, at_least=0, below=1)
    return jnp.divide(greedy_error + 2 * gamma * evaluation_error, 1 - gamma)


def limit_loss(evaluation_error: Number, greedy_error: Number, gamma: Number) -> Array:
    """Bound the asymptotic loss `limsup |v_{pi_k} - v*|`: `step_loss / (1 - gamma)`.

    Args:
        evaluation_error: Upper bound on `|v_k - v_{pi_k}|`, for every `k`.
        greedy_error: Upper bound on `|T_{pi_{k+1}} v_k - T v_k|`, for every `k`.
        gamma: Discount factor, in [0, 1).
    """
    return step_loss(evaluation_error, greedy_error, gamma) / (1 - gamma)


def _compute_expected_advantages(policy: Policy, candidate: Policy, q: ActionValues) -> Values:
    """Compute `E_{a~pi'} A(s, a)` for each state, where `A` is `q` centred under `pi`."""
    return ((candidate - policy) * q).sum(-1)


def performance_difference(
    table: Table, policy: Policy, candidate: Policy, gamma: Number
) -> Scalar:
    """Compute `E_{s~rho_pi', a~pi'} A_pi / (1 - gamma)`, which equals `eta(pi') - eta(pi)`.

    Args:
        table: The MDP.
        policy: The current policy `pi`, of shape (states, actions).
        candidate: The new policy `pi'`, of the same shape.
        gamma: Discount factor, in [0, 1).
    """
    bellman.check_policy(table, candidate, "candidate")
    q = bellman.evaluate_q(table, policy, gamma)
    advantages = _compute_expected_advantages(policy, candidate, q)
    return (bellman.occupancy(table, candidate, gamma) * advantages).sum() / (1 - gamma)


def policy_advantage(
    table: Table,
    policy: Policy,
    candidate: Policy,
    gamma: Number,
    q: ActionValues | None = None,
) -> tuple[Scalar, Scalar]:
    """Compute the advantage of `candidate` over `policy`, `E_{a~pi'} A_pi(s, a)`.

    Args:
        table: The MDP.
        policy: The current policy `pi`, of shape (states, actions).
        candidate: The new policy `pi'`, of the same shape.
        gamma: Discount factor, in [0, 1).
        q: Action values to use instead of the exact `Q_pi`.

    Returns:
        The advantage's mean under `rho_pi`, and its maximum absolute value over states.
    """
    bellman.check_policy_and_gamma(table, policy, gamma)
    bellman.check_policy(table, candidate, "candidate")
    if q is None:
        q = bellman.evaluate_q(table, policy, gamma)
    else:
        check_shape("q", q, (table.n_states, table.n_actions))
    advantages = _compute_expected_advantages(policy, candidate, q)
    return (bellman.occupancy(table, policy, gamma) * advantages).sum(), abs(advantages).max()


def surrogate(table: Table, policy: Policy, candidate: Policy, gamma: Number) -> Scalar:
    """Approximate `eta(pi')` with the state occupancy of `pi`, exactly to first order at `pi`.

    Args:
        table: The MDP.
        policy: The current policy `pi`, of shape (states, actions).
        candidate: The new policy `pi'`, of the same shape.
        gamma: Discount factor, in [0, 1).
    """
    advantage, _ = policy_advantage(table, policy, candidate, gamma)
    return bellman.expected_return(table, policy, gamma) + advantage / (1 - gamma)


def mixture_gain(rate: Number, advantage: Number, largest: Number, gamma: Number) -> Array:
    """Bound from below the increase of `eta` from `pi` to the mixture `(1 - rate) pi + rate pi'`.

    Args:
        rate: Mixture weight of `pi'`, in [0, 1].
        advantage: Mean advantage of `pi'`, the first result of `policy_advantage`.
        largest: Maximum absolute advantage, the second result of `policy_advantage`.
        gamma: Discount factor, in [0, 1).
    """
    check_in_interval("rate", rate, at_least=0, at_most=1)
    check_in_interval("advantage", advantage)
    check_in_interval("largest", largest, allow_infinity=True, at_least=0)
    check_in_interval("gamma", gamma, at_least=0, below=1)
    distribution_shift_penalty = jnp.divide(2 * rate * gamma * largest, 1 - gamma * (1 - rate))
    return rate / (1 - gamma) * (advantage - distribution_shift_penalty)


def safe_rate(advantage: Number, largest: Number, gamma: Number) -> Array:
    """Compute CPI's mixture rate, `(1 - gamma) advantage / (4 gamma largest)`, clipped to [0, 1].

    It maximises `mixture_gain` with the denominator `1 - gamma (1 - rate)` relaxed to `1 - gamma`.

    Args:
        advantage: Mean advantage of `pi'`, the first result of `policy_advantage`.
        largest: Maximum absolute advantage, the second result of `policy_advantage`.
        gamma: Discount factor, in [0, 1).
    """
    check_in_interval("advantage", advantage)
    check_in_interval("largest", largest, allow_infinity=True, at_least=0)
    check_in_interval("gamma", gamma, at_least=0, below=1)
    rate = compute_safe_rate(advantage, largest, gamma)
    return jnp.where(jnp.greater(advantage, 0) & jnp.greater(largest, 0), jnp.clip(rate, 0, 1), 0)


def mixture_distance(initial: Number, rate: Number, gamma: Number, iterations: Number) -> Array:
    """Bound `|v* - v_k|` under the mixture step, for any `m`: `(1 - rate (1 - gamma))^k initial`.

    Args:
        initial: The initial distance `|v* - v_0|`.
        rate: Mixture weight of the greedy policy, in [0, 1].
        gamma: Discount factor, in [0, 1).
        iterations: The iteration count `k`.
    """
    check_in_interval("initial", initial, allow_infinity=True, at_least=0)
    check_in_interval("rate", rate, at_least=0, at_most=1)
    check_in_interval("gamma", gamma, at_least=0, below=1)
    check_in_interval("iterations", iterations, allow_infinity=True, at_least=0)
    return jnp.power(1 - rate * (1 - gamma), iterations) * initial
