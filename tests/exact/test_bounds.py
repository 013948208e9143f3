"""Tightness of the bounds on worst-case MDPs, since a loose bound passes any inequality test."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mosopi_jax import exact
from mosopi_jax.exact import bounds

GAMMA = 0.9


def test_greedy_loss_is_tight_on_worst_case_mdp():
    # State 0 can move to state 1, whose value is 0, or stay for a negative reward. The value error
    # makes staying the greedy action.
    error = 0.1
    transitions = [[[1, 0], [0, 1]], [[0, 1], [0, 1]]]
    table = exact.from_arrays(transitions, [[1e-12 - 2 * GAMMA * error, 0], [0, 0]])
    policy = exact.greedy_policy(exact.lookahead(table, np.array([error, -error]), GAMMA))
    assert_allclose(-exact.evaluate(table, policy, GAMMA)[0], bounds.greedy_loss(error, GAMMA))


def test_mixture_distance_is_tight_on_single_state_mdp():
    table = exact.from_arrays([[[1], [1]]], [[0, 1]])
    values = exact.run(exact.MoSoPI(exact.Mixture(1.0), 1, GAMMA), table, 5).values[:, 0]
    assert_allclose(10 - values, bounds.mixture_distance(5, 1.0, GAMMA, np.arange(6)))


def test_bounds_match_worked_examples():
    assert_allclose(bounds.step_loss(0.5, 0.1, GAMMA), 10)
    assert_allclose(bounds.limit_loss(0.5, 0.1, GAMMA), 100)
    assert_allclose(bounds.mixture_gain(0.5, 3.0, 3.0, 0.5), 1)
    assert_allclose(bounds.mixture_distance(8.0, 0.5, 0.5, 2), 4.5)


@pytest.mark.parametrize(
    ("advantage", "max_advantage", "gamma", "expected_rate"),
    [(1, 2, 0.5, 0.125), (0, 0, 0.9, 0), (-1, 1, 0.9, 0), (1, 1, 0.1, 1), (1, 1, 0, 1)],
)
def test_safe_rate_is_clipped_to_unit_interval(advantage, max_advantage, gamma, expected_rate):
    assert bounds.safe_rate(advantage, max_advantage, gamma) == expected_rate
