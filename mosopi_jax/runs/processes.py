"""Coordination between the processes of a multi-host run."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def is_primary_process() -> bool:
    """Return whether this is process 0, which prints and writes the metrics."""
    return jax.process_index() == 0


def all_gather(value: Any) -> np.ndarray:
    """Return every process's `value`, stacked on a leading axis. It blocks until all call it."""
    if jax.process_count() == 1:
        return np.asarray(value)[None]
    return multihost_utils.process_allgather(np.asarray(value))


def sync_processes() -> None:
    """Block until every process calls this."""
    all_gather(0)
