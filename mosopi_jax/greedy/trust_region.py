"""TRPO's greedy step."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray, Scalar

from mosopi_jax.greedy.base import Greedy
from mosopi_jax.greedy.surrogate import Surrogate
from mosopi_jax.models.layers import project_weights
from mosopi_jax.models.policies import Actor
from mosopi_jax.numerics import Number
from mosopi_jax.numerics.conjugate_gradient import solve_conjugate_gradient
from mosopi_jax.numerics.control_flow import iterate_while
from mosopi_jax.part import number, size

_BACKTRACK_FACTOR = 0.7
_MAX_BACKTRACK_STEPS = 12


def run_line_search(
    actor: Actor, direction: Actor, surrogate: Surrogate, baseline_gain: Scalar, max_kl: Number
) -> Actor:
    """Backtrack along `direction` to beat `baseline_gain` within `max_kl`, or keep `actor`."""

    def compute_kl(step_size: Array) -> Scalar:
        return surrogate.kl(surrogate.policy(optax.tree.add_scale(actor, step_size, direction)))

    def compute_kl_derivative(step_size: Array) -> Scalar:
        return jax.jvp(compute_kl, (step_size,), (jnp.ones(()),))[1]

    _, curvature = jax.jvp(compute_kl_derivative, (jnp.zeros(()),), (jnp.ones(()),))
    # Where the quadratic model of the KL is just inside the bound, so that rounding does not fail.
    max_step_size = 0.99 * jnp.sqrt(2 * max_kl / (curvature + 1e-20))

    def try_step(carry: tuple[Array, Array, Actor]) -> tuple[Array, Array, Actor]:
        backtrack_count, _, _ = carry
        candidate = optax.tree.add_scale(
            actor, max_step_size * _BACKTRACK_FACTOR**backtrack_count, direction
        )
        candidate = project_weights(candidate)
        new = surrogate.policy(candidate)
        return (
            backtrack_count + 1,
            (surrogate.gain(new) > baseline_gain) & (surrogate.kl(new) <= max_kl),
            candidate,
        )

    initial_carry = jnp.zeros((), int), jnp.array(False), actor
    _, is_accepted, candidate = iterate_while(
        lambda carry: ~carry[1], try_step, initial_carry, _MAX_BACKTRACK_STEPS
    )
    return optax.tree.where(is_accepted, candidate, actor)


class TrustRegion(Greedy):
    """A natural gradient step within a bound on KL(pi_k || pi) (Schulman et al., 2015).

    Args:
        kl: Maximum mean KL.
        damping: Added to the Fisher matrix's diagonal.
        iterations: Conjugate gradient iterations.
    """

    kl: float = number(0.01, "Maximum mean KL per iteration.", above=0)
    damping: float = number(0.1, "Damping, added to the diagonal of the Fisher matrix.", above=0)
    iterations: int = size(10, "Conjugate gradient iterations.")

    def compute_natural_gradient(
        self, actor: Actor, surrogate: Surrogate, gradient: Actor
    ) -> Actor:
        """(F + damping I)^-1 gradient, where F = J' M J and M is the curvature of the KL."""
        policy, jvp = jax.linearize(surrogate.policy, actor)
        vjp = jax.linear_transpose(jvp, actor)
        _, kl_hvp = jax.linearize(jax.grad(surrogate.kl), policy)

        def multiply_fisher(vector: Actor) -> Actor:
            return optax.tree.add_scale(vjp(kl_hvp(jvp(vector)))[0], self.damping, vector)

        return solve_conjugate_gradient(multiply_fisher, gradient, self.iterations)

    def improve(
        self, actor: Actor, state: None, surrogate: Surrogate, key: PRNGKeyArray
    ) -> tuple[Actor, None]:
        baseline_gain, gradient = surrogate.compute_gain_and_gradient(actor)
        direction = self.compute_natural_gradient(actor, surrogate, gradient)
        return run_line_search(
            actor, direction, surrogate, baseline_gain, self.kl * surrogate.pace
        ), None
