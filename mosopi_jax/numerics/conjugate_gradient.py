"""Conjugate gradient with a fixed trip count. JAX's own is a `while_loop`, which the host polls."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from mosopi_jax.numerics.control_flow import iterate_while

_RELATIVE_TOLERANCE = 1e-5


def solve_conjugate_gradient[Tree](
    multiply: Callable[[Tree], Tree], target: Tree, max_iterations: int
) -> Tree:
    """Solve `multiply(x) = target`, starting from zero.

    Args:
        multiply: Product with a symmetric positive-definite matrix.
        target: Right-hand side, as a pytree of arrays.
        max_iterations: Limit on the number of products.
    """
    vector, unravel = ravel_pytree(target)
    initial_norm = jnp.square(vector).sum()

    def update(carry: tuple) -> tuple[Array, Array, Array, Array]:
        solution, residual, direction, squared_norm = carry
        product: Any = ravel_pytree(multiply(unravel(direction)))[0]
        step_size = squared_norm / (direction * product).sum()
        residual -= step_size * product
        next_norm = jnp.square(residual).sum()
        next_direction = residual + next_norm / squared_norm * direction
        return solution + step_size * direction, residual, next_direction, next_norm

    def has_residual(carry: tuple) -> Array:
        return carry[3] > _RELATIVE_TOLERANCE**2 * initial_norm

    start = jnp.zeros_like(vector), vector, vector, initial_norm
    return unravel(iterate_while(has_residual, update, start, max_iterations)[0])
