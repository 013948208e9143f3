"""Returns along trajectories. Time is the first axis; any others are a batch."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def compute_trace_returns(
    td_target: Float[Array, " time *batch"],
    baseline: Float[Array, " time *batch"],
    trace: Float[Array, " time *batch"],
) -> Float[Array, " time *batch"]:
    """Compute G_t = td_target_t + trace_t (G_{t+1} - baseline_t), from the last step backwards.

    Args:
        td_target: r + gamma v(s').
        baseline: The term of `td_target` that G_{t+1} replaces.
        trace: gamma times lambda for TD(lambda), pi/mu for importance sampling, or
            lambda min(1, pi/mu) for Retrace. Zero on the last step and where an episode ends.
    """

    def step_backward(next_return: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        td_target, baseline, trace = step
        current_return = td_target + trace * (next_return - baseline)
        return current_return, current_return

    final_return = jnp.zeros_like(td_target[0])
    return jax.lax.scan(step_backward, final_return, (td_target, baseline, trace), reverse=True)[1]
