"""The seven statements of docs/exact.md, with all reference values from the NumPy oracle."""

import math

import jax
import numpy as np
import pytest
from exact.cases import (
    ACTION_COUNT,
    ITERATION_COUNT,
    SEEDS,
    STATE_COUNT,
    make_case,
    make_greedy_policy,
    run_history,
    sample_policy,
)
from numpy.testing import assert_allclose, assert_array_less
from scipy.special import entr

from mosopi_jax import exact
from mosopi_jax.exact import bounds

TOLERANCE = 1e-9

pytestmark = pytest.mark.parametrize("seed", SEEDS)

policy_advantage = jax.jit(bounds.policy_advantage)
performance_difference = jax.jit(bounds.performance_difference)
compute_surrogate_and_gradient = jax.jit(jax.value_and_grad(bounds.surrogate, argnums=2))


def run_iterations(case, greedy, m, policy=None, values=None, errors=(0.0, 0.0)):
    policy = sample_policy(0) if policy is None else policy
    values = case.oracle.evaluate_policy(policy, case.gamma) if values is None else values
    algo = exact.MoSoPI(greedy, float(m), case.gamma, *errors)
    start = exact.init(algo, case.table, policy, values)
    history = run_history(algo, case.table, start)
    return np.asarray(history.policy), np.asarray(history.values)


def compute_return(case, policy):
    return case.oracle.evaluate_policy(policy, case.gamma) @ case.oracle.start


def test_1_greedy_policy_is_near_optimal_for_near_optimal_values(seed):
    case = make_case(seed)
    sorted_q = np.sort(case.oracle.compute_q(case.optimal_values, case.gamma))
    half_action_gap = (sorted_q[:, -1] - sorted_q[:, -2]).min() / 2
    signs = np.random.default_rng(seed).choice([-1, 1], STATE_COUNT)

    def compute_loss(error):
        policies, _ = run_iterations(
            case, exact.Hard(), 1, values=case.optimal_values + error * signs
        )
        return (case.optimal_values - case.oracle.evaluate_policy(policies[1], case.gamma)).max()

    assert compute_loss(half_action_gap) < TOLERANCE < compute_loss(1.0)
    for error in (0.01, 0.1, 1.0):
        assert compute_loss(error) <= bounds.greedy_loss(error, case.gamma)


@pytest.mark.parametrize("epsilon", [0.05, 0.6])
def test_2_epsilon_greedy_improves_on_epsilon_soft_policy(seed, epsilon):
    case = make_case(seed)
    soft_policy = epsilon / ACTION_COUNT + (1 - epsilon) * sample_policy(seed)
    policies, _ = run_iterations(case, exact.Hard(epsilon), math.inf, soft_policy)
    gains = np.diff(case.oracle.evaluate_policy(policies, case.gamma), axis=0)
    assert gains.min() > -TOLERANCE
    assert gains[0].min() > 0
    assert_allclose(policies[1:].min(-1), epsilon / ACTION_COUNT)


@pytest.mark.parametrize(("evaluation_error", "greedy_error"), [(0.5, 0.0), (0.0, 1.0), (0.2, 0.6)])
def test_3_approximate_policy_iteration_satisfies_loss_bounds(seed, evaluation_error, greedy_error):
    case = make_case(seed)
    errors = evaluation_error, greedy_error
    policies, values = run_iterations(case, exact.Hard(), math.inf, errors=errors)
    true_values = case.oracle.evaluate_policy(policies, case.gamma)
    q = case.oracle.compute_q(values[:-1], case.gamma)
    actual_evaluation_error = abs(values - true_values).max()
    actual_greedy_error = (q.max(-1) - (policies[1:] * q).sum(-1)).max()
    assert 0.9 * evaluation_error <= actual_evaluation_error <= evaluation_error + TOLERANCE
    assert 0.2 * greedy_error <= actual_greedy_error <= greedy_error + TOLERANCE

    max_step_loss = -np.diff(true_values, axis=0).min()
    max_final_loss = (case.optimal_values - true_values[-10:]).max()
    assert 0 < max_step_loss <= bounds.step_loss(*errors, case.gamma)
    assert 0 < max_final_loss <= bounds.limit_loss(*errors, case.gamma)


def test_4_performance_difference_equals_return_difference(seed):
    case, old_policy, new_policy = make_case(seed), sample_policy(seed), sample_policy(seed + 1)
    difference = performance_difference(case.table, old_policy, new_policy, case.gamma)
    expected = compute_return(case, new_policy) - compute_return(case, old_policy)
    assert_allclose(difference, expected, atol=TOLERANCE)


def test_4_surrogate_matches_return_to_first_order_only(seed):
    case, old_policy, new_policy = make_case(seed), sample_policy(seed), sample_policy(seed + 1)
    value, gradient = compute_surrogate_and_gradient(case.table, old_policy, old_policy, case.gamma)
    perturbation = 1e-6 * (new_policy - old_policy)
    central_difference = (
        compute_return(case, old_policy + perturbation)
        - compute_return(case, old_policy - perturbation)
    ) / 2
    assert_allclose(value, compute_return(case, old_policy))
    assert_allclose((np.asarray(gradient) * perturbation).sum(), central_difference, rtol=1e-5)
    new_value, _ = compute_surrogate_and_gradient(case.table, old_policy, new_policy, case.gamma)
    assert abs(new_value - compute_return(case, new_policy)) > 1e-4


