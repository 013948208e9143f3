"""Bellman operators of a tabular MDP, and their fixed points."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from jaxtyping import Array, Float, Scalar

from mosopi_jax.errors import InputError
from mosopi_jax.exact.tables import Table
from mosopi_jax.exact.validation import (
    check_distributions,
    check_in_interval,
    check_instance,
    check_scalar,
    check_shape,
    get_shape,
)
from mosopi_jax.numerics import Number

Values = Float[Array, " states"]
ActionValues = Float[Array, "states actions"]
Policy = Float[Array, "states actions"]
"""Action probabilities, with one distribution per row."""


def uniform(table: Table) -> Policy:
    """Return the uniform random policy.

    Args:
        table: The MDP.
    """
    check_instance("table", table, Table)
    return jnp.full((table.n_states, table.n_actions), 1 / table.n_actions, float)


def greedy_policy(q: ActionValues) -> Policy:
    """Return the deterministic policy `argmax_a q(s, a)`. Ties go to the lowest action index.

    Args:
        q: Action values, with actions on the last axis.
    """
    if not (shape := get_shape("q", q)) or not shape[-1]:
        raise InputError(f"q must have a non-empty last axis of actions; got shape {shape}")
    q = q if isinstance(q, jax.Array | np.ndarray) else jnp.asarray(q)
    return jax.nn.one_hot(q.argmax(-1), q.shape[-1], dtype=q.dtype)


def lookahead(table: Table, values: Values, gamma: Number) -> ActionValues:
    """Compute the one-step lookahead `q(s, a) = E[r + gamma v(s')]`.

    Terminating transitions do not bootstrap.

    Args:
        table: The MDP.
        values: State values `v`, of shape (states,).
        gamma: Discount factor, in [0, 1].
    """
    check_instance("table", table, Table)
    check_shape("values", values, (table.n_states,))
    check_scalar("gamma", gamma, at_least=0, at_most=1)
    next_values = jnp.where(table.terminated, 0, jnp.asarray(values)[table.successor])
    return ((gamma * next_values + table.reward) * table.probability).sum(-1)


def compute_state_values(policy: Policy, q: ActionValues, temperature: Number = 0.0) -> Values:
    """Compute `E_{a~pi} q(s, a) + temperature H(pi(s))`."""
    # Entropy has an infinite derivative at 0, which a temperature of 0 would turn into NaN.
    entropy = entr(jnp.where(policy > 0, policy, 1.0))
    return (policy * q + temperature * entropy).sum(-1)


def backup(
    table: Table, policy: Policy, values: Values, gamma: Number, temperature: Number = 0.0
) -> Values:
    """Apply the Bellman expectation operator once: `T_pi v`.

    Args:
        table: The MDP.
        policy: Action probabilities `pi`, of shape (..., states, actions).
        values: State values `v`, of shape (states,).
        gamma: Discount factor, in [0, 1].
        temperature: Coefficient of the entropy bonus.
    """
    q = lookahead(table, values, gamma)
    check_policy(table, policy, allow_batch=True)
    check_in_interval("temperature", temperature, at_least=0)
    return compute_state_values(jnp.asarray(policy), q, temperature)


def check_policy(
    table: Table, policy: Policy, name: str = "policy", allow_batch: bool = False
) -> None:
    """Raise `InputError` unless `policy` holds a distribution over actions for each state."""
    check_instance("table", table, Table)
    expected_shape, shape = (table.n_states, table.n_actions), get_shape(name, policy)
    if (shape[-2:] if allow_batch else shape) != expected_shape:
        raise InputError(f"{name} must have shape {expected_shape} to match table; got {shape}")
    check_distributions(name, policy)


def check_policy_and_gamma(table: Table, policy: Policy, gamma: Number) -> None:
    """Raise `InputError` unless `policy` and `gamma` define a value function on `table`."""
    check_scalar("gamma", gamma, at_least=0, below=1)
    check_policy(table, policy)


def _build_bellman_matrix(
    table: Table, policy: Policy, gamma: Number
) -> Float[Array, "states states"]:
    """Build `I - gamma P_pi`."""
    probability = jnp.where(table.terminated, 0, jnp.asarray(policy)[..., None] * table.probability)
    state_index = jnp.arange(table.n_states)[:, None, None]
    return jnp.eye(table.n_states).at[state_index, table.successor].add(-gamma * probability)


def evaluate(table: Table, policy: Policy, gamma: Number, temperature: Number = 0.0) -> Values:
    """Compute the state values `v_pi`, the fixed point of `T_pi`, by a linear solve.

    Args:
        table: The MDP.
        policy: Action probabilities `pi`, of shape (states, actions).
        gamma: Discount factor, in [0, 1).
        temperature: Coefficient of the entropy bonus.
    """
    check_policy_and_gamma(table, policy, gamma)
    check_in_interval("temperature", temperature, at_least=0)
    return _solve_bellman_equation(table, jnp.asarray(policy), gamma, temperature)


@jax.jit
def _solve_bellman_equation(
    table: Table, policy: Policy, gamma: Number, temperature: Number
) -> Values:
    expected_reward = backup(table, policy, jnp.zeros(table.n_states), gamma, temperature)
    return jnp.linalg.solve(_build_bellman_matrix(table, policy, gamma), expected_reward)


def evaluate_q(
    table: Table, policy: Policy, gamma: Number, temperature: Number = 0.0
) -> ActionValues:
    """Compute the action values `Q_pi`.

    Args:
        table: The MDP.
        policy: Action probabilities `pi`, of shape (states, actions).
        gamma: Discount factor, in [0, 1).
        temperature: Coefficient of the entropy bonus, which applies from the next state on.
    """
    return lookahead(table, evaluate(table, policy, gamma, temperature), gamma)


def expected_return(table: Table, policy: Policy, gamma: Number) -> Scalar:
    """Compute `eta(pi)`, the mean of `v_pi` under the initial state distribution.

    Args:
        table: The MDP.
        policy: Action probabilities `pi`, of shape (states, actions).
        gamma: Discount factor, in [0, 1).
    """
    return (evaluate(table, policy, gamma) * table.start).sum()


def occupancy(table: Table, policy: Policy, gamma: Number) -> Float[Array, " states"]:
    """Compute the discounted state occupancy `rho_pi = (1 - gamma) sum_t gamma^t P(s_t = s)`.

    It sums to less than 1 if episodes terminate: the rest is the mass after termination.

    Args:
        table: The MDP.
        policy: Action probabilities `pi`, of shape (states, actions).
        gamma: Discount factor, in [0, 1).
    """
    check_policy_and_gamma(table, policy, gamma)
    return (1 - gamma) * jnp.linalg.solve(
        _build_bellman_matrix(table, policy, gamma).T, table.start
    )


def subtract_max(q: ActionValues) -> ActionValues:
    """Subtract each state's maximum from `q`, so that scaling it cannot overflow to +inf."""
    return q - q.max(-1, keepdims=True)


