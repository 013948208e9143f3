"""The schedule of learning rates and KL bounds."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jaxtyping import Scalar

from mosopi_jax.numerics import Number
from mosopi_jax.part import function_field

type Schedule = str | Callable[[Scalar], Any]
"""The name of a decay, or a function from progress in [0, 1] to a factor: any Optax schedule."""

_SCHEDULES = {
    "cosine": optax.cosine_decay_schedule(1.0, decay_steps=1),
    "linear": optax.linear_schedule(1.0, 0.0, transition_steps=1),
}


def schedule_field() -> Any:
    """Declare a `Schedule`."""
    description = "Learning-rate schedule, or the import path of a function of progress in [0, 1]."
    return function_field("cosine", description, _SCHEDULES)


def compute_schedule_factor(schedule: Schedule, progress: Scalar, final_factor: Number) -> Scalar:
    """Evaluate `schedule` at `progress`, and map its range [0, 1] to [`final_factor`, 1]."""
    function = _SCHEDULES[schedule] if isinstance(schedule, str) else schedule
    return final_factor + (1 - final_factor) * jnp.asarray(function(progress), float)
