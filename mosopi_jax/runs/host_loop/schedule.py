"""The iterations at which a batch of runs logs, evaluates and saves a checkpoint."""

import math
from typing import NamedTuple

from mosopi_jax.algorithm import Algorithm
from mosopi_jax.runs.specification.config import SweepConfig

_TARGET_ROW_COUNT = 100
_MAX_ITERATIONS_PER_ROW = 1000


class EventIterations(NamedTuple):
    """The iteration at which each periodic event is next due."""

    log: int
    evaluation: int
    checkpoint: int


class EventSchedule:
    """Converts the sweep's intervals, which are in environment steps, to iterations of one batch.

    Args:
        config: The sweep.
        algo: The algorithm of any run in the batch.
    """

    def __init__(self, config: SweepConfig, algo: Algorithm) -> None:
        self.final_iteration = algo.iterations(config.steps)
        self._steps_per_iteration = algo.steps_per_iteration
        iterations_per_row = math.ceil(algo.iterations(config.horizon) / _TARGET_ROW_COUNT)
        iterations_per_row = min(iterations_per_row, _MAX_ITERATIONS_PER_ROW)
        self._log_interval = iterations_per_row * algo.steps_per_iteration
        self._eval_interval = config.eval_every
        self._checkpoint_interval = config.checkpoint_every or config.steps

    def get_next_events(self, iteration: int) -> EventIterations:
        """Return the first events after `iteration`. All are due at the final iteration."""
        return EventIterations(
            log=self._get_next_iteration(iteration, self._log_interval),
            evaluation=self._get_next_iteration(iteration, self._eval_interval),
            checkpoint=self._get_next_iteration(iteration, self._checkpoint_interval),
        )

    def stop_early(self, iteration: int, is_evaluated: bool) -> None:
        """End at `iteration`, or one later if it was not evaluated: the final one always is."""
        self.final_iteration = min(self.final_iteration, iteration + (0 if is_evaluated else 1))

    def _get_next_iteration(self, iteration: int, interval_steps: int) -> int:
        step = iteration * self._steps_per_iteration
        next_multiple = (step // interval_steps + 1) * interval_steps
        return min(-(-next_multiple // self._steps_per_iteration), self.final_iteration)
