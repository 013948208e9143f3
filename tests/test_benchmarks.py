"""The harness of `benchmarks/` and `experiments/`, and a smoke test of the GPU benchmarks."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

import mosopi_jax as mosopi
from mosopi_jax.part import number

ROOT = Path(__file__).parents[1]


@pytest.fixture
def import_script(monkeypatch):
    for directory in ("benchmarks", "experiments"):
        monkeypatch.syspath_prepend(ROOT / directory)
    return importlib.import_module


@pytest.fixture
def harness(import_script):
    return import_script("harness")


def select_machine(monkeypatch, harness, machine):
    setup = {"machine": machine, "revision": "release 1", "versions": {"jax": "2"}}
    monkeypatch.setattr(harness, "get_setup", lambda: setup)


def test_record_deletes_only_its_group_when_machine_changes(harness, tmp_path, monkeypatch):
    results = harness.Results("times", group_by=["env"], directory=tmp_path)
    select_machine(monkeypatch, harness, "old")
    for env_name, seed in (("a", 0), ("a", 1), ("b", 0)):
        results.record({"env": env_name, "seed": seed}, {})
    select_machine(monkeypatch, harness, "new")
    results.record({"env": "a", "seed": 0}, {})
    stored = [(row["env"], row["seed"], row["machine"]) for row in results.read()]
    assert stored == [("b", 0, "old"), ("a", 0, "new")]


@pytest.mark.parametrize(
    ("argv", "expected_seeds"), [([], [11, 12]), (["--restart"], [10, 11, 12]), (["--report"], [])]
)
def test_measure_missing_skips_stored_seeds(harness, tmp_path, argv, expected_seeds):
    results = harness.Results("times", directory=tmp_path)
    results.record({"seed": 10}, {"is_new": False})
    args = harness.create_parser("").parse_args(argv)
    results.measure_missing(args, [{}], lambda seed: {"is_new": True})
    assert [row["seed"] for row in results.read(is_new=True)] == expected_seeds


def test_write_table_replaces_only_the_marked_text(harness, tmp_path, monkeypatch):
    select_machine(monkeypatch, harness, "one core")
    page = tmp_path / "page.md"
    page.write_text("<!-- a -->\nold\n<!-- end -->\n<!-- b -->\nother\n<!-- end -->\n")
    table, rows = [[harness.format_median([1000, 1, 2])]], [harness.get_setup()]
    harness.write_table(page, "a", ["seconds"], table, rows)
    assert page.read_text() == (
        "<!-- a -->\n\n| seconds |\n| --- |\n| 2 (1 to 1,000) |\n\n"
        "Measured at release 1 with JAX 2, on one core.\n\n"
        "<!-- end -->\n<!-- b -->\nother\n<!-- end -->\n"
    )
    with pytest.raises(ValueError, match="<!-- c -->"):
        harness.write_table(page, "c", ["seconds"], table, rows)


@pytest.mark.parametrize(
    ("times", "timeouts", "expected"),
    [([30, 40], [90], "40 (30 to >90)"), ([30], [90, 90], ">90 (30 to >90)"), ([], [90], ">90")],
)
def test_race_marks_lower_bounds_when_runs_time_out(import_script, times, timeouts, expected):
    rows = [{"seconds": seconds, "reached": seconds in times} for seconds in times + timeouts]
    assert import_script("race").format_seconds(rows) == expected


class ClipWithNewField(mosopi.greedy.Clip):
    new_field: float = number(1.0, "A field that stored results do not have.")


def test_trial_fields_omit_a_new_field_only_at_its_default(import_script):
    get_fields = import_script("trials").get_non_default_fields
    assert get_fields(ClipWithNewField(epsilon=0.123)) == {"epsilon": 0.123}
    assert get_fields(ClipWithNewField(new_field=2.0)) == {"new_field": 2.0}


@pytest.mark.slow
def test_accelerator_benchmarks_record_each_item_once_on_cpu(tmp_path):
    pytest.importorskip("mujoco_playground")
    script = ROOT / "benchmarks" / "accelerator.py"
    command = [sys.executable, script, "--smoke-test", "--results", tmp_path, "--seconds", "3000"]
    subprocess.run(command, check=True)
    results = (tmp_path / "accelerator.jsonl").read_text()
    items = {json.loads(line)["item"] for line in results.splitlines()}
    assert items == {"main", "race", "variants", "checks", "sweep", "scaling"}
    subprocess.run(command, check=True, timeout=60)
    assert (tmp_path / "accelerator.jsonl").read_text() == results
