"""Starting and resuming a sweep. A single run is a sweep of size 1."""

import contextlib
import dataclasses
import importlib
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

from mosopi_jax import presets
from mosopi_jax.algorithm import Algorithm
from mosopi_jax.config.imports import current_import
from mosopi_jax.config.overrides import configure
from mosopi_jax.config.parsing import parse_bool, parse_int
from mosopi_jax.data.dataset import Dataset
from mosopi_jax.envs import Environment, check_shapes
from mosopi_jax.errors import InputError
from mosopi_jax.models.inference import Policy
from mosopi_jax.numerics.backend import has_accelerator
from mosopi_jax.runs.datasets.loading import (
    DatasetSource,
    describe_source,
    load_dataset,
    save_dataset,
)
from mosopi_jax.runs.driver import Driver
from mosopi_jax.runs.execution import memory
from mosopi_jax.runs.execution.evaluator import select_host_env
from mosopi_jax.runs.execution.layout import DeviceLayout
from mosopi_jax.runs.host_loop.metrics_log import Callback, MetricsLog
from mosopi_jax.runs.precision import check_precision
from mosopi_jax.runs.processes import is_primary_process, sync_processes
from mosopi_jax.runs.progress import ProgressReporter
from mosopi_jax.runs.results import Result
from mosopi_jax.runs.signals import defer_signals
from mosopi_jax.runs.specification.config import SweepConfig, parse_episode_count
from mosopi_jax.runs.specification.environment import Spaces, compute_env_hashes
from mosopi_jax.runs.specification.grid import Grid, list_runs
from mosopi_jax.runs.storage.checkpoints import CheckpointStore
from mosopi_jax.runs.storage.directory import RunDirectory
from mosopi_jax.runs.storage.paths import resolve_path
from mosopi_jax.runs.teacher import load_teacher
from mosopi_jax.runs.warm_start import WarmStart
from mosopi_jax.training.prefill import check_accepts_dataset, check_dataset_fits

_DEFAULT_EVALUATION_COUNT = 10
_FIELDS_SET_BY_RESUME = (
    "steps horizon eval_every tensorboard spaces env env_args env_hashes".split()
)


