"""Helpers that run `mosopi`, in this process or in a subprocess, and read its run directory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import probes

from mosopi_jax.runs.storage.checkpoints import CheckpointStore

TARGET_TRACKING_ENV = f"{probes.__file__}:make_target_tracking_env"


def build_train_argv(preset, output_directory, *extra_argv):
    """Return the arguments of `mosopi` for a short run of a small algorithm."""
    run_flags = ["--env", TARGET_TRACKING_ENV, "--out", str(output_directory), "--steps", "1600"]
    overrides = probes.get_small_overrides(preset)
    algorithm_flags = [f"--{path}={value}" for path, value in overrides.items()]
    return ["train", preset, *run_flags, *algorithm_flags, *extra_argv]


def get_cpu_environment(device_count):
    return {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)}


def start_process(*argv, devices=1, **popen_options):
    """Start `mosopi` on `devices` CPU devices; with None, the command selects its devices."""
    return subprocess.Popen(
        [sys.executable, "-m", "mosopi_jax", *map(str, argv)],
        env=os.environ | (get_cpu_environment(devices) if devices else {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **popen_options,
    )


def wait_for_exit(process, expected_status=0):
    """Return the standard output and standard error of `process`."""
    try:
        stdout, stderr = process.communicate(timeout=500)
    finally:
        process.kill()
    assert process.returncode == expected_status, stdout + stderr
    return stdout, stderr


def _reject_json_constant(constant):
    raise ValueError(f"{constant} is not strict JSON")


def read_metrics(run_directory):
    """Return the rows of `metrics.jsonl`, without their `seconds` column."""
    lines = (Path(run_directory) / "metrics.jsonl").read_text().splitlines()
    rows = [json.loads(line, parse_constant=_reject_json_constant) for line in lines]
    assert all(row.pop("seconds") > 0 for row in rows)
    return rows


def read_checkpoint(run_directory, batch_index=0):
    """Return the step of the latest checkpoint, and the arrays of its state and its policies."""
    store = CheckpointStore(Path(run_directory), batch_index)
    step, items, corrupt_steps = store.restore_latest("state", "policies")
    assert not corrupt_steps
    return step, items


def read_directory(directory):
    """Return the contents of every file under `directory`, by path."""
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}
