"""`mosopi` in subprocesses: killed, signalled, on several devices, and on several hosts."""

import random
import shutil
import signal
import socket
import time

import jax
import numpy as np
import pytest
from commands import build_train_argv, read_checkpoint, read_metrics, start_process, wait_for_exit
from probes import assert_trees_close

SWEEP_FLAGS = ("--seeds", "3", "--sweep", "final_pace=0.3,0.5")
LONG_RUN_FLAGS = ("--steps", "32k", "--checkpoint-every", "480")
SHORT_RUN_FLAGS = ("--steps", "128", "--horizon", "256")


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.001)


def count_rows(directory):
    path = directory / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def list_uncommitted(directory):
    return {path.name for path in directory.glob("checkpoints/*tmp*")}


@pytest.mark.parametrize(
    ("preset", "flags", "kill_count"),
    [
        pytest.param("moppo", ("--steps", "6400", "--stagger"), 2, marks=pytest.mark.slow),
        *(
            pytest.param(preset, flags, 20, marks=pytest.mark.slow)
            for preset in ("moppo", "ppo")
            for flags in ((), SWEEP_FLAGS)
        ),
    ],
)
def test_resumed_run_equals_uninterrupted_run_after_random_kills(
    preset, flags, kill_count, tmp_path
):
    uninterrupted, killed = tmp_path / "uninterrupted", tmp_path / "killed"
    argv = build_train_argv(preset, uninterrupted, *LONG_RUN_FLAGS, *flags)
    wait_for_exit(start_process(*argv, devices=None))
    generator, kills_during_save = random.Random(0), 0
    row_thresholds = generator.sample(range(int(0.8 * count_rows(uninterrupted))), kill_count)
    argv = build_train_argv(preset, killed, *LONG_RUN_FLAGS, *flags)
    for kill_index, row_threshold in enumerate(sorted(row_thresholds)):
        stale_names, process = list_uncommitted(killed), start_process(*argv, devices=None)
        if kill_index == 0:  # before any checkpoint
            wait_until((killed / "config.json").exists, process)
        else:
            min_row_count = max(row_threshold, count_rows(killed) + 1)
            wait_until(lambda minimum=min_row_count: count_rows(killed) >= minimum, process)
            if kill_index % 2:
                wait_until(lambda stale=stale_names: list_uncommitted(killed) - stale, process)
            else:
                time.sleep(generator.uniform(0, 0.1))
        process.kill()
        wait_for_exit(process, -signal.SIGKILL)
        kills_during_save += bool(list_uncommitted(killed) - stale_names)
        argv = ["resume", killed]
    wait_for_exit(start_process(*argv, devices=None))
    assert kills_during_save
    assert read_metrics(killed) == read_metrics(uninterrupted)
    assert_trees_close(read_checkpoint(killed), read_checkpoint(uninterrupted))


@pytest.mark.parametrize(
    "signal_number",
    [
        pytest.param(signal.SIGINT, marks=pytest.mark.slow),
        pytest.param(signal.SIGHUP, marks=pytest.mark.slow),
        signal.SIGTERM,
    ],
)
def test_signal_saves_checkpoint_and_prints_resume_command(signal_number, tmp_path):
    directory = tmp_path / "my run"
    argv = build_train_argv("moppo", directory, "--steps", "1M", "--eval-every", "320")
    process = start_process(*argv)
    wait_until(lambda: count_rows(directory), process)
    if signal_number == signal.SIGTERM:
        _, stderr = wait_for_exit(start_process("resume", directory), 2)
        assert "another process is writing" in stderr
    process.send_signal(signal_number)
    stdout, stderr = wait_for_exit(process, 128 + signal_number)
    saved_step, _ = read_checkpoint(directory)
    assert f"Saved at step {saved_step:,}. To resume: mosopi resume '{directory}'" in stdout
    assert stderr == ""
    assert saved_step >= read_metrics(directory)[-1]["step"]


def assert_runs_close(directory, expected_directory):
    rows, expected_rows = read_metrics(directory), read_metrics(expected_directory)
    for row, expected_row in zip(rows, expected_rows, strict=True):
        assert row == pytest.approx(expected_row, rel=1e-5, abs=1e-5)
    _, (state, _) = read_checkpoint(directory)
    _, (expected_state, _) = read_checkpoint(expected_directory)
    assert jax.tree.map(np.shape, state) == jax.tree.map(np.shape, expected_state)


parametrize_layouts = pytest.mark.parametrize(
    ("preset", "flags"),
    [("moppo", (*SWEEP_FLAGS, "--stagger")), ("moppo", ()), ("ppo", ("--stagger",))],
    ids=["six moppo runs", "one moppo run", "one ppo run"],
)


@pytest.mark.slow
@parametrize_layouts
@pytest.mark.usefixtures("double_precision")
def test_checkpoint_resumes_on_another_device_count(preset, flags, tmp_path):
    for train_devices, resume_devices in [(4, 1), (1, 4)]:
        directory = tmp_path / f"from{train_devices}"
        argv = build_train_argv(preset, directory, *SHORT_RUN_FLAGS, *flags)
        stdout, stderr = wait_for_exit(start_process(*argv, devices=train_devices))
        assert ("4 x cpu" in stdout, stderr) == (train_devices == 4, "")
        shutil.copytree(directory, tmp_path / f"half{train_devices}")
        wait_for_exit(start_process("resume", directory, "--steps", "256", devices=resume_devices))
    assert_runs_close(tmp_path / "half4", tmp_path / "half1")
    assert_runs_close(tmp_path / "from4", tmp_path / "from1")


def run_on_two_hosts(*argv):
    """Return the standard output of each of two processes with two devices each."""
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe_socket.getsockname()[1]}"
    processes = [
        start_process(*argv, "--distributed", f"{address},2,{index}", devices=2) for index in (0, 1)
    ]
    try:
        return [wait_for_exit(process)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
@parametrize_layouts
@pytest.mark.usefixtures("double_precision")
def test_two_hosts_train_and_resume_with_one_writer(preset, flags, tmp_path):
    argv = build_train_argv(preset, tmp_path / "two", *SHORT_RUN_FLAGS, *flags)
    primary_stdout, secondary_stdout = run_on_two_hosts(*argv)
    assert "4 x cpu" in primary_stdout
    assert "step" not in secondary_stdout
    run_on_two_hosts("resume", tmp_path / "two", "--steps", "256")
    argv = build_train_argv(preset, tmp_path / "one", *SHORT_RUN_FLAGS, *flags, "--steps", "256")
    wait_for_exit(start_process(*argv))
    assert_runs_close(tmp_path / "two", tmp_path / "one")
