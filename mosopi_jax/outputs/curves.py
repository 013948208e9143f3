"""Learning curves over seeds: the interquartile mean, with a stratified bootstrap interval.

Both follow Agarwal et al. (2021), "Deep RL at the edge of the statistical precipice".
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

_MAX_GRID_POINTS = 200
_RESAMPLE_COUNT = 2000


@dataclasses.dataclass(frozen=True)
class Series:
    """One metric of one run. A diverged run's last value is carried forward in a curve."""

    x: Float[np.ndarray, " rows"]
    y: Float[np.ndarray, " rows"]
    diverged: bool = False


@dataclasses.dataclass(frozen=True)
class Curve:
    """A learning curve, aggregated over runs.

    Args:
        x: Environment steps or wall-clock seconds.
        centre: Interquartile mean of the runs at each `x`.
        low: Lower bound of its 95% bootstrap confidence interval.
        high: Upper bound of that interval.
    """

    x: Float[np.ndarray, " points"]
    centre: Float[np.ndarray, " points"]
    low: Float[np.ndarray, " points"]
    high: Float[np.ndarray, " points"]


def compute_interquartile_mean(
    values: Float[np.ndarray, "*batch runs"],
) -> Float[np.ndarray, "*batch"]:
    """Average the last axis without its lowest and highest `run_count // 4` values."""
    # Equals `scipy.stats.trim_mean(values, 0.25, axis=-1)`, which is several times slower on the
    # bootstrap's short rows and adds the import of `scipy.stats` to every plot.
    run_count = values.shape[-1]
    trim_count = run_count // 4
    return np.sort(values)[..., trim_count : run_count - trim_count].mean(-1)


def _build_common_grid(runs: Sequence[Series]) -> Float[np.ndarray, " points"]:
    """Return x values in the range that all runs cover, so every point averages the same runs."""
    final_xs = [run.x[-1] for run in runs if not run.diverged]
    start = max(run.x[0] for run in runs)
    stop = max(min(final_xs) if final_xs else max(run.x[-1] for run in runs), start)
    grid = np.unique(np.concatenate([run.x for run in runs]).clip(start, stop))
    return grid if len(grid) <= _MAX_GRID_POINTS else np.linspace(start, stop, _MAX_GRID_POINTS)


def aggregate_runs(strata: Sequence[Sequence[Series]]) -> Curve:
    """Aggregate runs into one curve.

    Args:
        strata: The runs of each environment. The bootstrap resamples within each stratum.
    """
    runs = [run for stratum in strata for run in stratum]
    x = _build_common_grid(runs)
    values = np.stack([np.interp(x, run.x, run.y) for run in runs], axis=1)
    stratum_sizes = np.array([len(stratum) for stratum in strata])
    stratum_starts = stratum_sizes.cumsum() - stratum_sizes
    indices_in_stratum = np.random.default_rng(0).integers(
        np.repeat(stratum_sizes, stratum_sizes), size=(_RESAMPLE_COUNT, len(runs))
    )
    run_indices = np.repeat(stratum_starts, stratum_sizes) + indices_in_stratum
    bootstrap_means = [compute_interquartile_mean(run_values[run_indices]) for run_values in values]
    low, high = np.quantile(bootstrap_means, [0.025, 0.975], axis=1)
    return Curve(x, compute_interquartile_mean(values), low, high)


def normalise_min_max(groups: dict[str, list[Series]]) -> dict[str, list[Series]]:
    """Scale one environment's runs to [0, 1] by the minimum and maximum over all `groups`."""
    values = np.concatenate([run.y for runs in groups.values() for run in runs])
    minimum, value_range = values.min(), np.ptp(values) or 1
    return {
        label: [dataclasses.replace(run, y=(run.y - minimum) / value_range) for run in runs]
        for label, runs in groups.items()
    }
