"""The memory that stored images take, and their checkpoints."""

import json
import os
import shutil
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import read_checkpoint, start_process, wait_for_exit
from probes import assert_trees_close, get_small_overrides, make_small_algorithm
from runs.gcs_emulator import BUCKET, run_with_emulator

import mosopi_jax as mosopi
from mosopi_jax.runs.datasets.loading import save_dataset
from mosopi_jax.runs.execution import memory
from mosopi_jax.runs.execution.batch import RunBatch
from mosopi_jax.runs.storage import chunked_array
from mosopi_jax.runs.storage.checkpoints import CheckpointStore
from mosopi_jax.runs.storage.migrations import migrate_config
from mosopi_jax.runs.storage.paths import parse_path

NETWORKS = {"policy.network": "mlp", "critic.network": "mlp"}


class NoiseImageEnv(mosopi.Environment):
    """Observes random images, and rewards action 1."""

    size: int = eqx.field(static=True, default=8)

    action_space = mosopi.Discrete(2)

    def reset(self, key):
        return jnp.zeros(()), jax.random.bits(key, (self.size, self.size, 4), "uint8")

    def step(self, state, action, key):
        return state, mosopi.Outcome(self.reset(key)[1], action)


def make_image_env():
    return NoiseImageEnv(episode_length=20)


def make_chunked_array(array):
    return chunked_array.ChunkedArray(array.shape, array.dtype, lambda rows: array[:, rows])


def save_images(store, step, images):
    store.save(step, {}, state={"counter": np.array([step]), "images": make_chunked_array(images)})
    store.wait_until_saved()


@pytest.mark.slow
def test_dqn_stores_100000_frame_stacks_in_under_4_gb():
    env = NoiseImageEnv(84, episode_length=200)
    algo = mosopi.presets.dqn(env)
    assert algo.source.capacity == 100_000
    analysis = RunBatch([algo], [0], env, 1000)._train_executable.result().memory_analysis()
    unaliased_bytes = analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    compiled_bytes = analysis.argument_size_in_bytes + analysis.temp_size_in_bytes + unaliased_bytes
    assert 100_000 * 84 * 84 * 4 < compiled_bytes < memory.estimate_run_bytes(algo, env)[0] < 3.5e9


