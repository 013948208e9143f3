"""Learning-curve figures, with one panel per environment and one that aggregates them."""

import collections
import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from mosopi_jax.config.extras import require_extra
from mosopi_jax.errors import InputError, normalise_name, resolve_name
from mosopi_jax.outputs.curves import Curve, Series, aggregate_runs, normalise_min_max
from mosopi_jax.outputs.records import load_metrics
from mosopi_jax.runs.progress import format_overrides
from mosopi_jax.runs.storage.atomic_write import write_atomically
from mosopi_jax.runs.storage.directory import Row

# Okabe and Ito's palette, which stays distinguishable under colour blindness.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
_LINE_STYLES = ("-", "--", ":", "-.")
MAX_CURVES = len(_COLOURS) * len(_LINE_STYLES)
# The record column and the axis label for each value of `x`.
_X_AXES = {"steps": ("step", "environment steps"), "seconds": ("seconds", "wall-clock seconds")}
_Y_AXIS_LABELS = {"eval_return": "return", "train_return": "training return"}
_LEGEND_CHARACTERS_PER_INCH = 14
_RC_PARAMS: Any = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "grid.alpha": 0.25,
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "savefig.dpi": 200,
    "text.parse_math": False,
}

RunGroups = dict[str, list[Series]]
"""One environment's runs, keyed by the label of their curve."""


def plot(
    runs: str | os.PathLike | Iterable[str | os.PathLike] | Iterable[Row],
    out: str | os.PathLike,
    *,
    x: str = "steps",
    metric: str = "eval_return",
    by: str | Sequence[str] = "label",
) -> dict[str, dict[str, Curve]]:
    """Plot the interquartile mean of a metric over seeds, with 95% bootstrap intervals.

    Args:
        runs: Run directories, or records in the format of `load_metrics`.
        out: The PNG, PDF or SVG file to write.
        x: The x axis, "steps" or "seconds".
        metric: Any key of `metrics.jsonl`.
        by: The record columns to group by. Runs with equal values form one curve.

    Returns:
        The plotted curves, keyed by environment and then by label. The panel that aggregates
            several environments has the key "all tasks".
    """
    with require_extra("plot", "plots"):
        import matplotlib
    x_axis = resolve_name("x axis", "steps" if normalise_name(x) == "step" else x, _X_AXES)
    x_column, x_label = _X_AXES[x_axis]
    with write_atomically(out, ".png", ".pdf", ".svg") as temporary_path:
        sources: list[Any] = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
        records = sources if sources and isinstance(sources[0], Mapping) else load_metrics(*sources)
        metric = _resolve_metric(records, metric)
        groups_by_env = _group_runs(records, x_column, metric, [by] if isinstance(by, str) else by)
        legend = _build_legend(groups_by_env)
        if len(legend) > MAX_CURVES:
            raise InputError(
                f"a figure can have at most {MAX_CURVES} curves; got {len(legend)}."
                " Group the runs by fewer columns with --by"
            )
        panels = {
            env_name: {label: aggregate_runs([group]) for label, group in groups.items()}
            for env_name, groups in groups_by_env.items()
        }
        y_labels = [_Y_AXIS_LABELS.get(metric, metric)] * len(panels)
        if aggregate_panel := _aggregate_environments(groups_by_env):
            panels["all tasks"] = aggregate_panel
            y_labels.append(f"normalised {y_labels[0]}")
        with matplotlib.rc_context(_RC_PARAMS):
            figure = _build_figure(panels, legend, x_label, y_labels)
            figure.savefig(temporary_path, bbox_inches="tight")
    return panels


def _resolve_metric(records: Sequence[Row], name: str) -> str:
    if not records:
        raise InputError("no metrics have been logged yet")
    metric_names = {
        key: None for row in records for key, value in row.items() if not isinstance(value, str)
    }
    if normalise_name(name) == "evalreturn" and "eval_return" not in metric_names:
        raise InputError("no run has been evaluated yet; wait, or use --metric train_return")
    return name if name in metric_names else resolve_name("metric", name, metric_names)