def compute_soft_greedy_policy(q: ActionValues, temperature: Number = 0.0) -> Policy:
    """Maximise `compute_state_values`: `softmax(q / temperature)`, or greedy at temperature 0."""
    softmax_policy = jax.nn.softmax(subtract_max(q) / jnp.where(temperature > 0, temperature, 1))
    return jnp.where(temperature > 0, softmax_policy, greedy_policy(q))


def optimal_values(table: Table, gamma: Number, temperature: Number = 0.0) -> Values:
    """Compute the optimal state values `v*` by policy iteration.

    Args:
        table: The MDP.
        gamma: Discount factor, in [0, 1).
        temperature: Coefficient of the entropy bonus. Above 0, the result is the optimum of the
            regularised MDP.
    """
    check_instance("table", table, Table)
    check_scalar("gamma", gamma, at_least=0, below=1)
    check_in_interval("temperature", temperature, at_least=0)
    return _run_policy_iteration(table, gamma, temperature)


@jax.jit
def _run_policy_iteration(table: Table, gamma: Number, temperature: Number) -> Values:
    def improve_and_evaluate(carry: tuple[Values, Values]) -> tuple[Values, Values]:
        _, values = carry
        policy = compute_soft_greedy_policy(lookahead(table, values, gamma), temperature)
        return values, evaluate(table, policy, gamma, temperature)

    def is_improving(carry: tuple[Values, Values]) -> Array:
        # The sum cannot increase indefinitely, so ties between actions cannot cause a cycle.
        previous_values, values = carry
        return values.sum() > previous_values.sum()

    initial_values = evaluate(table, uniform(table), gamma, temperature)
    initial_carry = (jnp.full_like(initial_values, -jnp.inf), initial_values)
    return jax.lax.while_loop(is_improving, improve_and_evaluate, initial_carry)[1]


def optimal_q(table: Table, gamma: Number, temperature: Number = 0.0) -> ActionValues:
    """Compute the optimal action values `Q*`.

    Args:
        table: The MDP.
        gamma: Discount factor, in [0, 1).
        temperature: Coefficient of the entropy bonus, as in `optimal_values`.
    """
    return lookahead(table, optimal_values(table, gamma, temperature), gamma)
