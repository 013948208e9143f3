"""The return value of `sweep` and `resume`."""

import dataclasses
import math
import statistics
from typing import Any

from mosopi_jax.models.inference import Policy
from mosopi_jax.runs.storage.directory import Row
from mosopi_jax.runs.storage.paths import StoragePath


@dataclasses.dataclass(frozen=True)
class RunResult:
    """The result of one run: one seed of one configuration.

    Args:
        run: Its index in the sweep, as in `metrics.jsonl` and `load_policy`.
        seed: Its random seed.
        overrides: The values that the grid set for it, by field path.
        metrics: Its rows of `metrics.jsonl`.
        policy: Its final policy; if it diverged, a policy from before the divergence.
    """

    run: int
    seed: int
    overrides: dict[str, Any]
    metrics: list[Row] = dataclasses.field(repr=False)
    policy: Policy = dataclasses.field(repr=False)

    @property
    def diverged(self) -> bool:
        """Whether the run ended because its weights or metrics became non-finite."""
        return "diverged" in self.metrics[-1]

    @property
    def eval_return(self) -> float | None:
        """The final policy's mean return; None if the run diverged, or every episode failed."""
        return self.metrics[-1].get("eval_return")


@dataclasses.dataclass(frozen=True)
class RankingEntry:
    """The final returns of one configuration, over its seeds.

    Args:
        overrides: The values that the grid set for it, by field path.
        returns: The `eval_return` of each seed that has one.
        diverged: The number of seeds that diverged.
    """

    overrides: dict[str, Any]
    returns: list[float]
    diverged: int

    @property
    def mean(self) -> float:
        """The mean of `returns`; negative infinity if it is empty."""
        return statistics.fmean(self.returns) if self.returns else -math.inf

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's 95% confidence interval for `mean`; None with fewer than two returns."""
        from scipy.special import stdtrit

        seed_count = len(self.returns)
        if seed_count < 2:
            return None
        t_quantile = float(stdtrit(seed_count - 1, 0.975))
        half_width = t_quantile * statistics.stdev(self.returns) / math.sqrt(seed_count)
        return self.mean - half_width, self.mean + half_width


@dataclasses.dataclass(frozen=True)
class Result:
    """The result of a sweep.

    Args:
        out: The run directory: a `pathlib.Path`, an `etils.epath.Path` for a `gs://` URL, or None
            if the sweep had none.
        runs: The result of each run, ordered by configuration and then by seed.
    """

    out: StoragePath | None
    runs: list[RunResult]

    def ranking(self) -> list[RankingEntry]:
        """Rank the configurations: fewest diverged seeds first, and then highest mean return."""
        runs_by_configuration: dict[str, list[RunResult]] = {}
        for run in self.runs:
            runs_by_configuration.setdefault(repr(run.overrides), []).append(run)
        entries = [
            RankingEntry(
                overrides=runs[0].overrides,
                returns=[run.eval_return for run in runs if run.eval_return is not None],
                diverged=sum(run.diverged for run in runs),
            )
            for runs in runs_by_configuration.values()
        ]
        return sorted(entries, key=lambda entry: (entry.diverged, -entry.mean))