def sweep(
    algo: Algorithm,
    env: Environment,
    *,
    steps: int | None = None,
    seed: int = 0,
    seeds: int | Sequence[int] = 1,
    grid: Grid | None = None,
    out: str | os.PathLike | None = None,
    horizon: int | None = None,
    eval_every: int | None = None,
    eval_episodes: int = 10,
    checkpoint_every: int | None = None,
    init_from: str | os.PathLike | None = None,
    init_run: int | None = None,
    dataset: DatasetSource | None = None,
    dataset_run: int | None = None,
    teacher: str | os.PathLike | None = None,
    teacher_run: int | None = None,
    trust_code: bool = False,
    callback: Callback | None = None,
    tensorboard: bool = False,
    memory_gb: float | None = None,
    progress: bool = True,
    started: float | None = None,
) -> Result:
    """Train every seed of every configuration, with evaluations, metrics and checkpoints.

    Args:
        algo: The algorithm, which `grid` overrides.
        env: The environment to train and evaluate on.
        steps: Environment steps per run, rounded up to complete iterations. By default,
            `presets.default_steps(algo)`.
        seed: The first seed, if `seeds` is a count.
        seeds: The number of consecutive seeds, or a list of seeds.
        grid: A list of values for each field path, of which every combination is run; or a list
            of configurations, each a dictionary of overrides.
        out: A new or empty run directory, as a local path or a `gs://` URL. Without one, no
            metrics or checkpoints are written.
        horizon: The step at which schedules end; by default `steps`.
        eval_every: Steps between evaluations; by default a tenth of `horizon`. On an accelerator,
            for physics that is not evaluated on the native engine, the default is at least one
            episode of every environment.
        eval_episodes: Episodes per run in each evaluation.
        checkpoint_every: Steps between checkpoints; by default one is saved every minute.
        init_from: A run directory whose policy, critic, normalisers and temperature initialise
            the runs.
        init_run: The index of the run in `init_from`. By default its only run, or run i for run i.
        dataset: Transitions that fill the replay buffer of every run: an `.npz` file, a dictionary
            of arrays, a Minari dataset or a run directory, as for `load_dataset`.
        dataset_run: The index of the run in `dataset`, if that is the directory of a sweep.
        teacher: A run directory, whose latest policy the distillation step imitates.
        teacher_run: The index of the run in `teacher`; by default 0.
        trust_code: Consent to import code that `init_from`, `dataset` or `teacher` names and this
            user has not.
        callback: Called with each row of the metrics. Returning True requests that the row's run
            stop; runs that are vmapped together stop when all of them have been requested to.
        tensorboard: Whether to write the metrics as TensorBoard event files too. It needs `out`.
        memory_gb: The memory budget per device; by default 80% of the available memory.
        progress: Whether to print the progress and the result.
        started: The `time.monotonic` from which the `seconds` column counts; by default now.

    Returns:
        The metrics and the final policy of each run.

    Raises:
        InputError: An argument is invalid, or one run exceeds the memory budget.
    """
    start_time = started or time.monotonic()
    _check_not_importing()
    directory = None if out is None else RunDirectory(out)
    if directory:
        directory.check_empty()
    if init_from is None and init_run is not None:
        raise InputError(f"init_run needs init_from, the directory of that run; got {init_run}")
    if teacher is None and teacher_run is not None:
        raise InputError(f"teacher_run needs teacher, the directory of that run; got {teacher_run}")
    runs = list_runs(algo, seed, seeds, {} if grid is None else grid)
    algos = [configure(algo, run.overrides) for run in runs]
    steps = _parse_step_count(steps, "steps") or presets.default_steps(algo)
    horizon = _parse_step_count(horizon, "horizon") or steps
    _check_trainable(algos, env, max(steps, horizon))
    transitions = _load_training_data(algos, env, dataset, dataset_run, trust_code)
    eval_episodes = parse_episode_count(eval_episodes, "eval_episodes")
    default_eval_interval = _get_default_eval_interval(algo, env, horizon, eval_episodes)
    config = SweepConfig(
        env=env.name,
        env_args=env.make_arguments,
        engine=env.engine,
        episode_length=env.episode_length,
        steps=steps,
        horizon=horizon,
        eval_every=_parse_step_count(eval_every, "eval_every") or default_eval_interval,
        eval_episodes=eval_episodes,
        checkpoint_every=_parse_step_count(checkpoint_every, "checkpoint_every"),
        tensorboard=_validate_tensorboard(tensorboard, directory),
        init_from=None if init_from is None else str(resolve_path(RunDirectory(init_from).path)),
        init_run=None if init_run is None else parse_int(init_run, "init_run", at_least=0),
        dataset=None if dataset is None else describe_source(dataset, directory),
        dataset_run=None if dataset_run is None else parse_int(dataset_run, "dataset_run"),
        teacher=None if teacher is None else str(resolve_path(RunDirectory(teacher).path)),
        teacher_run=None if teacher_run is None else parse_int(teacher_run, "teacher_run"),
        algorithm=algo,
        runs=runs,
        batches=memory.partition_runs(algos, env, memory.get_memory_budget(memory_gb)),
        spaces=Spaces.from_env(env),
        env_hashes=compute_env_hashes(env),
    )
    _check_startable(config, trust_code)
    teacher_policy = load_teacher(config, env, trust_code)
    with (
        _create_directory(directory, config, transitions) if directory else contextlib.nullcontext()
    ):
        return _run_sweep(
            config, env, directory, callback, progress, start_time, teacher_policy, transitions
        )


