"""Shared, edited and resumed run directories: code needs consent, and no data is lost."""

import json
import shutil
import sys

import jax
import numpy as np
import pytest
from commands import read_directory, read_metrics
from probes import TargetTrackingEnv, make_small_algorithm

import mosopi_jax as mosopi
from mosopi_jax.cli import main
from mosopi_jax.config import trust
from mosopi_jax.runs.storage.directory import RunDirectory
from mosopi_jax.runs.storage.policies import load_policy_checkpoint
from mosopi_jax.runs.storage.tensorboard import _read_wall_times
from mosopi_jax.training.scoring import evaluate_policy

CUSTOM_SOURCE = """
import pathlib
import mosopi_jax as mosopi
from probes import TargetTrackingEnv

pathlib.Path(__file__).with_name("imported").touch()

class Step(mosopi.greedy.Clip):
    pass

def make():
    return TargetTrackingEnv(failure_probability=0.2)
"""


@pytest.fixture(scope="module")
def original_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    (root / "custom.py").write_text(CUSTOM_SOURCE)
    env = mosopi.make(f"{root}/custom.py:make")
    algo = make_small_algorithm("ppo", env, greedy=f"{root}/custom.py:Step")
    mosopi.sweep(algo, env, steps=320, out=root / "run", tensorboard=True, progress=False)
    return root


@pytest.fixture
def trusted_directory(original_root, tmp_path):
    """A copy of the run directory, whose custom code this user has already named."""
    return shutil.copytree(original_root / "run", tmp_path / "run")


@pytest.fixture
def untrusted_directory(original_root, trusted_directory, tmp_path):
    """A copy whose custom code is at a path that this user has never named."""
    (tmp_path / "custom.py").write_text(CUSTOM_SOURCE)
    config_path = trusted_directory / "config.json"
    config_path.write_text(config_path.read_text().replace(str(original_root), str(tmp_path)))
    return trusted_directory


def edit_config(directory, edit):
    config = json.loads((directory / "config.json").read_text())
    edit(config)
    (directory / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    "command",
    [
        "eval RUN",
        "resume RUN",
        "render RUN --out RUN.gif",
        "train --config RUN --help",
        "train ppo --env garnet:3x2 --init-from RUN --out RUN2",
    ],
)
def test_command_imports_no_untrusted_code_without_consent(untrusted_directory, command, capsys):
    assert (
        main([argument.replace("RUN", str(untrusted_directory)) for argument in command.split()])
        == 2
    )
    assert "--trust-code" in capsys.readouterr().err
    assert not (untrusted_directory.parent / "imported").exists()


def test_policy_loads_and_exports_without_its_greedy_step(untrusted_directory, original_root):
    observations = np.eye(3, dtype="float32")
    expected = mosopi.load_policy(original_root / "run")(observations)
    np.testing.assert_array_equal(mosopi.load_policy(untrusted_directory)(observations), expected)
    mosopi.export(untrusted_directory, untrusted_directory.parent / "policy.onnx")
    assert not (untrusted_directory.parent / "imported").exists()


def test_consent_persists_outside_run_directory(untrusted_directory, monkeypatch):
    expected_contents = read_directory(untrusted_directory)
    assert main(["eval", str(untrusted_directory), "--trust-code"]) == 0
    assert (untrusted_directory.parent / "imported").exists()
    monkeypatch.setattr(trust, "_trusted_in_process", set())
    assert main(["eval", str(untrusted_directory)]) == 0
    assert read_directory(untrusted_directory) == expected_contents


def test_edited_environment_is_rejected_without_env_flag(untrusted_directory, capsys):
    source_path = untrusted_directory.parent / "custom.py"
    source_path.write_text(
        CUSTOM_SOURCE.replace(
            "Env(failure_probability", "Env(reward_scale=2.0, failure_probability"
        )
    )
    for command in ("eval", "resume"):
        assert main([command, str(untrusted_directory), "--trust-code"]) == 2
        assert "its arrays changed; its source changed" in capsys.readouterr().err
    assert main(["resume", str(untrusted_directory), "--env", f"{source_path}:make"]) == 0
    assert main(["eval", str(untrusted_directory)]) == 0
    del sys.modules[str(source_path)]


def test_policy_keeps_action_units_when_env_bounds_differ(trusted_directory):
    class WideBoundsEnv(TargetTrackingEnv):
        action_space = mosopi.Box(-10, 30)

    policy = mosopi.load_policy(trusted_directory)
    expected, actual = (
        evaluate_policy(policy, env, jax.random.key(0), 4).episode_return
        for env in (TargetTrackingEnv(), WideBoundsEnv())
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda config: config.update(eval_every=0), "eval_every must be at least 1"),
        (lambda config: config.update(batches=[[0, 1]]), "every run once"),
        (lambda config: config["runs"][0].update(seed=-1), "seed must be at least 0"),
        (
            lambda config: config["algorithm"]["policy"]["network"].update(activation="relu"),
            "trained with policy.network.activation 'tanh'",
        ),
    ],
)
def test_edited_config_is_validated(trusted_directory, edit, message):
    edit_config(trusted_directory, edit)
    for open_run in (mosopi.load_policy, mosopi.resume):
        with pytest.raises(mosopi.InputError, match=message):
            open_run(trusted_directory)


def test_resume_keeps_rows_versions_wall_times_and_foreign_files(trusted_directory):
    def read_wall_times():
        [path] = (trusted_directory / "tensorboard" / "run0").glob("events.out.tfevents.*[0-9]")
        return _read_wall_times(path)

    old_rows, old_wall_times = read_metrics(trusted_directory), read_wall_times()
    (trusted_directory / "metrics.jsonl").write_text(
        (trusted_directory / "metrics.jsonl").read_text().rstrip()
    )
    (
        foreign_path := trusted_directory / "tensorboard" / "run0" / "events.out.tfevents.1.host"
    ).write_text("foreign contents")
    edit_config(trusted_directory, lambda config: config["versions"].update(jax="0.0.1"))
    assert len(mosopi.load_metrics(trusted_directory)) == len(old_rows)
    mosopi.resume(trusted_directory, steps=640, progress=False)
    assert read_metrics(trusted_directory)[: len(old_rows)] == old_rows
    assert len(old_wall_times) == len(old_rows)
    assert old_wall_times.items() < read_wall_times().items()
    assert foreign_path.read_text() == "foreign contents"
    assert json.loads((trusted_directory / "config.json").read_text())["versions"]["jax"] == "0.0.1"


def test_resume_archives_old_rows_when_checkpoints_are_missing(trusted_directory):
    old_metrics_text = (trusted_directory / "metrics.jsonl").read_text()
    shutil.rmtree(trusted_directory / "checkpoints")
    mosopi.resume(trusted_directory, progress=False)
    assert (trusted_directory / "superseded-metrics.jsonl").read_text() == old_metrics_text


def test_best_policy_has_fewest_failed_episodes(trusted_directory):
    evaluations = [row for row in read_metrics(trusted_directory) if "eval_failures" in row]
    assert len({row["eval_failures"] for row in evaluations}) > 1
    best_row = min(evaluations, key=lambda row: (row["eval_failures"], -row.get("eval_return", 0)))
    directory = RunDirectory(trusted_directory)
    policies = load_policy_checkpoint(directory, directory.read_sweep_config(), 0)
    assert policies.best_failures == best_row["eval_failures"]
    assert policies.best_return == pytest.approx(best_row["eval_return"])
