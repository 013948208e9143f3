"""Run directories that are opened under another `JAX_ENABLE_X64`."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from commands import TARGET_TRACKING_ENV, read_directory
from probes import assert_trees_close, make_small_algorithm

import mosopi_jax as mosopi
from mosopi_jax.cli import main

ARCHIVES = sorted(Path(__file__).parents[1].glob("golden/format1/*.tar.xz"))


def train_run(env_name, preset, **options):
    env = mosopi.make(env_name, episode_length=10)
    algo = make_small_algorithm(preset, env)
    return mosopi.sweep(algo, env, steps=64, eval_episodes=2, progress=False, **options)


def assert_resume_is_rejected(directory, stored_x64):
    (directory / ".lock").touch()
    expected_contents = read_directory(directory)
    with pytest.raises(mosopi.InputError, match=f"set JAX_ENABLE_X64={stored_x64:d} to resume"):
        mosopi.resume(directory, steps=100_000, trust_code=True, progress=False)
    assert read_directory(directory) == expected_contents


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_resume_rejects_golden_run_in_double_precision(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path, filter="data")
    with jax.enable_x64():
        assert_resume_is_rejected(tmp_path, stored_x64=False)


@pytest.mark.slow
@pytest.mark.parametrize("stored_x64", [False, True])
def test_resume_rejects_and_load_policy_converts_other_precision(stored_x64, tmp_path):
    with jax.enable_x64(stored_x64):
        expected_policy = train_run("garnet:20x4", "ppo", out=tmp_path).runs[0].policy
    with jax.enable_x64(not stored_x64):
        assert_resume_is_rejected(tmp_path, stored_x64)
        assert_trees_close(mosopi.load_policy(tmp_path), expected_policy, tolerance=1e-6)
        assert main(["eval", str(tmp_path), "--episodes=2"]) == 0
        assert np.isfinite(train_run("garnet:20x4", "ppo", init_from=tmp_path).runs[0].eval_return)


@pytest.mark.slow
def test_error_names_x64_flag_when_observation_dtype_changes(tmp_path, capsys):
    train_run(TARGET_TRACKING_ENV, "ppo", out=tmp_path)
    with jax.enable_x64():
        assert main(["eval", str(tmp_path)]) == 2
        assert "set JAX_ENABLE_X64=0" in capsys.readouterr().err
        with pytest.raises(mosopi.InputError, match="set JAX_ENABLE_X64=0"):
            train_run(TARGET_TRACKING_ENV, "ppo", init_from=tmp_path)