def resume(
    path: str | os.PathLike,
    *,
    steps: int | None = None,
    env: Environment | str | None = None,
    env_args: dict[str, Any] | None = None,
    trust_code: bool = False,
    callback: Callback | None = None,
    tensorboard: bool = False,
    memory_gb: float | None = None,
    progress: bool = True,
    started: float | None = None,
) -> Result:
    """Continue a sweep from its latest checkpoints.

    Args:
        path: Its run directory, as a local path or a `gs://` URL.
        steps: Total environment steps per run, counted from the start; by default the stored
            value. A value past the horizon moves the horizon there, so the run continues on the
            schedules of a run of that length.
        env: An environment, or a name for `make`, to replace one that `make` did not build, or
            whose source has moved or been edited.
        env_args: Keyword arguments for `make`, which replace the stored ones of the same name.
        trust_code: Consent to import code that the directory names and this user has not.
        callback: Called with each new row of the metrics, as in `sweep`.
        tensorboard: Whether to start writing TensorBoard event files, earlier rows included.
        memory_gb: The memory budget per device; by default 80% of the available memory.
        progress: Whether to print the progress and the result.
        started: The `time.monotonic` from which the `seconds` column continues; by default now.

    Returns:
        The metrics, earlier rows included, and the final policy of each run.

    Raises:
        InputError: An argument is invalid, another process is writing the directory, or its
            checkpoints cannot be restored on this machine.
    """
    start_time = started or time.monotonic()
    _check_not_importing()
    directory = RunDirectory(path)
    directory.read_sweep_config(trust_code)  # raises before a lock file is created elsewhere
    with _lock_directory(directory):
        stored_config = directory.read_sweep_config()
        check_precision(directory)
        config = dataclasses.replace(
            stored_config,
            steps=_parse_step_count(steps, "steps") or stored_config.steps,
            tensorboard=_validate_tensorboard(tensorboard or stored_config.tensorboard, directory),
        )
        config, env = _resolve_environment(config, env, env_args, trust_code)
        if config.steps > stored_config.horizon >= stored_config.steps:
            config = _extend_horizon(config, env)
        _check_resumable(config, stored_config, env, directory, memory.get_memory_budget(memory_gb))
        teacher = load_teacher(config, env, trust_code)
        _write_config_changes(config, stored_config, directory)
        return _run_sweep(config, env, directory, callback, progress, start_time, teacher)


def _run_sweep(
    config: SweepConfig,
    env: Environment,
    directory: RunDirectory | None,
    callback: Callback | None,
    progress: bool,
    start_time: float,
    teacher: Policy | None,
    dataset: Dataset | None = None,
) -> Result:
    reporter = ProgressReporter(quiet=not (progress and is_primary_process()))
    metrics_log = MetricsLog(config, directory, reporter, callback, start_time)
    signal_context: Any = defer_signals() if directory else contextlib.nullcontext([])
    with signal_context as received_signals, reporter:
        reporter.report_start(config, directory)
        driver = Driver(
            config, env, directory, reporter, metrics_log, received_signals, teacher, dataset
        )
        result = driver.train_batches()
    reporter.report_result(result)
    return result


@contextlib.contextmanager
def _lock_directory(directory: RunDirectory) -> Iterator[None]:
    sync_processes()  # every process has validated the directory before it changes
    with directory.acquire_lock() if is_primary_process() else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def _create_directory(
    directory: RunDirectory, config: SweepConfig, dataset: Dataset | None
) -> Iterator[None]:
    """Write `config.json` and any `dataset` to a new run directory, and hold its lock."""
    config.to_json()  # raises if `config` is not serialisable, before the directory exists
    with _lock_directory(directory):
        if is_primary_process():
            directory.check_empty()
            if dataset:
                save_dataset(dataset, directory.dataset_path)
            directory.write_sweep_config(config)
        yield