def _format_curve_label(row: Row, group_columns: Sequence[str]) -> str:
    parts = (
        row[key] if key in ("label", "preset", "folder") else format_overrides({key: row[key]})
        for key in group_columns
        if key in row
    )
    return " ".join(parts) or "others"


def _group_runs(
    records: Sequence[Row], x_column: str, metric: str, by: Sequence[str]
) -> dict[str, RunGroups]:
    """Extract each run's series of `metric`, grouped by environment and by the columns `by`."""
    columns = dict.fromkeys(key for row in records for key in row)
    group_columns = [resolve_name("column to group by", name, columns) for name in by]
    rows_by_run: dict[tuple, list[Row]] = collections.defaultdict(list)
    for row in records:
        label = _format_curve_label(row, group_columns)
        rows_by_run[row["env"], label, *map(row.get, ("folder", "run", "seed"))].append(row)
    groups_by_env: dict[str, RunGroups] = {}
    for (env_name, label, *_), rows in rows_by_run.items():
        points = [
            (row[x_column], row[metric]) for row in rows if np.isfinite(row.get(metric, math.nan))
        ]
        if points:
            x, y = np.array(sorted(points), float).T
            series = Series(x, y, diverged=any(row.get("diverged") is True for row in rows))
            groups_by_env.setdefault(env_name, {}).setdefault(label, []).append(series)
    return groups_by_env


def _aggregate_environments(groups_by_env: dict[str, RunGroups]) -> dict[str, Curve]:
    """Aggregate the min-max normalised runs of each label that every environment has."""
    if len(groups_by_env) < 2:
        return {}
    normalised = [normalise_min_max(groups) for groups in groups_by_env.values()]
    common_labels = [
        label for label in normalised[0] if all(label in groups for groups in normalised)
    ]
    # If the environments compare several labels, a panel with only one of them compares nothing.
    if len(common_labels) < min(2, max(map(len, normalised))):
        return {}
    return {
        label: aggregate_runs([groups[label] for groups in normalised]) for label in common_labels
    }


def _build_legend(groups_by_env: dict[str, RunGroups]) -> dict[str, str]:
    """Map each label to its legend entry, which adds the counts of runs and of diverged runs."""
    groups_by_label = collections.defaultdict(list)
    for env_groups in groups_by_env.values():
        for label, runs in env_groups.items():
            groups_by_label[label].append(runs)
    legend = {}
    for label, groups in groups_by_label.items():
        min_count, max_count = min(map(len, groups)), max(map(len, groups))
        counts = f"{min_count} to {max_count}" if min_count < max_count else str(max_count)
        counts += " runs" if max_count > 1 else " run"
        if diverged_count := sum(run.diverged for runs in groups for run in runs):
            counts += f", {diverged_count} diverged"
        legend[label] = f"{label} ({counts})"
    return legend


def _build_figure(
    panels: dict[str, dict[str, Curve]], legend: dict[str, str], x_label: str, y_labels: list[str]
) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    column_count = 2 if len(panels) == 4 else min(len(panels), 3)
    row_count = math.ceil(len(panels) / column_count)
    width, height = (4.8, 3.2) if len(panels) == 1 else (3.2 * column_count, 2.4 * row_count)
    figure = Figure((width, height), layout="constrained")
    styles = dict(zip(legend, itertools.product(_LINE_STYLES, _COLOURS), strict=False))
    lines = {}
    for index, (env_name, panel) in enumerate(panels.items()):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        for label, curve in panel.items():
            line_style, colour = styles[label]
            marker = "o" if len(curve.x) == 1 else ""
            [lines[label]] = axes.plot(curve.x, curve.centre, marker + line_style, color=colour)
            axes.fill_between(curve.x, curve.low, curve.high, color=colour, alpha=0.18, linewidth=0)
        axes.set(title=PurePath(env_name).name, xlabel=x_label, ylabel=y_labels[index])
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    entry_characters = max(map(len, legend.values())) + 6  # with the line sample and padding
    figure.legend(
        [lines[label] for label in legend],
        legend.values(),
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        frameon=False,
        ncols=max(int(width * _LEGEND_CHARACTERS_PER_INCH / entry_characters), 1),
    )
    return figure