def test_5_mixture_improvement_satisfies_lower_bound(seed):
    case, old_policy = make_case(seed), sample_policy(seed)
    q = case.oracle.compute_q(case.oracle.evaluate_policy(old_policy, case.gamma), case.gamma)
    rates = np.array([1e-7, 1e-3, 0.01, 0.1, 0.5, 1])
    for new_policy in (make_greedy_policy(q), make_greedy_policy(-q), sample_policy(seed + 1)):
        mixtures = old_policy + rates[:, None, None] * (new_policy - old_policy)
        gains = compute_return(case, mixtures) - compute_return(case, old_policy)
        advantage = policy_advantage(case.table, old_policy, new_policy, case.gamma)
        lower_bounds = bounds.mixture_gain(rates, *advantage, case.gamma)
        assert_array_less(lower_bounds, gains + 1e-13)
        assert_allclose(lower_bounds[0], gains[0], rtol=0.01)  # tight as the rate goes to 0


def test_5_safe_rate_achieves_guaranteed_improvement(seed):
    case = make_case(seed)
    policies, values = run_iterations(case, exact.SafeMixture(), math.inf)
    for old_policy, new_policy, v in zip(policies[:5], policies[1:], values, strict=False):
        greedy = make_greedy_policy(case.oracle.compute_q(v, case.gamma))
        advantage, max_advantage = map(
            float, policy_advantage(case.table, old_policy, greedy, case.gamma)
        )
        rate = (1 - case.gamma) * advantage / (4 * case.gamma * max_advantage)
        assert_allclose(new_policy, old_policy + rate * (greedy - old_policy))
        gain = compute_return(case, new_policy) - compute_return(case, old_policy)
        assert gain >= advantage**2 / (8 * case.gamma * max_advantage) > 0


@pytest.mark.parametrize("m", [1, 3, math.inf])
def test_6_hard_step_matches_value_and_policy_iteration(seed, m):
    case = make_case(seed)
    policies, values = run_iterations(case, exact.Hard(), m, values=np.zeros(STATE_COUNT))
    v = np.zeros(STATE_COUNT)
    for k in range(1, ITERATION_COUNT + 1):
        q = case.oracle.compute_q(v, case.gamma)
        policy = make_greedy_policy(q)
        v = case.oracle.evaluate_policy(policy, case.gamma) if m == math.inf else q.max(-1)
        for _ in range(2 if m == 3 else 0):
            v = (policy * case.oracle.compute_q(v, case.gamma)).sum(-1)
        assert_allclose(policies[k], policy)
        assert_allclose(values[k], v, atol=TOLERANCE)


def assert_monotone(case, policies, values, optimal_values, temperature=0.0):
    def apply_backup(policy):
        q = case.oracle.compute_q(values[:-1], case.gamma)
        return (policy * q + temperature * entr(policy)).sum(-1)

    true_values = case.oracle.evaluate_policy(policies, case.gamma, temperature)
    assert (apply_backup(policies[1:]) - apply_backup(policies[:-1])).min() > -TOLERANCE
    assert np.diff(values, axis=0).min() > -TOLERANCE
    assert (true_values - values).min() > -TOLERANCE
    assert (optimal_values - true_values).min() > -TOLERANCE
    assert (true_values[-1] - true_values[0]).min() > 0


@pytest.mark.parametrize("name", [name for name in exact.GREEDY if name != "entropy"])
def test_7_softened_step_improves_monotonically_for_any_m(seed, name):
    case = make_case(seed)
    for m in (1, 4, math.inf):
        assert_monotone(case, *run_iterations(case, exact.GREEDY[name], m), case.optimal_values)


def test_7_entropy_step_converges_monotonically_to_regularised_optimum(seed):
    case = make_case(seed)
    optimal_values = case.oracle.solve_soft_optimal_values(case.gamma, 0.3)
    for m in (1, 4, math.inf):
        policies, values = run_iterations(case, exact.Entropy(0.3), m)
        assert_monotone(case, policies, values, optimal_values, 0.3)
    assert_allclose(values[-1], optimal_values, atol=TOLERANCE)


@pytest.mark.parametrize("rate", [0.02, 0.3, 1.0])
def test_7_mixture_satisfies_contraction_bound(seed, rate):
    case = make_case(seed)
    for m in (1, 4, math.inf):
        distance = (case.optimal_values - run_iterations(case, exact.Mixture(rate), m)[1]).max(-1)
        bound = bounds.mixture_distance(
            distance[0], rate, case.gamma, np.arange(ITERATION_COUNT + 1)
        )
        assert_array_less(distance, bound + TOLERANCE)


def test_7_zero_rate_mixture_converges_to_suboptimal_values(seed):
    case, policy = make_case(seed), sample_policy(seed)
    policy_values = case.oracle.evaluate_policy(policy, case.gamma)
    _, values = run_iterations(case, exact.Mixture(0.0), 20, policy, np.full(STATE_COUNT, -100.0))
    assert_allclose(values[-1], policy_values, atol=TOLERANCE)
    assert (case.optimal_values - policy_values).min() > 0.01
