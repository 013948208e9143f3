"""The `Environment` that every adapter returns."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from mosopi_jax.envs.adapters.pruning import PrunedDynamics, PrunedState
from mosopi_jax.envs.protocol import Environment, Outcome, Scene
from mosopi_jax.spaces import ActionSpace, ObservationSpace


def list_privileged_keys(space: ObservationSpace) -> tuple[str, ...]:
    """Return the keys of a third-party observation `space` that begin with "privileged"."""
    keys = space if isinstance(space, dict) else ()
    return tuple(key for key in keys if key.startswith("privileged"))


class AdaptedEnvironment(Environment):
    """A third-party environment. Observation keys that begin with "privileged" are privileged.

    Args:
        dynamics: Its `reset` and `step`.
        declared_observation_space: The observation space, if tracing `reset` cannot infer it.
    """

    dynamics: PrunedDynamics = eqx.field(static=True)
    declared_observation_space: ObservationSpace | None = eqx.field(static=True, default=None)

    @property
    def action_space(self) -> ActionSpace:
        return self.dynamics.action_space

    @property
    def observation_space(self) -> ObservationSpace:
        return self.declared_observation_space or super().observation_space

    @property
    def privileged(self) -> tuple[str, ...]:
        return list_privileged_keys(self.observation_space)

    @property
    def scene(self) -> Scene | None:
        scene, expand_state = self.dynamics.scene, self.dynamics.expand_state
        return scene and scene._replace(pose=lambda state: scene.pose(expand_state(state)))

    def to_host(self) -> Environment:
        return self

    def reset(self, key: PRNGKeyArray) -> tuple[PrunedState, PyTree[Array]]:
        return self.dynamics.reset(key)

    @property
    def keeps_state(self) -> bool:
        return bool(self.dynamics.persistent_indices)

    def reset_from(
        self, previous_state: PrunedState, key: PRNGKeyArray
    ) -> tuple[PrunedState, PyTree[Array]]:
        return self.dynamics.reset_from(previous_state, key)

    def step(
        self, state: PrunedState, action: Array, key: PRNGKeyArray
    ) -> tuple[PrunedState, Outcome]:
        return self.dynamics.step(state, jnp.asarray(action, self.action_space.dtype), key)
