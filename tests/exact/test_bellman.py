import jax
import numpy as np
import pytest
from exact.cases import SEEDS, make_case, sample_policy
from numpy.testing import assert_allclose

from mosopi_jax import exact
from mosopi_jax.errors import InputError

evaluate_q, compute_occupancy = jax.jit(exact.evaluate_q), jax.jit(exact.occupancy)
compute_return_and_gradient = jax.jit(jax.value_and_grad(exact.expected_return, argnums=1))


@pytest.mark.parametrize("seed", SEEDS)
def test_q_values_and_occupancy_match_discounted_sums(seed):
    case, policy = make_case(seed), sample_policy(seed)
    transition_matrix = case.oracle.compute_transition_matrix(policy)
    q, visitation, discounted_distribution = np.zeros_like(policy), 0, case.oracle.start
    for _ in range(600):
        q = case.oracle.compute_q((policy * q).sum(-1), case.gamma)
        visitation = visitation + discounted_distribution
        discounted_distribution = case.gamma * discounted_distribution @ transition_matrix
    assert_allclose(evaluate_q(case.table, policy, case.gamma), q)
    assert_allclose(
        compute_occupancy(case.table, policy, case.gamma), (1 - case.gamma) * visitation
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_optimal_values_match_linear_program(seed):
    case = make_case(seed)
    assert_allclose(
        exact.optimal_q(case.table, case.gamma),
        case.oracle.compute_q(case.optimal_values, case.gamma),
    )
    soft_values = case.oracle.solve_soft_optimal_values(case.gamma, 0.5)
    assert_allclose(exact.optimal_values(case.table, case.gamma, 0.5), soft_values)


def test_optimal_values_are_accurate_in_default_float32():
    case = make_case(0)
    with jax.enable_x64(False):
        values = exact.optimal_values(case.table, case.gamma)
    assert values.dtype == np.float32
    assert_allclose(values, case.optimal_values, rtol=1e-5)


def test_return_gradient_matches_policy_gradient_theorem_at_deterministic_policy():
    case, policy = make_case(1), np.eye(4)[np.arange(50) % 4]
    value, gradient = compute_return_and_gradient(case.table, policy, case.gamma)
    values = case.oracle.evaluate_policy(policy, case.gamma)
    visitation = compute_occupancy(case.table, policy, case.gamma)[:, None] / (1 - case.gamma)
    assert_allclose(value, values @ case.oracle.start)
    assert_allclose(gradient, visitation * case.oracle.compute_q(values, case.gamma))


@pytest.mark.parametrize(
    ("policy", "gamma", "message"),
    [
        (sample_policy(0), 1.0, "gamma must be at least 0 and below 1"),
        (np.zeros(50, int), 0.9, r"policy must have shape \(50, 4\)"),
        (np.log(sample_policy(0)), 0.9, r"policy\[0\] is not a distribution"),
    ],
)
def test_evaluate_rejects_invalid_policy_or_gamma(policy, gamma, message):
    with pytest.raises(InputError, match=message):
        exact.evaluate(make_case(0).table, policy, gamma)
