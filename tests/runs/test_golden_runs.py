"""Every later release loads and resumes the run directories that a release wrote."""

import collections
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import mosopi_jax as mosopi
from mosopi_jax.runs.execution.batch import RunBatch
from mosopi_jax.runs.storage.migrations import FORMAT_VERSION

ARCHIVES = sorted(Path(__file__).parents[1].glob("golden/format*/*.tar.xz"))
REQUIRED_MODULES = {"playground": "mujoco_playground", "gymnax": "gymnax"}
METADATA_NAMES = ("checksum", "format_version", "network_fields")


def get_run_name(archive):
    return archive.name.partition(".")[0]


def parametrize_archives(slow_names=()):
    parameters = [
        pytest.param(path, marks=pytest.mark.slow if get_run_name(path) in slow_names else ())
        for path in ARCHIVES
    ]
    ids = [f"{path.parent.name}-{get_run_name(path)}" for path in ARCHIVES]
    return pytest.mark.parametrize("archive", parameters, ids=ids)


@pytest.fixture
def directory(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path, filter="data")
    return tmp_path


def read_metrics(directory):
    return list(map(json.loads, (directory / "metrics.jsonl").read_text().splitlines()))


def count_values(arrays):
    return collections.Counter(np.concatenate([np.float64(array).ravel() for array in arrays]))


def read_stored_values(checkpoint):
    """Return the multiset of a stored state's numbers, which is independent of keys and layouts."""
    arrays = ocp.PyTreeCheckpointHandler(use_ocdbt=False).restore(checkpoint / "state")
    return count_values(array for name, array in arrays.items() if name not in METADATA_NAMES)


def test_golden_archives_exist():
    assert len(ARCHIVES) >= 6


@parametrize_archives()
def test_load_policy_reproduces_released_actions(directory):
    expected = json.loads((directory / "expected.json").read_text())
    observations = jax.tree.map(
        np.asarray, expected["observations"], is_leaf=lambda node: isinstance(node, list)
    )
    for name in ("latest", "best"):
        for run, actions in enumerate(expected[name]):
            policy = mosopi.load_policy(directory, run, best=name == "best")
            np.testing.assert_allclose(policy(observations), actions, atol=1e-5)
    assert len(mosopi.load_metrics(directory)) == len(read_metrics(directory))


@parametrize_archives(slow_names=["playground"])
def test_resume_restores_every_stored_value(archive, directory, monkeypatch):
    pytest.importorskip(REQUIRED_MODULES.get(get_run_name(archive), "jax"))
    stored = list(map(read_stored_values, sorted(directory.glob("checkpoints/*"))))
    restored, restore = [], RunBatch.restore

    def record_restored_values(batch, snapshot):
        restore(batch, snapshot)
        restored.append(count_values(jax.tree.leaves(batch.take_snapshot())))

    monkeypatch.setattr(RunBatch, "restore", record_restored_values)
    mosopi.resume(directory, trust_code=True, progress=False)
    for restored_values, stored_values in zip(restored, stored, strict=True):
        assert stored_values <= restored_values


@parametrize_archives(slow_names=["custom_task", "gymnax", "playground", "rollout", "sweep"])
def test_resume_extends_run_and_keeps_released_rows(archive, directory):
    pytest.importorskip(REQUIRED_MODULES.get(get_run_name(archive), "jax"))
    released_rows = read_metrics(directory)
    last_step = released_rows[-1]["step"]
    result = mosopi.resume(directory, steps=2 * last_step, trust_code=True, progress=False)
    assert read_metrics(directory)[: len(released_rows)] == released_rows
    assert json.loads((directory / "config.json").read_text())["format_version"] == FORMAT_VERSION
    assert mosopi.load_policy(directory, best=True)
    for run in result.runs:
        assert run.metrics[-1]["step"] == 2 * last_step
        assert np.isfinite(run.eval_return)
        assert not any(row["blow_ups"] for row in run.metrics)
