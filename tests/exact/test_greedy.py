"""Each greedy step, compared with a generic solver or a dense solution of its objective."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog, minimize
from scipy.special import rel_entr, softmax

from mosopi_jax import exact
from mosopi_jax.errors import InputError

SHAPE = 3, 4
TABLE = exact.garnet(*SHAPE)
POLICY = np.random.default_rng(0).dirichlet(np.full(SHAPE[1], 3), SHAPE[0])
Q = np.random.default_rng(1).normal(size=SHAPE)

_jit_improve = jax.jit(lambda greedy, situation: greedy.improve(situation))


def improve_policy(greedy, policy=POLICY, q=Q, iteration=0):
    return np.asarray(_jit_improve(greedy, exact.Situation(TABLE, 0.9, policy, q, iteration)))


def maximise_with_slsqp(objective, inequality_constraint=lambda _: 1.0):
    def accept_flat_policy(function):
        return lambda flat_policy: function(flat_policy.reshape(SHAPE))

    return minimize(
        accept_flat_policy(lambda new_policy: -objective(new_policy)),
        POLICY.ravel(),
        method="SLSQP",
        bounds=[(1e-12, 1)] * POLICY.size,
        constraints=[
            {"type": "eq", "fun": accept_flat_policy(lambda new_policy: new_policy.sum(-1) - 1)},
            {"type": "ineq", "fun": accept_flat_policy(inequality_constraint)},
        ],
        tol=1e-13,
    ).x.reshape(SHAPE)


@pytest.mark.parametrize(
    ("greedy", "penalty"),
    [
        (exact.KLPenalty(8.0, 0.5), lambda new_policy: 2 * rel_entr(new_policy, POLICY)),
        (exact.Entropy(8.0, 0.5), lambda new_policy: 2 * new_policy * np.log(new_policy)),
        (exact.Gradient(0.125, 0.5), lambda new_policy: (new_policy - POLICY) ** 2),
    ],
)
def test_penalised_step_maximises_objective_after_two_decays(greedy, penalty):
    expected = maximise_with_slsqp(lambda new_policy: (new_policy * Q - penalty(new_policy)).sum())
    assert_allclose(improve_policy(greedy, iteration=2), expected, atol=1e-5)


def test_trust_region_maximises_objective_within_mean_kl():
    def compute_kl_slack(new_policy):
        return 0.05 - rel_entr(new_policy, POLICY).sum(-1).mean()

    new_policy = improve_policy(exact.TrustRegion(0.05))
    expected = maximise_with_slsqp(lambda new_policy: (new_policy * Q).sum(), compute_kl_slack)
    assert_allclose((new_policy * Q).sum(), (expected * Q).sum(), atol=1e-4)
    assert compute_kl_slack(new_policy) >= 0
    assert_allclose(improve_policy(exact.TrustRegion(50.0)), np.eye(4)[Q.argmax(-1)])


def test_kronecker_matches_dense_natural_gradient():
    fisher = [np.diag(row) - np.outer(row, row) for row in POLICY]
    gradient = np.einsum("sab,sb->sa", fisher, Q)
    natural_gradient = np.einsum("sab,sb->sa", np.linalg.pinv(fisher, 1e-10), gradient)
    step_size = np.sqrt(2 * 0.002 / (natural_gradient * gradient).sum(-1).mean())
    new_policy = improve_policy(exact.Kronecker(0.002))
    assert_allclose(new_policy, softmax(np.log(POLICY) + step_size * natural_gradient, -1))
    assert_allclose(rel_entr(new_policy, POLICY).sum(-1).mean(), 0.002, rtol=0.05)


@pytest.mark.parametrize("epsilon", [0.2, 1.0])
def test_clip_maximises_objective_within_ratio_bounds(epsilon):
    new_policy = improve_policy(exact.Clip(epsilon))
    for old_row, q, new_row in zip(POLICY, Q, new_policy, strict=True):
        probability_bounds = np.outer(old_row, [1 - epsilon, 1 + epsilon])
        expected = linprog(-q, A_eq=[[1] * 4], b_eq=[1], bounds=probability_bounds).x
        assert_allclose(new_row, expected, atol=1e-12)


@pytest.mark.parametrize("name", exact.GREEDY)
def test_step_returns_distributions_for_ties_deterministic_policy_and_underflowed_decay(name):
    for q in (np.zeros(SHAPE), 1e12 * Q):
        for iteration in (0, 100_000):
            new_policy = improve_policy(exact.GREEDY[name], np.eye(*SHAPE), q, iteration)
            assert new_policy.min() >= 0
            assert_allclose(new_policy.sum(-1), 1)


@pytest.mark.parametrize(
    ("step_class", "field_name", "value"),
    [
        (exact.Hard, "epsilon", 1.5),
        (exact.Mixture, "rate", np.array([0.5, -0.1])),
        (exact.Entropy, "temperature", 0.0),
        (exact.KLPenalty, "decay", 2.0),
        (exact.TrustRegion, "max_kl", np.nan),
        (exact.Gradient, "step_size", np.inf),
    ],
)
def test_step_rejects_out_of_range_hyperparameter(step_class, field_name, value):
    with pytest.raises(InputError, match=f"{field_name} must be .*; got"):
        step_class(**{field_name: value})