@pytest.mark.parametrize("corruption", ["flip", "remove_chunk", "remove_item"])
def test_previous_checkpoint_is_restored_when_images_are_corrupt(corruption, tmp_path, monkeypatch):
    monkeypatch.setattr(chunked_array, "CHUNK_BYTES", 100)
    images = np.random.default_rng(0).integers(0, 256, (2, 11, 4, 4), "uint8")
    images[:, 3:6] = 0
    store = CheckpointStore(tmp_path, 0)
    save_images(store, 1, images)
    save_images(store, 2, ~images)
    np.testing.assert_array_equal(store.restore_latest("state").items[0]["images"], ~images)

    chunk_path = tmp_path / "checkpoints/2/images/images/c/0/3/0/0"
    if corruption == "flip":
        data = bytearray(chunk_path.read_bytes())
        data[len(data) // 2] ^= 1
        chunk_path.write_bytes(data)
    elif corruption == "remove_chunk":
        chunk_path.unlink()
    else:
        shutil.rmtree(tmp_path / "checkpoints/2/images")
    step, [arrays], corrupt_steps = store.restore_latest("state")
    assert (step, corrupt_steps) == (1, [2])
    np.testing.assert_array_equal(arrays["images"], images)


@pytest.mark.slow
@run_with_emulator
def test_images_and_datasets_round_trip_through_a_remote_directory(emulator):
    images = np.arange(64, dtype="uint8").reshape(1, 4, 4, 4)
    store = CheckpointStore(parse_path(f"gs://{BUCKET}/images"), 0)
    save_images(store, 1, images)
    np.testing.assert_array_equal(store.restore_latest("state").items[0]["images"], images)

    env, path = NoiseImageEnv(4), parse_path(f"gs://{BUCKET}/data.npz")
    arrays = {"obs": images, "next_obs": ~images, "action": [1], "reward": [1], "terminal": [0]}
    save_dataset(dataset := mosopi.load_dataset(arrays, env), path)
    assert_trees_close(mosopi.load_dataset(path, env), dataset)


def test_dataset_whose_final_observations_overflow_is_refused():
    env = make_image_env()
    images = np.random.default_rng(0).integers(0, 256, (2, 400, 8, 8, 4), "uint8")
    arrays = {"obs": images[0], "next_obs": images[1]}
    arrays |= dict.fromkeys(("actions", "rewards", "terminals"), np.zeros(400))
    with pytest.raises(mosopi.InputError, match=r"raise source\.capacity to 804"):
        mosopi.sweep(make_small_algorithm("moppo", env), env, dataset=arrays)


def test_format_1_runs_keep_both_observations():
    replay = {"kind": "replay", "newest_of": 1}
    runs = [{"overrides": {"source": source}} for source in ("rollout", "replay", replay)]
    config = {"format_version": 1, "env": "", "algorithm": {"source": replay}, "runs": runs}
    migrated = migrate_config(config)
    assert migrated["algorithm"]["source"]["deduplicate"] is False
    assert ["deduplicate" in json.dumps(run) for run in migrated["runs"]] == [False, True, True]


@pytest.mark.slow
def test_training_equals_plain_layout_and_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(chunked_array, "CHUNK_BYTES", 50_000)
    env = make_image_env()
    algo = mosopi.configure(mosopi.presets.moppo(env), NETWORKS | get_small_overrides("moppo"))
    options = {"seeds": 2, "horizon": 960, "eval_every": 320, "progress": False}
    whole = mosopi.sweep(algo, env, steps=960, out=tmp_path / "whole", **options)
    mosopi.sweep(algo, env, steps=640, out=tmp_path / "staged", **options)
    mosopi.resume(tmp_path / "staged", env=env, steps=960, progress=False)
    states = (read_checkpoint(tmp_path / name)[1][0] for name in ("staged", "whole"))
    assert_trees_close(*jax.tree.map(np.asarray, list(states)))

    plain_algo = mosopi.configure(algo, {"source.deduplicate": False})
    plain = mosopi.sweep(plain_algo, env, steps=960, out=tmp_path / "plain", **options)
    assert_trees_close(whole.runs[1].policy, plain.runs[1].policy, 1e-4)
    datasets = [mosopi.load_dataset(tmp_path / name, env, 1) for name in ("whole", "plain")]
    assert_trees_close(*datasets, 1e-4)

    # A run of one iteration holds its dataset, and its own 32 steps.
    larger_algo = mosopi.configure(algo, {"source.capacity": 1024})
    mosopi.sweep(larger_algo, env, steps=32, dataset=datasets[0], out=tmp_path / "child")
    child = mosopi.load_dataset(tmp_path / "child", env)
    is_inherited = np.arange(child.step_count) % 136 < 128
    np.testing.assert_array_equal(
        child.next_observations[is_inherited], datasets[0].next_observations
    )


@pytest.mark.slow
def test_images_that_are_sharded_by_environment_resume_on_two_devices(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    overrides = NETWORKS | get_small_overrides("moppo")
    flags = [f"--{path}={value}" for path, value in overrides.items()]
    images = np.random.default_rng(0).integers(0, 256, (2, 40, 8, 8, 4), "uint8")
    zeros = dict.fromkeys(("actions", "rewards", "terminals"), np.zeros(40))
    np.savez(tmp_path / "data.npz", obs=images[0], next_obs=images[1], **zeros)
    run_directory = tmp_path / "run"
    flags += ["--env", f"{__file__}:make_image_env", "--out", run_directory, "--horizon=256"]
    flags += ["--dataset", tmp_path / "data.npz"]
    wait_for_exit(start_process("train", "moppo", *flags, "--steps=128", devices=2))
    wait_for_exit(start_process("resume", run_directory, "--steps=256", devices=2))
    stored = mosopi.load_dataset(run_directory, make_image_env())
    is_from_dataset = np.arange(40 + 256) % 74 < 10
    np.testing.assert_array_equal(stored.next_observations[is_from_dataset], images[1])
