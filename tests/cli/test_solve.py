import argparse
import json

import jax
import numpy as np
import pytest
from exact.oracle import load_gymnasium_mdp
from numpy.testing import assert_allclose

from mosopi_jax import exact
from mosopi_jax.cli import solve
from mosopi_jax.errors import InputError

FROZEN_LAKE = "FrozenLake-v1"
FAST_GREEDY_STEPS = [name for name in exact.GREEDY if name != "safe_mixture"]
CUSTOM_MODULE_SOURCE = """
from mosopi_jax import exact
from mosopi_jax.envs.table import TableEnvironment

def make():
    return TableEnvironment(exact.from_arrays([[[1], [1]]], [[1 / 3, 0]]))

def raise_error():
    raise RuntimeError("custom factory failed")

def return_integer():
    return 3
"""


@pytest.fixture
def run_command(capsys, tmp_path, monkeypatch):
    (tmp_path / "custom.py").write_text(CUSTOM_MODULE_SOURCE)
    monkeypatch.chdir(tmp_path)

    def run(arguments):
        parser = argparse.ArgumentParser()
        solve.add_arguments(parser)
        solve.run_solve(parser.parse_args(arguments.split()))
        return capsys.readouterr().out

    return run


def assert_optimal(run_command, name, greedy, m, gamma):
    report = json.loads(run_command(f"{name} --greedy {greedy} --m {m} --gamma {gamma} --json"))
    oracle = load_gymnasium_mdp(name)
    optimal_values = oracle.solve_optimal_values(gamma)
    assert_allclose(report["values"], optimal_values, rtol=0, atol=1e-6)
    assert_allclose(
        oracle.evaluate_policy(np.array(report["policy"]), gamma), optimal_values, atol=1e-4
    )
    assert report["start_value"] == pytest.approx(optimal_values @ oracle.start, abs=1e-6)


@pytest.mark.parametrize("name", [FROZEN_LAKE, "Taxi-v4"])
def test_solve_matches_linear_program_on_toy_text_mdp(run_command, name):
    for m, gamma in [(1, 0.999), (5, 0.9), ("inf", 0.99)]:
        assert_optimal(run_command, name, "hard", m, gamma)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("greedy", FAST_GREEDY_STEPS)
def test_solve_reaches_optimum_with_each_greedy_step(run_command, greedy):
    for m in (1, "inf"):
        assert_optimal(run_command, FROZEN_LAKE, greedy, m, 0.999)


@pytest.mark.slow
@pytest.mark.parametrize("name", exact.TOY_TEXT)
@pytest.mark.parametrize("greedy", FAST_GREEDY_STEPS)
def test_solve_reaches_optimum_for_all_combinations(run_command, name, greedy):
    for m in (1, 5, "inf"):
        for gamma in (0.9, 0.99, 0.999):
            assert_optimal(run_command, name, greedy, m, gamma)


def test_solve_reaches_regularised_optimum_with_fixed_temperature(run_command):
    greedy_flags = "--greedy entropy --greedy.temperature 0.5 --greedy.decay 1"
    arguments = f"{FROZEN_LAKE} --gamma 0.9 {greedy_flags} --json"
    expected = load_gymnasium_mdp(FROZEN_LAKE).solve_soft_optimal_values(0.9, 0.5)
    assert_allclose(json.loads(run_command(arguments))["values"], expected, atol=1e-6)


def test_solve_uses_double_precision_for_custom_mdp(run_command):
    last_row = run_command("custom.py:make --gamma 0.999").splitlines()[-1]
    assert last_row.split() == ["0", "333.333333", "0"]


def test_solve_reports_no_convergence_and_exits_with_1_on_timeout(run_command, capsys):
    with pytest.raises(SystemExit) as exit_info:
        run_command(f"{FROZEN_LAKE} --m 1 --seconds 1e-9 --json")
    stdout, stderr = capsys.readouterr()
    assert exit_info.value.code == 1
    assert json.loads(stdout)["converged"] is False
    assert "not converged" in stderr


def test_help_lists_every_greedy_step_and_field():
    assert solve.GREEDY_NAMES.split(", ") == list(exact.GREEDY)
    assert set(solve.GREEDY_FIELD_HELP) == {
        name for step in exact.GREEDY.values() for name in vars(step)
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("Hopper-v5", "unknown tabular MDP 'Hopper-v5'"),
        ("brax:ant", "unknown tabular MDP 'brax:ant'; choose from FrozenLake-v1"),
        ("custom.py:raise_error", "custom factory failed"),
        ("custom.py:return_integer", "must return a TableEnvironment"),
        ("custom.py:missing", "cannot load"),
        ("custom.py:make+mass=0.8..1.2", "cannot load"),
        (f"{FROZEN_LAKE} --gamma 1", "gamma must be"),
        (f"{FROZEN_LAKE} --gamma nan", "gamma must be"),
        (f"{FROZEN_LAKE} --m 1.5", "m must be"),
        (f"{FROZEN_LAKE} --seconds 0", "seconds must be"),
        (f"{FROZEN_LAKE} --greedy clop", "did you mean 'clip'"),
        (f"{FROZEN_LAKE} --greedy.rate 0.1", "hard has no field rate; its fields: epsilon"),
        (f"{FROZEN_LAKE} --greedy trust-region --greedy.max-kl 0", "max_kl must be"),
    ],
)
def test_solve_rejects_invalid_arguments(run_command, arguments, message):
    with pytest.raises(InputError, match=message):
        run_command(arguments)
