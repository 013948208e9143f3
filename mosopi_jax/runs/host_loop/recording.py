"""Turning the metric sums and the asynchronous evaluations of a batch into rows, in step order."""

import dataclasses
import itertools
from concurrent.futures import Future
from typing import Any

import numpy as np

from mosopi_jax.envs import Environment, check_env
from mosopi_jax.models.inference import Policy
from mosopi_jax.numerics.trees import index_tree
from mosopi_jax.runs.execution.batch import RunBatch
from mosopi_jax.runs.execution.evaluator import EvaluationMetrics
from mosopi_jax.runs.host_loop.best_policy import BestPolicyTracker
from mosopi_jax.runs.host_loop.metrics_log import MetricsLog
from mosopi_jax.runs.processes import all_gather
from mosopi_jax.runs.storage.directory import Row
from mosopi_jax.training.metrics import EVAL_PREFIX, MetricSums


@dataclasses.dataclass(frozen=True)
class _Record:
    """The measurements of a batch at one step. Its rows wait for its evaluation, if it has one."""

    step: int
    metric_sums: MetricSums
    diverged: np.ndarray
    policies: Policy | None = None
    evaluation: Future[EvaluationMetrics] | None = None

    def is_ready(self) -> bool:
        return self.evaluation is None or self.evaluation.done()


class MetricsRecorder:
    """Queues the measurements of a batch, and logs each when its evaluation has finished.

    Args:
        batch: The runs to measure.
        run_indices: Their indices in the sweep.
        env: Their environment.
        log: Receives the rows.
        best: Receives each evaluated policy.
    """

    def __init__(
        self,
        batch: RunBatch,
        run_indices: list[int],
        env: Environment,
        log: MetricsLog,
        best: BestPolicyTracker,
    ) -> None:
        self._batch, self._run_indices, self._env = batch, run_indices, env
        self._log, self._best = log, best
        self._pending_records: list[_Record] = []
        self._diverged_runs: set[int] = set()
        self._runs_to_stop: set[int] = set()

    @property
    def have_all_diverged(self) -> bool:
        return len(self._diverged_runs) == len(self._run_indices)

    @property
    def is_stop_requested(self) -> bool:
        """Whether every run has diverged, or the callback has requested that it stop."""
        return len(self._diverged_runs | self._runs_to_stop) == len(self._run_indices)

    def rewind_log(self) -> bool:
        """Continue the log from the batch's current step, and return whether it has that step."""
        self._log.truncate_rows(self._run_indices, self._batch.step)
        rows = [row for row in self._log.rows if row["run"] in self._run_indices]
        self._diverged_runs = {row["run"] for row in rows if "diverged" in row}
        return any(row["step"] == self._batch.step for row in rows)

    def record(self, evaluate: bool) -> None:
        """Queue the metrics since the last record. This is a collective call."""
        batch = self._batch
        metric_sums, diverged = batch.pop_metric_sums()
        # Simulation failures this frequent are a defect of the environment, which the check names.
        if metric_sums["blow_ups"].total.min() > batch.step / 2:
            check_env(self._env)
        policies = evaluation = None
        if evaluate:
            self.flush(wait=True)  # at most one evaluation is in progress
            policies, evaluation = batch.get_policies(), batch.start_evaluation()
        record = _Record(batch.step, metric_sums, diverged, policies, evaluation)
        self._pending_records.append(record)

    def flush(self, wait: bool) -> None:
        """Log the queued records: all if `wait`, else those that are ready on every process."""
        record_count = len(self._pending_records)
        if record_count and not wait:
            ready_records = itertools.takewhile(_Record.is_ready, self._pending_records)
            record_count = all_gather(len(list(ready_records))).min()
        for _ in range(record_count):
            self._log_record(self._pending_records.pop(0))

    def _log_record(self, record: _Record) -> None:
        eval_metrics = record.evaluation.result() if record.evaluation else {}
        if record.policies:
            self._best.update(record.policies, eval_metrics, record.diverged)
        seconds = self._log.get_elapsed_seconds()
        rows: list[Row] = [
            {"run": run_index, "step": record.step, "seconds": seconds}
            | self._build_metric_columns(record, eval_metrics, row_index)
            for row_index, run_index in enumerate(self._run_indices)
            if run_index not in self._diverged_runs
        ]
        self._diverged_runs |= {row["run"] for row in rows if "diverged" in row}
        self._runs_to_stop |= self._log.append_rows(rows)

    def _build_metric_columns(
        self, record: _Record, eval_metrics: EvaluationMetrics, row_index: int
    ) -> Row:
        run_metrics = {
            name: value
            for name, value in index_tree(eval_metrics, row_index).items()
            if np.isfinite(value) or not name.startswith(EVAL_PREFIX)  # no sign of divergence
        }
        if run_metrics.get("eval_failures") == self._batch.eval_episode_count:  # there is no return
            run_metrics = {"eval_failures": run_metrics["eval_failures"]}
        if record.diverged[row_index] or not all(map(np.isfinite, run_metrics.values())):
            return {"diverged": True}
        return _reduce_metrics(index_tree(record.metric_sums, row_index), run_metrics)


def _reduce_metrics(metric_sums: MetricSums, eval_metrics: dict[str, Any]) -> Row:
    """Return one run's metrics as JSON numbers. A mean of no samples is omitted."""
    values = eval_metrics | {name: metric.reduce() for name, metric in metric_sums.items()}
    # `str` keeps the shortest digits that identify a float32.
    return {
        name: int(value) if isinstance(value, int | np.integer) else float(str(value))
        for name, value in values.items()
        if value is not None
    }
