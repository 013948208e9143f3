"""The MoSoPI iteration: a softened greedy step, then `m` Bellman backups."""

import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray, Scalar

from mosopi_jax.errors import InputError
from mosopi_jax.exact import bellman
from mosopi_jax.exact.bellman import Policy, Values
from mosopi_jax.exact.greedy import Greedy, Hard, Mixture, SafeMixture, Situation
from mosopi_jax.exact.tables import Table
from mosopi_jax.exact.validation import (
    check_in_interval,
    check_instance,
    check_scalar,
    check_shape,
)
from mosopi_jax.numerics import Number
from mosopi_jax.validation import require_integer

MAX_FINITE_M = 100_000


class MoSoPI(eqx.Module):
    """The algorithm `pi' = greedy(pi, v)`, then `v' = (T_pi')^m v`.

    Every hyperparameter is a pytree leaf, so `vmap` can map over it.

    Args:
        greedy: The policy improvement step.
        m: Bellman backups per iteration: an integer from 1 to 100,000, or `math.inf` for exact
            policy evaluation.
        gamma: Discount factor, in [0, 1).
        evaluation_error: Half-width of the uniform noise added to each state's value after
            every evaluation.
        greedy_error: Width of the uniform noise added to the `q` that the greedy step receives.
            It bounds a hard step's error, `|T_pi' v - T v|`.
    """

    greedy: Greedy = Hard()
    m: Number = math.inf
    gamma: Number = 0.99
    evaluation_error: Number = 0.0
    greedy_error: Number = 0.0

    def __check_init__(self) -> None:
        check_instance("greedy", self.greedy, Greedy)
        check_in_interval("gamma", self.gamma, at_least=0, below=1)
        check_in_interval("evaluation_error", self.evaluation_error, at_least=0)
        check_in_interval("greedy_error", self.greedy_error, at_least=0)
        check_in_interval("m", self.m, allow_infinity=True, at_least=1)
        if not isinstance(self.m, jax.core.Tracer):
            for m in np.ravel(self.m):
                if not (m == math.inf or (1 <= m <= MAX_FINITE_M and m == int(m))):
                    raise InputError(
                        f"m must be an integer from 1 to {MAX_FINITE_M}, or inf; got {m}"
                    )


def value_iteration(gamma: Number) -> MoSoPI:
    """Return value iteration: the hard greedy step with `m = 1`.

    Args:
        gamma: Discount factor, in [0, 1).
    """
    return MoSoPI(Hard(), 1, gamma)


def policy_iteration(gamma: Number) -> MoSoPI:
    """Return policy iteration: the hard greedy step with exact evaluation, `m = inf`.

    Args:
        gamma: Discount factor, in [0, 1).
    """
    return MoSoPI(Hard(), math.inf, gamma)


def modified_policy_iteration(gamma: Number, m: Number) -> MoSoPI:
    """Return modified policy iteration: the hard greedy step with `m` backups.

    Args:
        gamma: Discount factor, in [0, 1).
        m: Bellman backups per iteration.
    """
    return MoSoPI(Hard(), m, gamma)


def conservative_policy_iteration(gamma: Number, rate: Number | None = None) -> MoSoPI:
    """Return conservative policy iteration: the mixture step with exact evaluation.

    Args:
        gamma: Discount factor, in [0, 1).
        rate: Fixed mixture weight of the greedy policy. By default, `bounds.safe_rate`.
    """
    return MoSoPI(SafeMixture() if rate is None else Mixture(rate), math.inf, gamma)


class Iterate(eqx.Module):
    """The state of the algorithm after `k` iterations.

    Args:
        policy: Action probabilities `pi_k`, of shape (states, actions).
        values: State values `v_k`, of shape (states,).
        iteration: The iteration count `k`.
    """

    policy: Policy
    values: Values
    iteration: Int[Array, ""]


class Solution(eqx.Module):
    """The result of `solve`.

    Args:
        last: The final iterate.
        error: Upper bound on the sup-norm distance from `last.values` to the optimum that the
            greedy step targets.
        converged: Whether `error` is within the tolerance.
        stalled: Whether the remaining `error` is rounding error, which more iterations would not
            reduce.
    """

    last: Iterate
    error: Scalar
    converged: Bool[Array, ""]
    stalled: Bool[Array, ""]


def _check_algo_and_table(algo: MoSoPI, table: Table) -> None:
    check_instance("algo", algo, MoSoPI)
    check_instance("table", table, Table)
    for name in ("m", "gamma"):
        check_scalar(name, getattr(algo, name), allow_infinity=True)


def _check_iterate(name: str, iterate: Iterate, table: Table) -> None:
    check_instance(name, iterate, Iterate)
    bellman.check_policy(table, iterate.policy, f"{name}.policy")
    check_shape(f"{name}.values", iterate.values, (table.n_states,))


def _check_key(key: PRNGKeyArray | None) -> None:
    if key is None:
        return
    if isinstance(key, jax.Array | np.ndarray):
        is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        if key.ndim == 0 if is_typed else key.ndim == 1 and key.dtype == np.uint32:
            return
    raise InputError(f"key must be a single PRNG key, such as jax.random.key(0); got {key!r}")


def init(
    algo: MoSoPI, table: Table, policy: Policy | None = None, values: Values | None = None
) -> Iterate:
    """Create iterate 0.

    Args:
        algo: The algorithm.
        table: The MDP.
        policy: Initial action probabilities, of shape (states, actions). Uniform by default.
        values: Initial state values, of shape (states,). By default the exact values of `policy`,
            so that `T_pi v >= v` holds.
    """
    _check_algo_and_table(algo, table)
    policy = bellman.uniform(table) if policy is None else policy
    bellman.check_policy_and_gamma(table, policy, algo.gamma)
    policy = jnp.asarray(policy, float)
    if values is None:
        values = bellman.evaluate(table, policy, algo.gamma)
    else:
        check_shape("values", values, (table.n_states,))
        check_in_interval("values", jnp.asarray(values, float))
    return Iterate(policy, jnp.asarray(values, float), jnp.zeros((), int))


