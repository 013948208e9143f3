"""Loading of `metrics.jsonl` as tidy records, with columns that identify each row's run."""

import collections
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

from mosopi_jax.config.overrides import flatten_overrides
from mosopi_jax.errors import InputError
from mosopi_jax.runs.progress import format_overrides
from mosopi_jax.runs.storage.directory import Row, RunDirectory
from mosopi_jax.runs.storage.paths import StoragePath, resolve_path

_SWEEP_LEVEL_KEYS = ("env_args", "engine", "episode_length", "horizon", "init_from")


def _find_run_directories(paths: Iterable[str | os.PathLike]) -> Iterator[RunDirectory]:
    """Yield each run directory once, expanding a parent of run directories to its children."""
    visited_paths: set[StoragePath] = set()
    for root in map(RunDirectory, paths):
        child_configs = [] if root.config_path.exists() else sorted(root.path.glob("*/config.json"))
        for directory in [RunDirectory(config.parent) for config in child_configs] or [root]:
            if resolve_path(directory.path) not in visited_paths:
                visited_paths.add(resolve_path(directory.path))
                yield directory


def _parse_runs(config: dict[str, Any]) -> list[tuple[Row, Row]]:
    """Return each run's identity and flattened configuration, without importing custom code."""
    sweep_fields = {key: config[key] for key in _SWEEP_LEVEL_KEYS}
    sweep_fields |= flatten_overrides(config["algorithm"])
    runs = []
    for run_index, run in enumerate(config["runs"]):
        fields = sweep_fields | run["overrides"]
        identity = {
            "env": config["env"],
            "preset": fields.pop("name"),
            "run": run_index,
            "seed": run["seed"],
        }
        runs.append((identity, fields))
    return runs


def _to_hashable(value: Any) -> Any:
    """Convert a list or dictionary to a string, so that records can be grouped by it."""
    if isinstance(value, list):
        return "x".join(map(str, value))
    return json.dumps(value) if isinstance(value, dict) else value


def _find_varying_fields(runs: Iterable[tuple[Row, Row]]) -> set[tuple[str, str]]:
    """Return each (preset, field path) that varies among a preset's runs on one environment."""
    field_values = collections.defaultdict(set)
    for identity, fields in runs:
        for path, value in fields.items():
            field_values[identity["env"], identity["preset"], path].add(_to_hashable(value))
    return {(preset, path) for (_, preset, path), values in field_values.items() if len(values) > 1}


def _build_run_columns(identity: Row, fields: Row, varying_fields: set[tuple[str, str]]) -> Row:
    preset = identity["preset"]
    field_columns = {
        path: _to_hashable(value)
        for path, value in fields.items()
        if (preset, path) in varying_fields
    }
    label = f"{preset} {format_overrides(field_columns)}".strip() or "run"
    return identity | field_columns | {"label": label}


def load_metrics(*folders: str | os.PathLike) -> list[Row]:
    """Load the rows of `metrics.jsonl` as records for `pandas.DataFrame`.

    Args:
        *folders: Run directories, or parents of run directories. The runs may still be training.

    Returns:
        One dictionary per row. Besides the logged metrics it has `folder`, `env`, `preset`,
            `seed`, every field that varies among the runs of one preset on one environment, and a
            `label` made of the preset and those fields.
    """
    if not folders:
        raise InputError("at least one run directory is required")
    runs_by_directory = {
        directory: directory.read_config(_parse_runs)
        for directory in _find_run_directories(folders)
    }
    varying_fields = _find_varying_fields(
        run for runs in runs_by_directory.values() for run in runs
    )
    records = []
    for directory, runs in runs_by_directory.items():
        columns_by_run = {
            identity["run"]: _build_run_columns(identity, fields, varying_fields)
            for identity, fields in runs
        }
        for row in directory.read_rows():
            if row["run"] not in columns_by_run:
                raise InputError(
                    f"{directory.metrics_path} has a row for run {row['run']}, which config.json"
                    " does not list"
                )
            records.append({"folder": str(directory.path)} | columns_by_run[row["run"]] | row)
    return records
