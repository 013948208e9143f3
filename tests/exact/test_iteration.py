import math
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from exact.cases import make_case, run_history
from exact.oracle import DenseMDP
from numpy.testing import assert_allclose

from mosopi_jax import exact
from mosopi_jax.errors import InputError


def test_vmap_over_tables_m_and_rates_matches_individual_runs():
    hyperparameters = [(0.1, 1.0), (0.5, 3.0), (0.9, math.inf)]
    runs = [
        (exact.MoSoPI(exact.Mixture(rate), m, 0.9, 0.1, 0.1), make_case(seed).table)
        for seed, (rate, m) in enumerate(hyperparameters)
    ]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *runs)
    start = exact.init(*runs[0])
    batched_history = jax.vmap(run_history, (0, 0, None))(*stacked, start)
    for run, values in zip(runs, batched_history.values, strict=True):
        assert_allclose(values, run_history(*run, start).values)


@pytest.mark.parametrize("tolerance", [1e-1, 1e-8])
def test_solution_error_bounds_true_error(tolerance):
    case = make_case(4)
    solution = exact.solve(exact.MoSoPI(exact.Hard(), 1.0, case.gamma), case.table, tolerance)
    assert solution.converged
    assert tolerance / 10 < abs(solution.last.values - case.optimal_values).max() <= solution.error


def test_solve_reports_no_convergence_at_iteration_or_precision_limit():
    algo, table = exact.MoSoPI(exact.Hard(), 1.0, 0.9), make_case(0).table
    truncated, stalled = exact.solve(algo, table, 1e-8, 3), exact.solve(algo, table, 0.0, 10_000)
    assert (truncated.converged, truncated.stalled, truncated.last.iteration) == (False, False, 3)
    assert (stalled.converged, stalled.stalled) == (False, True)
    assert stalled.last.iteration < 1000


def test_epsilon_greedy_converges_to_optimum_of_mdp_with_action_noise():
    case = make_case(3)
    transitions, rewards = (
        0.7 * array + 0.3 * array.mean(1, keepdims=True)
        for array in (case.oracle.transitions, case.oracle.rewards)
    )
    solution = exact.solve(exact.MoSoPI(exact.Hard(0.3), 2.0, case.gamma), case.table, 1e-8)
    assert solution.converged
    noisy_action_mdp = DenseMDP(transitions, rewards, case.oracle.start)
    assert_allclose(
        solution.last.values, noisy_action_mdp.solve_optimal_values(case.gamma), atol=1e-8
    )


def test_classic_algorithms_are_special_cases_of_mosopi():
    assert exact.value_iteration(0.9) == exact.modified_policy_iteration(0.9, 1)
    assert exact.policy_iteration(0.9) == exact.modified_policy_iteration(0.9, math.inf)
    assert exact.conservative_policy_iteration(0.9).greedy == exact.SafeMixture()
    assert exact.conservative_policy_iteration(0.9, 0.1).greedy == exact.Mixture(0.1)


@pytest.mark.parametrize(
    "arguments",
    [{"m": 0}, {"m": 2.5}, {"m": -math.inf}, {"m": 1e30}, {"gamma": 1}, {"greedy_error": -1}],
)
def test_mosopi_rejects_invalid_hyperparameter(arguments):
    with pytest.raises(InputError, match=f"{next(iter(arguments))} must be"):
        exact.MoSoPI(**arguments)


def test_init_rejects_invalid_policy_or_values():
    algo, table = exact.MoSoPI(), make_case(0).table
    with pytest.raises(InputError, match="sums to 4"):
        exact.init(algo, table, np.ones((50, 4)), np.zeros(50))
    with pytest.raises(InputError, match=r"values must have shape \(50,\)"):
        exact.init(algo, table, values=np.zeros(49))


def test_manual_example_runs():
    page = (Path(__file__).parents[2] / "docs/exact.md").read_text()
    namespace = {}
    with jax.enable_x64(False):
        exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), namespace)
    assert namespace["solution"].converged
    assert namespace["history"].values.shape == (3, 51, 100)