def step(algo: MoSoPI, table: Table, old: Iterate, key: PRNGKeyArray | None = None) -> Iterate:
    """Run one iteration: improve the policy, then apply `algo.m` backups.

    Args:
        algo: The algorithm.
        table: The MDP.
        old: The current iterate.
        key: PRNG key for the noise of `algo.evaluation_error` and `algo.greedy_error`. Without a
            key, no noise is injected.
    """
    _check_algo_and_table(algo, table)
    _check_iterate("old", old, table)
    _check_key(key)
    gamma, temperature = algo.gamma, algo.greedy.entropy_weight(old.iteration)
    q = bellman.lookahead(table, old.values, gamma)
    q_noise = value_noise = jnp.zeros(())
    if key is not None:
        noise = jax.random.uniform(key, (table.n_states, table.n_actions + 1), minval=-1)
        q_noise = algo.greedy_error / 2 * noise[:, 1:]
        value_noise = algo.evaluation_error * noise[:, 0]

    policy = algo.greedy.improve(Situation(table, gamma, old.policy, q + q_noise, old.iteration))

    # Under `vmap` both branches run, so the loop's trip count must be finite even if `m` is not.
    is_exact_evaluation = jnp.isinf(algo.m)
    values = jax.lax.cond(
        is_exact_evaluation,
        lambda: bellman.evaluate(table, policy, gamma, temperature),
        lambda: jax.lax.fori_loop(
            1,
            jnp.where(is_exact_evaluation, 1, algo.m).astype(int),
            lambda _, values: bellman.backup(table, policy, values, gamma, temperature),
            bellman.compute_state_values(policy, q, temperature),
        ),
    )
    return Iterate(policy, values + value_noise, old.iteration + 1)


def run(
    algo: MoSoPI,
    table: Table,
    iterations: int,
    key: PRNGKeyArray | None = None,
    start: Iterate | None = None,
) -> Iterate:
    """Run a fixed number of iterations.

    Args:
        algo: The algorithm.
        table: The MDP.
        iterations: Number of iterations. It is static under `jit`.
        key: PRNG key for the injected noise. By default, `jax.random.key(0)`.
        start: The initial iterate. By default, `init(algo, table)`.

    Returns:
        Iterates 0 to `iterations` inclusive, stacked on a leading axis.
    """
    _check_algo_and_table(algo, table)
    iterations = require_integer(iterations, "iterations", at_least=0, below=2**31 - 1)
    _check_key(key)
    if start is not None:
        _check_iterate("start", start, table)
    return _scan_iterations(algo, table, iterations, key, start)


@functools.partial(jax.jit, static_argnames="iterations")
def _scan_iterations(
    algo: MoSoPI, table: Table, iterations: int, key: PRNGKeyArray | None, start: Iterate | None
) -> Iterate:
    def scan_step(iterate: Iterate, key: PRNGKeyArray) -> tuple[Iterate, Iterate]:
        return step(algo, table, iterate, key), iterate

    keys = jax.random.split(jax.random.key(0) if key is None else key, iterations + 1)
    return jax.lax.scan(scan_step, init(algo, table) if start is None else start, keys)[1]


def solve(
    algo: MoSoPI,
    table: Table,
    tolerance: Number = 1e-6,
    max_iterations: Number = 100_000,
    start: Iterate | None = None,
) -> Solution:
    """Iterate, without injected noise, until the values are provably within `tolerance`.

    The error bound is the Bellman residual plus rounding error, divided by `1 - gamma`, so a
    small tolerance needs `with jax.enable_x64():`.

    Args:
        algo: The algorithm.
        table: The MDP.
        tolerance: Required sup-norm distance between the values and the optimum.
        max_iterations: Limit on `Iterate.iteration`, which includes the iterations of `start`.
        start: The initial iterate. By default, `init(algo, table)`.
    """
    _check_algo_and_table(algo, table)
    check_scalar("tolerance", tolerance, allow_infinity=True, at_least=0)
    check_scalar("max_iterations", max_iterations, allow_infinity=True, at_least=0)
    if start is not None:
        _check_iterate("start", start, table)
    if isinstance(max_iterations, int) and max_iterations >= 2**31:  # it would overflow an int32
        max_iterations = float(min(max_iterations, 2**63))
    return _iterate_to_convergence(algo, table, tolerance, max_iterations, start)


@jax.jit
def _iterate_to_convergence(
    algo: MoSoPI, table: Table, tolerance: Number, max_iterations: Number, start: Iterate | None
) -> Solution:
    def check_convergence(iterate: Iterate) -> Solution:
        q = bellman.lookahead(table, iterate.values, algo.gamma)
        residual = abs(algo.greedy.optimal_backup(q) - iterate.values).max()
        rounding_error = 4 * jnp.finfo(q.dtype).eps * abs(iterate.values).max()
        error = (residual + rounding_error) / (1 - algo.gamma)
        return Solution(
            iterate, error, converged=error <= tolerance, stalled=residual <= 2 * rounding_error
        )

    def should_continue(solution: Solution) -> Array:
        done = solution.converged | solution.stalled | jnp.isnan(solution.error)
        return ~done & (solution.last.iteration < max_iterations)

    def run_iteration(solution: Solution) -> Solution:
        return check_convergence(step(algo, table, solution.last))

    initial_solution = check_convergence(init(algo, table) if start is None else start)
    return jax.lax.while_loop(should_continue, run_iteration, initial_solution)
