"""The runs of a sweep: every seed of every configuration in a grid."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Mapping, Sequence, Sized
from typing import Any, TypeGuard

from mosopi_jax.algorithm import Algorithm
from mosopi_jax.config.overrides import (
    configure,
    flatten_overrides,
    get_type_name,
    iterate_fields,
    serialise_config,
)
from mosopi_jax.config.parsing import parse_int
from mosopi_jax.errors import InputError, resolve_name
from mosopi_jax.part import Part

MAX_RUNS = 10_000


Grid = Mapping[str, Collection[Any]] | Sequence[Mapping[str, Any]]
"""A list of values for each field path, or a list of configurations."""


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """What distinguishes one run of a sweep. Each field is a key of `config.json`."""

    seed: int
    overrides: dict[str, Any]


def parse_seed(value: int | str) -> int:
    """Parse `value` as an unsigned 32-bit integer."""
    if (seed := parse_int(value, "seed", at_least=0)) >= 2**32:
        raise InputError(f"seed must be below 2^32; got {value}")
    return seed


def count_runs(seeds: int | Sequence[int], grid: Grid) -> int:
    """Return the number of runs, without listing them. Raise `InputError` if it is out of range."""
    seed_count = len(seeds) if _is_list(seeds) else parse_int(seeds, "seeds", at_least=1)
    run_count = seed_count * math.prod(map(len, _list_axes(grid)))
    if not 0 < run_count <= MAX_RUNS:
        raise InputError(f"seeds x grid must give from 1 to {MAX_RUNS:,} runs; got {run_count:,}")
    return run_count


def list_runs(
    algo: Algorithm, seed: int, seeds: int | Sequence[int], grid: Grid
) -> list[RunConfig]:
    """List every seed of every configuration, with canonical paths and parsed values.

    Args:
        algo: The algorithm that the overrides apply to.
        seed: The first seed, if `seeds` is a count.
        seeds: The number of consecutive seeds, or a list of seeds.
        grid: The configurations.
    """
    count_runs(seeds, grid)
    first_seed = parse_seed(seed)
    if not _is_list(seeds):
        seeds = range(first_seed, first_seed + parse_int(seeds, "seeds"))
    parsed_seeds = list(map(parse_seed, seeds))
    runs = []
    for combination in itertools.product(*_list_axes(grid)):
        merged = {path: value for overrides in combination for path, value in overrides.items()}
        overrides = _canonicalise_overrides(algo, merged)
        runs += [RunConfig(run_seed, overrides) for run_seed in parsed_seeds]
    if len(set(map(repr, runs))) < len(runs):
        raise InputError("a seed or a swept value is given twice, which would duplicate a run")
    return runs


def _is_list(value: Any) -> TypeGuard[Collection]:
    return isinstance(value, Sized) and not isinstance(value, str | Mapping)


def _list_axes(grid: Grid) -> list[list[dict[str, Any]]]:
    """Return the factors of the grid's Cartesian product, each a list of overrides."""
    if not isinstance(grid, Mapping):
        if not (isinstance(grid, Sequence) and all(isinstance(item, Mapping) for item in grid)):
            raise InputError(
                f"grid must map paths to lists, or be a list of configurations; got {grid!r}"
            )
        return [[dict(overrides) for overrides in grid]]
    for path, values in grid.items():
        if not _is_list(values):
            raise InputError(f"the sweep of {path} needs a list of values; got {values!r}")
    return [[{path: value} for value in values] for path, values in grid.items()]


def _canonicalise_overrides(algo: Algorithm, overrides: dict[str, Any]) -> dict[str, Any]:
    fields = {path: value for path, _, value in iterate_fields(configure(algo, overrides))}
    canonical = {}
    for raw_path, raw_value in flatten_overrides(overrides).items():
        path = resolve_name("field", raw_path, fields)
        value = fields[path]
        is_class_name = isinstance(value, Part) and isinstance(raw_value, str)
        canonical[path] = get_type_name(type(value)) if is_class_name else serialise_config(value)
    return canonical
