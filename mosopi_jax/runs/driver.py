"""The loop on the host: train each batch of runs, log, evaluate and save checkpoints.

Rows are logged at fixed iterations and the metric sums are part of the checkpoint, so no number
depends on how the iterations were divided into calls, or on where a run was interrupted.

Every process runs this loop, and must make its collective calls in the same order. It therefore
branches only on the schedule, on gathered results and on synchronised `ControlFlags`.
"""

import dataclasses
import functools
import shlex
import time
from collections.abc import Sequence

from mosopi_jax.data.dataset import Dataset
from mosopi_jax.envs import Environment
from mosopi_jax.envs.impure import ImpureEnvironment
from mosopi_jax.models.inference import Policy
from mosopi_jax.numerics.trees import index_tree
from mosopi_jax.runs.datasets.loading import load_dataset
from mosopi_jax.runs.execution.batch import RunBatch
from mosopi_jax.runs.host_loop.best_policy import BestPolicyTracker
from mosopi_jax.runs.host_loop.checkpointing import BatchCheckpointer
from mosopi_jax.runs.host_loop.control import ControlFlags, compute_iterations_per_call
from mosopi_jax.runs.host_loop.metrics_log import MetricsLog
from mosopi_jax.runs.host_loop.recording import MetricsRecorder
from mosopi_jax.runs.host_loop.schedule import EventSchedule
from mosopi_jax.runs.processes import sync_processes
from mosopi_jax.runs.progress import ProgressReporter
from mosopi_jax.runs.results import Result, RunResult
from mosopi_jax.runs.signals import Interrupted
from mosopi_jax.runs.specification.config import SweepConfig
from mosopi_jax.runs.storage.directory import Row, RunDirectory
from mosopi_jax.runs.warm_start import WarmStart

_DEFAULT_CHECKPOINT_SECONDS = 60.0
_MAX_CHECKPOINT_TIME_FRACTION = 0.05


@dataclasses.dataclass
class Driver:
    """Trains the batches of a sweep in sequence.

    Args:
        config: The sweep.
        env: Its environment.
        directory: Its run directory; None to save no checkpoints.
        reporter: Shows the progress.
        metrics_log: Receives the rows of metrics.
        received_signals: The numbers of the deferred signals, which their handler appends to.
        teacher: The policy of `config.teacher`.
        dataset: The transitions of `config.dataset`, if they have been read already.
    """

    config: SweepConfig
    env: Environment
    directory: RunDirectory | None
    reporter: ProgressReporter
    metrics_log: MetricsLog
    received_signals: Sequence[int]
    teacher: Policy | None
    dataset: Dataset | None = None

    def get_dataset(self) -> Dataset | None:
        """Return the sweep's dataset. A resumed sweep reads its copy, if a batch has not begun."""
        if self.config.dataset and self.directory and not self.dataset:
            self.dataset = load_dataset(self.directory.dataset_path, self.env)
        return self.dataset

    @functools.cached_property
    def warm_start(self) -> WarmStart:
        """Read on first use, as a batch that has a checkpoint no longer needs `init_from`."""
        return WarmStart(self.config)

    def train_batches(self) -> Result:
        """Train every batch from its latest checkpoint, if it has one, to its final iteration."""
        self.metrics_log.rewrite_files()  # a killed process may have truncated the last row
        policies: dict[int, Policy] = {}
        for batch_index, run_indices in enumerate(self.config.batches):
            with self.env.manage_instances() as env:
                batch_policies = _BatchLoop(self, env, batch_index).train()
            for row_index, run_index in enumerate(run_indices):
                policies[run_index] = index_tree(batch_policies, row_index)
        rows_by_run: list[list[Row]] = [[] for _ in self.config.runs]
        for row in self.metrics_log.rows:
            rows_by_run[row["run"]].append(row)
        run_results = [
            RunResult(index, run.seed, run.overrides, rows_by_run[index], policies[index])
            for index, run in enumerate(self.config.runs)
        ]
        return Result(self.directory.path if self.directory else None, run_results)


