"""Decisions of the host loop that depend on one process's clock, signals or callback."""

import math
from typing import NamedTuple, Self

from mosopi_jax.runs.processes import all_gather

_TARGET_CALL_SECONDS = 1.0  # the latency of a signal, and of the progress bar
_MAX_ITERATIONS_PER_CALL = 10**6


class ControlFlags(NamedTuple):
    """Processes must agree on these, or they would make different collective calls."""

    iterations_per_call: int
    is_checkpoint_overdue: int
    signal_number: int
    """0 if no signal was received."""
    is_stop_requested: int

    def synchronise(self) -> Self:
        """Return the maximum of each flag over all processes. This is a collective call."""
        return type(self)(*map(int, all_gather(tuple(self)).max(axis=0)))


def compute_iterations_per_call(iteration_count: int, elapsed_seconds: float) -> int:
    """Return the length of the next call of the training program, from that of the previous one."""
    iterations_per_second = iteration_count / max(elapsed_seconds, 1e-6)
    return min(math.ceil(iterations_per_second * _TARGET_CALL_SECONDS), _MAX_ITERATIONS_PER_CALL)
