"""Data-dependent control flow that never makes the host wait for an accelerator.

On a GPU, the host reads the predicate of every `cond` and `while_loop`, which drains the queue of
kernels. There, these functions compute every case and select; on a CPU, they skip the work.
"""

from collections.abc import Callable

import jax
import optax
from jaxtyping import Array, Bool

from mosopi_jax.numerics.backend import has_accelerator


def select_lazily[Value](
    condition: Bool[Array, ""], compute: Callable[..., Value], arguments: tuple, default: Value
) -> Value:
    """Return `compute(*arguments)` if `condition` holds, and otherwise `default`."""
    if has_accelerator():
        return optax.tree.where(condition, compute(*arguments), default)
    return jax.lax.cond(condition, lambda: compute(*arguments), lambda: default)


def iterate_while[Carry](
    condition: Callable[[Carry], Bool[Array, ""]],
    update: Callable[[Carry], Carry],
    carry: Carry,
    max_iterations: int,
) -> Carry:
    """Apply `update` to `carry` while `condition` holds, at most `max_iterations` times."""

    def iterate(_: Array, carry: Carry) -> Carry:
        return select_lazily(condition(carry), update, (carry,), carry)

    return jax.lax.fori_loop(0, max_iterations, iterate, carry)