class _BatchLoop:
    """The control flow for one batch. The jobs that it sequences are in `host_loop`."""

    def __init__(self, driver: Driver, env: Environment, batch_index: int) -> None:
        config, directory = driver.config, driver.directory
        self._driver, self._batch_index = driver, batch_index
        self._run_indices = run_indices = config.batches[batch_index]
        algos = [config.get_algorithm(run_index) for run_index in run_indices]
        seeds = [config.runs[run_index].seed for run_index in run_indices]
        in_sweep = len(config.runs) > 1
        self._batch = batch = RunBatch(
            algos, seeds, env, config.horizon, in_sweep, config.eval_episodes, driver.teacher
        )
        best = BestPolicyTracker(len(run_indices))
        self._schedule = EventSchedule(config, algos[0])
        self._blocking_save_seconds = 0.0
        self._recorder = MetricsRecorder(batch, run_indices, env, driver.metrics_log, best)
        self._checkpointer = (
            BatchCheckpointer(directory, config, batch_index, batch, best) if directory else None
        )

    def train(self) -> Policy:
        """Return the final policies, with a leading run axis."""
        self._restore_or_init_state()
        self._rewind_outputs()
        try:
            self._train_to_final_iteration()
        finally:
            if self._checkpointer:
                self._checkpointer.wait_until_saved()
        return self._batch.get_policies()

    def _restore_or_init_state(self) -> None:
        driver = self._driver
        if self._checkpointer and self._checkpointer.restore(warn=driver.reporter.print_message):
            is_finished = self._batch.iteration >= self._schedule.final_iteration
            if isinstance(driver.env, ImpureEnvironment) and not is_finished:
                driver.reporter.print_message(
                    f"Resuming at step {self._batch.step:,} with new episodes: a checkpoint does"
                    " not hold the state of a Gymnasium environment."
                )
            return
        parents = None
        if driver.config.init_from:
            parents = driver.warm_start.load_states(self._run_indices, driver.env)
        self._batch.init_state(parents, driver.get_dataset())

    def _rewind_outputs(self) -> None:
        """Make the checkpoints and the metrics end at the step where training starts."""
        sync_processes()  # no file is moved while another process may still be reading it
        if self._checkpointer:
            self._checkpointer.clear_later_checkpoints()
        is_step_logged = self._recorder.rewind_log()
        if self._batch.iteration >= self._schedule.final_iteration and not is_step_logged:
            # Training has finished, but metrics.jsonl was truncated or deleted.
            self._recorder.record(evaluate=True)
            self._recorder.flush(wait=True)

    def _train_to_final_iteration(self) -> None:
        batch, schedule, recorder = self._batch, self._schedule, self._recorder
        iterations_per_call, checkpoint_time = 1, time.monotonic()
        while batch.iteration < schedule.final_iteration:
            events = schedule.get_next_events(batch.iteration)
            start_iteration, start_time = batch.iteration, time.monotonic()
            batch.train_until(min(start_iteration + iterations_per_call, *events))
            iterations_per_call = compute_iterations_per_call(
                batch.iteration - start_iteration, time.monotonic() - start_time
            )
            self._report_progress()

            is_evaluated = batch.iteration == events.evaluation
            if is_evaluated or batch.iteration == events.log:
                recorder.record(evaluate=is_evaluated)
            recorder.flush(wait=False)

            flags = self._synchronise_flags(iterations_per_call, start_time - checkpoint_time)
            iterations_per_call = flags.iterations_per_call
            if flags.is_stop_requested:
                schedule.stop_early(batch.iteration, is_evaluated)

            is_scheduled = batch.iteration in (events.checkpoint, schedule.final_iteration)
            is_checkpoint_due = is_scheduled or flags.is_checkpoint_overdue or flags.signal_number
            if is_checkpoint_due:
                recorder.flush(wait=True)  # a checkpoint needs its rows logged, and the best policy
            if recorder.have_all_diverged:
                return  # the last checkpoint from before the divergence stays
            if is_checkpoint_due and self._checkpointer:
                save_time = time.monotonic()
                self._checkpointer.save()
                checkpoint_time = time.monotonic()
                self._blocking_save_seconds = checkpoint_time - save_time
            self._raise_if_signalled(flags.signal_number)

    def _synchronise_flags(self, iterations_per_call: int, checkpoint_age: float) -> ControlFlags:
        uses_timer = not self._driver.config.checkpoint_every
        interval = max(
            _DEFAULT_CHECKPOINT_SECONDS, self._blocking_save_seconds / _MAX_CHECKPOINT_TIME_FRACTION
        )
        return ControlFlags(
            iterations_per_call,
            is_checkpoint_overdue=uses_timer and checkpoint_age > interval,
            signal_number=max(self._driver.received_signals, default=0),
            is_stop_requested=self._recorder.is_stop_requested,
        ).synchronise()

    def _raise_if_signalled(self, signal_number: int) -> None:
        if signal_number and (directory := self._driver.directory):
            command = f"mosopi resume {shlex.quote(str(directory.path))}"
            message = f"Saved at step {self._batch.step:,}. To resume: {command}"
            raise Interrupted(message, signal_number)

    def _report_progress(self) -> None:
        config = self._driver.config
        finished_run_count = sum(map(len, config.batches[: self._batch_index]))
        batch_steps = len(self._run_indices) * min(self._batch.step, config.steps)
        completed_steps = finished_run_count * config.steps + batch_steps
        self._driver.reporter.report_progress(completed_steps, len(config.runs) * config.steps)
