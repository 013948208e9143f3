"""A queue that delays a task's actions by a whole number of steps."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, Shaped


class ActionQueue(eqx.Module):
    """The recent actions of an episode, and the delay with which they are applied."""

    actions: Shaped[Array, " max_delay *action"]
    """Newest first."""
    delay: Int[Array, ""]

    @classmethod
    def init(
        cls, delay: int | tuple[int, int], initial_action: Array, key: PRNGKeyArray
    ) -> "ActionQueue":
        """Return the queue of a new episode.

        Args:
            delay: The delay in steps, or the inclusive bounds from which it is sampled uniformly.
            initial_action: The action that is applied until the episode's first one is due.
            key: Random key of the delay.
        """
        low, high = delay if isinstance(delay, tuple) else (delay, delay)
        actions = jnp.broadcast_to(initial_action, (high, *initial_action.shape))
        return cls(actions, jax.random.randint(key, (), low, high + 1, "int32"))

    def push(self, action: Array) -> tuple["ActionQueue", Array]:
        """Add an action, and return the new queue and the action that is due.

        Args:
            action: The policy's newest action.
        """
        actions = jnp.concatenate([action.reshape(1, *self.actions.shape[1:]), self.actions])
        return ActionQueue(actions[:-1], self.delay), actions[self.delay]
