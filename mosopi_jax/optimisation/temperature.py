"""The entropy coefficient, in the greedy step and in the evaluation."""

import jax.numpy as jnp
from jaxtyping import Scalar

from mosopi_jax.part import Part, number


class Temperature(Part):
    """Adds `temperature (entropy - target)` to each reward, and tunes the entropy to its target.

    Its state is log(temperature / initial).

    Args:
        initial: The initial coefficient, in normalised reward units; 0 disables the bonus.
        target: Target entropy, in nats.
        rate: Maximum change of the state per iteration; 0 fixes the coefficient.
        ceiling: Maximum coefficient that tuning may reach.
    """

    initial: float = number(
        0.0, "Initial entropy coefficient, in normalised reward units; 0 disables it.", at_least=0
    )
    target: float = number(0.0, "Target entropy, in nats.", above=-1e6, below=1e6)
    rate: float = number(
        0.0,
        "Tuning rate: the maximum change of its logarithm per iteration; 0 fixes it.",
        at_least=0,
    )
    ceiling: float = number(1.0, "Maximum entropy coefficient that tuning may reach.", above=0)

    def get_temperature(self, state: Scalar) -> Scalar:
        """Return the entropy coefficient that `state` represents."""
        return self.initial * jnp.exp(state)

    def inherit_state(self, state: Scalar, initial: Scalar) -> Scalar:
        """Return the state that has the value which `state` has under another `initial`.

        If either initial temperature is 0, there is no ratio, and the result starts at its own.
        """
        is_defined = (initial > 0) & (self.initial > 0)
        shift = jnp.log(jnp.where(is_defined, initial, 1) / jnp.where(is_defined, self.initial, 1))
        return jnp.where(is_defined, state + shift, 0)

    def update_state(self, state: Scalar, entropy: Scalar) -> Scalar:
        """Tune `state`, given the policy's mean `entropy`."""
        # Bounded, so that it recovers quickly after a period in which the target was unreachable.
        max_log_ratio = jnp.log(self.ceiling / jnp.clip(self.initial, 1e-30, self.ceiling))
        return jnp.clip(state + self.rate * jnp.tanh(self.target - entropy), -8, max_log_ratio)
