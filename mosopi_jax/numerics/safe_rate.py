"""The mixture rate of conservative policy iteration (Kakade and Langford, 2002)."""

import jax.numpy as jnp
from jaxtyping import Array

from mosopi_jax.numerics import Number


def compute_safe_rate(
    advantage: Number, max_advantage: Number, gamma: Number, epsilon: float = 0.0
) -> Array:
    """Return `(1 - gamma) advantage / (4 gamma max_advantage + epsilon)`, unclipped.

    `advantage` is the mean over states of the new policy's advantage, and `max_advantage` its
    largest absolute value in any state.
    """
    return jnp.divide((1 - gamma) * advantage, 4 * gamma * max_advantage + epsilon)
