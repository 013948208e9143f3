"""Run directories at `gs://` URLs, on an emulator, and the rejection of other URLs."""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from probes import assert_trees_close, get_small_overrides
from runs.gcs_emulator import BUCKET, FORBIDDEN_BUCKET, run_with_emulator

import mosopi_jax as mosopi
from mosopi_jax.cli import main
from mosopi_jax.runs.storage import lease
from mosopi_jax.runs.storage.atomic_write import write_atomically
from mosopi_jax.runs.storage.checkpoints import CheckpointStore
from mosopi_jax.runs.storage.directory import RunDirectory

URL = f"gs://{BUCKET}/runs/first"


def shorten_lease_timeout():
    lease.LEASE_RENEWAL_SECONDS, lease.LEASE_TIMEOUT_SECONDS = 0.05, 1.0


def list_checkpoints(emulator):
    prefix = "runs/first/checkpoints/"
    return {name.split("/")[3] for name in emulator.objects if name.startswith(prefix)}


def read_metrics(directory):
    return [row | {"seconds": 0} for row in RunDirectory(directory).read_rows()]


def train_run(out, *flags):
    algorithm_flags = [f"--{path}={value}" for path, value in get_small_overrides("ppo").items()]
    env_flags = ["--env=InvertedPendulum-v5", "--episode-length=10", "--eval-episodes=2"]
    assert (
        main(
            ["train", "ppo", *env_flags, *algorithm_flags, f"--out={out}", "--horizon=256", *flags]
        )
        == 0
    )


@pytest.mark.parametrize("url", ["s3://bucket/x", "S3:/bucket/x", "file:///x", "https://host/x"])
def test_every_command_rejects_unsupported_url_schemes(url, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for argv in (
        ["train", "ppo", "--env=garnet:5x2", "--out", url],
        ["train", "--config", url],
        ["resume", url],
        ["eval", url],
        ["plot", url, "--out", "curves.png"],
        ["plot", ".", "--out", f"{url}.png"],
        ["render", ".", "--out", f"{url}.gif"],
        ["export", ".", "--out", f"{url}.onnx"],
    ):
        assert main(argv) == 2
        assert "unsupported URL" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@run_with_emulator
def test_remote_directory_validates_urls_excludes_writers_and_buffers_rows(emulator):
    shorten_lease_timeout()
    for url in ("gs:/bucket/x", "GS://bucket/x", Path(URL), "gs://", f"{URL}*", f"{URL}/../x"):
        with pytest.raises(mosopi.InputError, match="unsupported URL"):
            RunDirectory(url)
    with pytest.raises(mosopi.InputError, match="cannot access"):
        RunDirectory(f"gs://{FORBIDDEN_BUCKET}/run")
    with (
        pytest.raises(mosopi.InputError, match="cannot write"),
        RunDirectory("gs://none/run").acquire_lock(),
    ):
        pass
    with write_atomically(f"{URL}.png", ".png") as temporary_path:
        temporary_path.write_bytes(b"image")
    assert emulator.objects["runs/first.png"][1] == b"image"

    # A live writer excludes others, and its appends are buffered.
    rows = [{"run": 0, "step": step, "seconds": 1} for step in range(50)]
    with (directory := RunDirectory(URL)).acquire_lock():
        with (
            pytest.raises(mosopi.InputError, match="another process"),
            RunDirectory(URL).acquire_lock(),
        ):
            pass
        for row in rows:
            directory.append_rows([row])
    assert RunDirectory(URL).read_rows() == rows
    assert sum(name.endswith("metrics.jsonl") for name, _ in emulator.write_log) == 2
    assert "runs/first/.lock" not in emulator.objects

    # Exactly one contender takes an expired lease.
    def acquire_lease(_):
        try:
            with RunDirectory(URL).acquire_lock():
                time.sleep(0.5)
        except mosopi.InputError:
            return False
        return True

    emulator.write_object("runs/first/.lock", b"token of a killed process")
    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(acquire_lease, range(3))) == 1

    # A writer that has lost its lease changes nothing.
    with (
        pytest.raises(OSError, match="taken over"),
        (directory := RunDirectory(URL)).acquire_lock(),
    ):
        emulator.write_object("runs/first/.lock", b"token of the successor")
        expected_objects = dict(emulator.objects)
        time.sleep(4 * lease.LEASE_RENEWAL_SECONDS)
        directory.write_rows([])
    assert emulator.objects == expected_objects


@pytest.mark.slow
@run_with_emulator
def test_every_command_works_on_a_remote_directory(emulator):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    shorten_lease_timeout()
    train_run("local", "--steps=256", "--checkpoint-every=64")
    train_run(URL, "--steps=192", "--checkpoint-every=64", "--tensorboard")
    assert list_checkpoints(emulator) == {"128", "192"}
    assert main(["train", "--config", URL, "--out", URL]) == 2

    # Preemption during a save leaves the lease, and a checkpoint without its commit marker.
    emulator.write_object("runs/first/.lock", b"token of a killed process")
    del emulator.objects["runs/first/checkpoints/192/commit_success.txt"]
    assert CheckpointStore(RunDirectory(URL).path, 0).restore_latest("state")[::2] == (128, [])
    result = mosopi.resume(URL, steps=256, progress=False)
    assert str(result.out) == URL
    assert list_checkpoints(emulator) == {"192", "256"}
    assert read_metrics(URL) == read_metrics("local")
    assert_trees_close(mosopi.load_policy(URL), mosopi.load_policy("local"))
    assert "runs/first/superseded-metrics.jsonl" in emulator.objects

    (event_file,) = (name for name in emulator.objects if "tfevents" in name)
    Path("events").write_bytes(emulator.objects[event_file][1])
    event_steps = [event.step for event in LegacyEventFileLoader("events").Load()]
    assert event_steps == [row["step"] for row in read_metrics(URL)]
    write_times = [
        timestamp for name, timestamp in emulator.write_log if name == "runs/first/metrics.jsonl"
    ]
    assert min(later - earlier for earlier, later in itertools.pairwise(write_times)) >= 1

    child_url = f"gs://{BUCKET}/runs/second"
    assert main(["train", "--config", URL, "--init-from", URL, "--out", child_url]) == 0
    assert json.loads(emulator.objects["runs/second/config.json"][1])["init_from"] == URL
    directories = {row["folder"] for row in mosopi.load_metrics(f"gs://{BUCKET}/runs/", URL)}
    assert directories == {URL, child_url}
    assert main(["eval", URL, "--episodes=2"]) == 0
    for command, name in (("plot", "curves.png"), ("export", "policy.onnx")):
        assert main([command, URL, "--out", f"gs://{BUCKET}/{name}"]) == 0
        assert emulator.objects[name][1]
    assert main(["render", URL, "--out", f"gs://{BUCKET}/video.gif", "--size=32x32"]) == 0
    assert emulator.objects["video.gif"][1].startswith(b"GIF")

    # A committed checkpoint that is corrupt is renamed, as on a file system.
    emulator.write_object("runs/first/checkpoints/256/state/checksum/0", b"corrupt")
    mosopi.resume(URL, progress=False)
    assert list_checkpoints(emulator) == {"192", "256", "damaged-256"}
    assert read_metrics(URL) == read_metrics("local")