def _get_default_eval_interval(
    algo: Algorithm, env: Environment, horizon: int, episode_count: int
) -> int:
    """An accelerator steps thousands of simulations in the time that an evaluation steps ten."""
    engine = (select_host_env(env, episode_count) or env).engine
    is_expensive = env.scene and engine != "native" and has_accelerator()
    min_interval = algo.num_envs * env.episode_length if is_expensive else 0
    return max(-(-horizon // _DEFAULT_EVALUATION_COUNT), min_interval)


def _parse_step_count(value: int | None, name: str) -> int | None:
    return None if value is None else parse_int(value, name, at_least=1)


def _validate_tensorboard(tensorboard: bool, directory: RunDirectory | None) -> bool:
    if is_enabled := parse_bool(tensorboard, "tensorboard"):
        if not directory:
            raise InputError("tensorboard needs `out`, the directory for its event files")
        # A missing extra raises here, before the directory is changed.
        importlib.import_module("mosopi_jax.runs.storage.tensorboard")
    return is_enabled


def _check_not_importing() -> None:
    if module_name := current_import.get():
        raise InputError(
            f"{module_name} trains when it is imported; move that call under"
            " `if __name__ == '__main__':`"
        )


def _check_trainable(algos: Sequence[Algorithm], env: Environment, steps: int) -> None:
    for algo in algos:
        algo.iterations(steps)  # raises if the iteration counter would overflow
        algo.check_fits(env)
    check_shapes(env)


def _load_training_data(
    algos: Sequence[Algorithm],
    env: Environment,
    source: DatasetSource | None,
    run_index: int | None,
    trust_code: bool,
) -> Dataset | None:
    """Read the dataset, if there is one, and check that every algorithm can learn from it."""
    if source is None:
        if run_index is not None:
            raise InputError(f"dataset_run needs dataset, the run's directory; got {run_index}")
        return None
    for algo in algos:
        check_accepts_dataset(algo)
    dataset = load_dataset(source, env, run_index, trust_code=trust_code)
    for algo in algos:
        check_dataset_fits(algo, dataset)
    return dataset


def _check_startable(config: SweepConfig, trust_code: bool) -> None:
    """Raise the errors of the device layout and the warm start before the directory is created."""
    for run_indices in config.batches:
        DeviceLayout.from_run_count(len(run_indices), config.get_algorithm(run_indices[0]).num_envs)
    if config.init_from:
        RunDirectory(config.init_from).read_sweep_config(trust_code)
        WarmStart(config)


def _resolve_environment(
    config: SweepConfig,
    replacement: Environment | str | None,
    env_args: dict[str, Any] | None,
    trust_code: bool,
) -> tuple[SweepConfig, Environment]:
    """Return the environment to resume on, after a `config` that describes it."""
    env = config.make_environment(replacement, trust_code, env_args)
    config.spaces.check_policy_fits(env)
    config = dataclasses.replace(config, spaces=Spaces.from_env(env))
    if isinstance(replacement, str) or env_args:
        config = dataclasses.replace(
            config, env=env.name, env_args=env.make_arguments, env_hashes=compute_env_hashes(env)
        )
    return config, env


def _extend_horizon(config: SweepConfig, env: Environment) -> SweepConfig:
    """Move the horizon to `config.steps`, and recompute `eval_every` if it was the default."""
    old_default, new_default = (
        _get_default_eval_interval(config.algorithm, env, horizon, config.eval_episodes)
        for horizon in (config.horizon, config.steps)
    )
    eval_every = new_default if config.eval_every == old_default else config.eval_every
    return dataclasses.replace(config, horizon=config.steps, eval_every=eval_every)


def _check_resumable(
    config: SweepConfig,
    stored_config: SweepConfig,
    env: Environment,
    directory: RunDirectory,
    memory_budget_bytes: int,
) -> None:
    """Raise `InputError` if a batch is already past a new `steps`, or exceeds the budget."""
    for batch_index, run_indices in enumerate(config.batches):
        algo = config.get_algorithm(run_indices[0])
        saved_step = max(CheckpointStore(directory.path, batch_index).list_steps(), default=0)
        final_iteration = algo.iterations(config.steps)
        has_new_end = final_iteration != algo.iterations(stored_config.steps)
        if has_new_end and final_iteration * algo.steps_per_iteration <= saved_step:
            raise InputError(
                f"steps counts from the start, and the run is at step {saved_step:,}; got"
                f" {config.steps:,}"
            )
        max_batch_size = memory.get_max_batch_size(algo, env, memory_budget_bytes)
        if len(run_indices) > max_batch_size:
            raise InputError(
                f"{len(run_indices)} runs were saved as one batch, and the memory budget"
                f" (memory_gb) allows {max_batch_size}"
            )


def _write_config_changes(
    config: SweepConfig, stored_config: SweepConfig, directory: RunDirectory
) -> None:
    fields, stored_fields = vars(config), vars(stored_config)
    changed_names = [name for name in _FIELDS_SET_BY_RESUME if fields[name] != stored_fields[name]]
    if changed_names and is_primary_process():
        serialised = config.to_json()
        directory.update_config(**{name: serialised[name] for name in changed_names})
