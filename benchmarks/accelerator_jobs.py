"""Jobs of accelerator.py. Each takes a `harness.Clock` and returns a row."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time

import harness
import trainers
from harness import select_size

EPISODE_COUNT = 10


def set_compiler_options(options):
    from mosopi_jax.numerics.backend import get_platform
    from mosopi_jax.runs.execution import compilation

    compilation.COMPILER_OPTIONS[get_platform()] = (
        compilation.COMPILER_OPTIONS.get(get_platform(), {}) | options
    )


def run_train_command(clock, argv, compiler_options=None):
    """Run `mosopi train` with `argv`, holding the timing lock after its first iteration."""
    import mosopi_jax as mosopi
    from mosopi_jax import cli
    from mosopi_jax.runs.execution.batch import RunBatch

    set_compiler_options(compiler_options or {})
    train_until, row, stack = RunBatch.train_until, {}, contextlib.ExitStack()

    def train_and_acquire_lock(batch, stop):
        train_until(batch, stop)
        if "first_iteration_seconds" not in row:
            row["first_iteration_seconds"] = round(clock(), 1)
            stack.enter_context(clock.acquire_timing_lock())

    RunBatch.train_until = train_and_acquire_lock
    with tempfile.TemporaryDirectory() as run_directory:
        options = [*select_size([], ["--steps=256"]), "--out", run_directory]
        with stack, contextlib.redirect_stdout(None):
            command_start_time = time.monotonic()
            if status := cli.main(["train", *argv, *options]):
                raise RuntimeError(f"mosopi train exited with status {status}")
            row["seconds"] = round(clock(), 1)
        metrics = mosopi.load_metrics(run_directory)
        time_offset = command_start_time - clock.start_time  # adds imports, and removes the pause
        row["curve"] = [
            [round(entry["seconds"] + time_offset, 1), entry["step"], round(mean_return, 1)]
            for entry in metrics
            if (mean_return := entry.get("eval_return")) is not None
        ]
        row["blow_ups"] = sum(entry["blow_ups"] for entry in metrics)
        if (env_name := argv[argv.index("--env") + 1]).endswith("-v5"):
            row["gymnasium_return"] = _evaluate_in_gymnasium(run_directory, env_name)
    return row


def _evaluate_in_gymnasium(run_directory, env_name):
    import jax

    import mosopi_jax as mosopi

    policy = jax.device_put(mosopi.load_policy(run_directory), jax.devices("cpu")[0])
    returns = [
        harness.compute_gymnasium_return(policy, env_name, seed) for seed in range(EPISODE_COUNT)
    ]
    return round(statistics.fmean(returns))


def measure_throughput(clock, preset, env_name, overrides, run_count=1):
    """Return the environment steps per second of each run, on the warp engine."""
    trainer = trainers.train_preset(
        preset, env_name, harness.FIRST_SEED, "warp", overrides, run_count=run_count
    )
    next(trainer)
    with clock.acquire_timing_lock():
        row = trainers.measure_throughput(clock, trainer, duration=select_size(1.5, 0.1))
    return {"steps_per_second": row["steps_per_second"]}


def resume_on_cpu(clock, env_name):
    """Train briefly and resume the checkpoint on a CPU. Return the evaluation on each device."""
    import mosopi_jax as mosopi

    command = [sys.executable, "-m", "mosopi_jax"]
    train_argv = ["train", "moppo", "--env", env_name, "--engine", "warp", "--final-pace", "1e-6"]
    with tempfile.TemporaryDirectory() as run_directory:
        train_argv += ["--steps", select_size("500k", "256"), "--out", run_directory]
        subprocess.run([*command, *train_argv], check=True)
        before = mosopi.load_metrics(run_directory)[-1]
        resume_command = [*command, "resume", run_directory, "--steps", str(before["step"] + 1)]
        subprocess.run(resume_command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True)
        after = mosopi.load_metrics(run_directory)[-1]
    return {"trained_return": before["eval_return"], "resumed_return": after["eval_return"]}


def run_tests(clock):
    """Run the quick tests on the default device, and return pytest's summary."""
    selection = select_size(["--maxprocesses=12"], ["tests/optimisation/test_temperature.py"])
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "--quiet", "--tb=short", *selection],
        cwd=harness.ROOT,
        stdout=subprocess.PIPE,
        text=True,
    )
    print(process.stdout, file=sys.stderr)
    return {"passed": process.returncode == 0, "summary": process.stdout.splitlines()[-1]}
