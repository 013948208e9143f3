"""The rows of a sweep's metrics, and their consumers: files, the terminal and the callback."""

import itertools
import time
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from mosopi_jax.runs.processes import is_primary_process
from mosopi_jax.runs.progress import ProgressReporter
from mosopi_jax.runs.specification.config import SweepConfig
from mosopi_jax.runs.storage.directory import Row, RunDirectory

Callback = Callable[[Row], Any]


class MetricsLog:
    """Every process holds the rows. Only the primary one writes them, and calls `callback`.

    Args:
        config: The sweep.
        directory: Its run directory, if any. The log continues the rows that are stored there.
        reporter: Prints evaluations and divergences.
        callback: Receives each new row, and returns True to request that its run stop.
        start_time: The `time.monotonic` from which this process's share of `seconds` counts.
    """

    def __init__(
        self,
        config: SweepConfig,
        directory: RunDirectory | None,
        reporter: ProgressReporter,
        callback: Callback | None,
        start_time: float,
    ) -> None:
        self.rows = directory.read_rows() if directory else []
        self._start_time = start_time - max((row["seconds"] for row in self.rows), default=0)
        self._reporter, self._has_several_batches = reporter, len(config.batches) > 1
        self._callback = callback if is_primary_process() else None
        self._directory = directory if is_primary_process() else None
        self._writers: list[Any] = [self._directory] if self._directory else []
        if self._directory and config.tensorboard:
            from mosopi_jax.runs.storage.tensorboard import TensorBoardWriter

            self._writers.append(TensorBoardWriter(self._directory))

    def get_elapsed_seconds(self) -> float:
        """Return the current value of the `seconds` column."""
        return round(time.monotonic() - self._start_time, 3)

    def append_rows(self, rows: list[Row]) -> set[int]:
        """Log `rows`, and return the indices of the runs that the callback requests to stop."""
        self.rows += rows
        for writer in self._writers:
            writer.append_rows(rows)
        self._reporter.report_metrics(rows, show_run_indices=self._has_several_batches)
        if not self._callback:
            return set()
        responses = {row["run"]: self._callback(dict(row)) for row in rows}
        return {run_index for run_index, x in responses.items() if x is True or x is np.True_}

    def truncate_rows(self, run_indices: Collection[int], last_step: int) -> None:
        """Archive the rows of `run_indices` after `last_step`, which a resumed batch logs again."""
        run_indices = set(run_indices)

        def is_superseded(row: Row) -> bool:
            return row["run"] in run_indices and row["step"] > last_step

        if superseded_rows := list(filter(is_superseded, self.rows)):
            if self._directory:
                self._directory.append_superseded_rows(superseded_rows)
            self.rows = list(itertools.filterfalse(is_superseded, self.rows))
            self.rewrite_files()

    def rewrite_files(self) -> None:
        """Replace the stored rows with `rows`."""
        for writer in self._writers:
            writer.write_rows(self.rows)
