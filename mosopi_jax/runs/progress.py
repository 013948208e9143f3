"""A sweep's console output: a progress bar on a terminal, plain lines elsewhere, and results."""

import datetime
import json
import statistics
import time
from collections.abc import Sequence
from typing import Any, Self

import jax
from rich import box, progress
from rich.console import Console
from rich.table import Table

from mosopi_jax.runs.results import RankingEntry, Result
from mosopi_jax.runs.specification.config import SweepConfig
from mosopi_jax.runs.storage.directory import Row, RunDirectory


def create_console(quiet: bool = False) -> Console:
    """Return a console that prints paths and names verbatim, without markup or line wrapping."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet)
    if not console.is_terminal:
        console.width = 200
    return console


def format_number(value: float) -> str:
    """Format `value` with four significant digits, or as an integer from 1,000 up."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def format_overrides(overrides: dict[str, Any]) -> str:
    """Format `overrides` as space-separated PATH=VALUE pairs."""
    return " ".join(
        f"{path}={value if isinstance(value, str) else json.dumps(value)}"
        for path, value in overrides.items()
    )


def _format_range(values: Sequence[float]) -> str:
    return " to ".join(map(format_number, sorted({min(values), max(values)})))


def _format_update_to_data_ratio(config: SweepConfig) -> str | None:
    """Return None if no run's evaluation takes gradient steps."""
    run_by_configuration = {repr(run.overrides): index for index, run in enumerate(config.runs)}
    ratios, batch_sizes = [], []
    for algo in map(config.get_algorithm, run_by_configuration.values()):
        if (ratio := algo.update_to_data_ratio) is not None:
            ratios.append(ratio)
            if batch_size := getattr(algo.evaluation, "batch_size", None):
                batch_sizes.append(min(batch_size, algo.targets_per_epoch))
    if not ratios:
        return None
    minibatch_text = f", minibatch size {_format_range(batch_sizes)}" if batch_sizes else ""
    return (
        f"Update-to-data ratio: {_format_range(ratios)} critic gradient steps per environment"
        f" step{minibatch_text}"
    )


def _build_ranking_table(ranking: list[RankingEntry]) -> Table:
    headers = "rank", "configuration", "final return", "95% interval", "seeds", "diverged"
    table = Table(*headers, box=box.SIMPLE_HEAD)
    table.columns[1].overflow = "fold"
    for rank, entry in enumerate(ranking, start=1):
        table.add_row(
            str(rank),
            format_overrides(entry.overrides) or "no overrides",
            format_number(entry.mean) if entry.returns else "",
            " to ".join(map(format_number, entry.interval or ())),
            str(len(entry.returns) + entry.diverged),
            str(entry.diverged or ""),
        )
    return table


class ProgressReporter:
    """Prints the progress of a sweep. As a context manager, it shows the bar on a terminal.

    Args:
        quiet: Whether to print nothing.
    """

    def __init__(self, quiet: bool) -> None:
        self._console = create_console(quiet)
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            disable=quiet or not self._console.is_terminal,
        )
        self._task_id = self._bar.add_task("compiling", total=None)
        self._return_text = self._speed_text = ""
        self._speed_origin: tuple[float, int] | None = None  # time, completed steps

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._bar.live.stop()

    def print_message(self, text: str) -> None:
        self._console.print(text)

    def report_start(self, config: SweepConfig, directory: RunDirectory | None) -> None:
        """Print the header: what is trained, where, and at which update-to-data ratio."""
        env_name = (
            f"{config.env or 'custom environment'} {format_overrides(config.env_args)}".strip()
        )
        engine = f" ({config.engine})" if config.engine else ""
        runs = f"{len(config.runs):,} runs of " if len(config.runs) > 1 else ""
        batches = f" in {len(config.batches)} batches" if len(config.batches) > 1 else ""
        devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}".removeprefix("1 x ")
        destination = f", into {directory.path}" if directory else ""
        self.print_message(
            f"{env_name}{engine}: {runs}{config.steps:,} steps{batches}, on {devices}{destination}"
        )
        if ratio_text := _format_update_to_data_ratio(config):
            self.print_message(ratio_text)

    def report_progress(self, completed_steps: int, total_steps: int) -> None:
        """Update the bar. Both arguments are environment steps, summed over the runs."""
        # Speed is measured from the first report, and again from the first evaluation, which
        # excludes the compilation of training and of evaluation.
        self._speed_origin = self._speed_origin or (time.monotonic(), completed_steps)
        origin_time, origin_steps = self._speed_origin
        speed = (completed_steps - origin_steps) / max(time.monotonic() - origin_time, 1e-9)
        if speed > 0:
            remaining = datetime.timedelta(seconds=round((total_steps - completed_steps) / speed))
            self._speed_text = f"{speed:,.0f} steps/s  {remaining} left"
        description = self._return_text + self._speed_text
        self._bar.update(
            self._task_id, completed=completed_steps, total=total_steps, description=description
        )

    def report_metrics(self, rows: list[Row], show_run_indices: bool) -> None:
        """Report the divergences and the evaluation returns in `rows`, which are of one step."""
        for row in rows:
            if "diverged" in row:
                self.print_message(
                    f"Run {row['run']} diverged by step {row['step']:,}: it produced NaN or Inf."
                )
        returns = [row["eval_return"] for row in rows if "eval_return" in row]
        if not returns:
            return
        if not self._return_text:  # the first evaluation
            self._speed_origin = None
        return_range = f" ({format_number(min(returns))} to {format_number(max(returns))})"
        mean_return = format_number(statistics.fmean(returns))
        self._return_text = f"return {mean_return}{return_range if len(returns) > 1 else ''}  "
        if not self._console.is_terminal:
            prefix = f"runs {rows[0]['run']}..{rows[-1]['run']}  " if show_run_indices else ""
            line = f"{prefix}step {rows[0]['step']:,}  {self._return_text}{self._speed_text}"
            self.print_message(line.rstrip())

    def report_result(self, result: Result) -> None:
        """Print the final return of a single run, or the ranking of a sweep."""
        self._report_simulation_failures(result)
        last_row = max((run.metrics[-1] for run in result.runs), key=lambda row: row["seconds"])
        duration = f"{last_row['step']:,} steps in {last_row['seconds']:,.0f} s"
        if len(result.runs) > 1:
            self._console.print(_build_ranking_table(result.ranking()), soft_wrap=False)
            self.print_message(f"{len(result.runs)} runs of {duration}.")
        elif (eval_return := result.runs[0].eval_return) is not None:
            self.print_message(f"Final return {format_number(eval_return)}: {duration}.")
        else:
            reason = "Diverged" if result.runs[0].diverged else "Every evaluation episode failed"
            self.print_message(f"{reason}: {duration}.")

    def _report_simulation_failures(self, result: Result) -> None:
        runs = result.runs
        if failure_count := sum(row.get("blow_ups", 0) for run in runs for row in run.metrics):
            self.print_message(
                f"{failure_count:,} simulation failures in training; those environments were reset,"
                " and the failed steps excluded."
            )
        if failure_count := sum(run.metrics[-1].get("eval_failures", 0) for run in runs):
            self.print_message(
                f"{failure_count:,} episodes of the final evaluation failed, and were excluded."
            )
