"""A trained policy as a function of raw observations."""

import functools
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from mosopi_jax.errors import InputError
from mosopi_jax.models.distributions import Distribution
from mosopi_jax.models.memory import HiddenStates, Memory, init_hidden_states, step_memory
from mosopi_jax.models.normalisation import ObservationNormaliser
from mosopi_jax.models.policies import Actor, get_privileged_keys
from mosopi_jax.spaces import ActionSpace


class Policy(eqx.Module):
    """Maps raw observations to actions in the environment's units."""

    actor: Actor
    observation_normaliser: ObservationNormaliser
    action_space: ActionSpace = eqx.field(static=True)

    @property
    def initial_state(self) -> Array | None:
        """The hidden state at the start of an episode; None if the policy is not recurrent."""
        return init_hidden_states(self.actor).get("policy")

    def compute_distribution(
        self, observation: PyTree[Array], states: HiddenStates, critic_memory: Memory | None = None
    ) -> tuple[Distribution, HiddenStates]:
        """Return the action distribution for one raw `observation`, and the next hidden `states`.

        The state of `critic_memory`, if any, is advanced too.
        """
        inputs = self.observation_normaliser(observation)
        features, states = step_memory((self.actor, critic_memory), inputs, states)
        return self.actor(features), states

    def distribution(self, observation: PyTree[Array]) -> Distribution:
        """Return a feed-forward policy's action distribution for one raw `observation`."""
        return self.compute_distribution(observation, {})[0]

    def get_normalised_action(
        self, observation: PyTree[Array], states: HiddenStates, critic_memory: Memory | None = None
    ) -> tuple[Array, HiddenStates]:
        """`compute_distribution`, with the deterministic action: discrete, or in [-1, 1]."""
        distribution, states = self.compute_distribution(observation, states, critic_memory)
        return distribution.squash(distribution.mode()), states

    def _broadcast_state(self, state: ArrayLike | None, batch_shape: tuple) -> HiddenStates:
        if (initial_state := self.initial_state) is None:
            if state is not None:
                raise InputError("this policy is not recurrent, so it takes no state")
            return {}
        if state is None:
            raise InputError(
                "this policy is recurrent: call it as `action, state = policy(observation, state)`,"
                " and begin each episode with `policy.initial_state`"
            )
        shapes = initial_state.shape, batch_shape + initial_state.shape
        if np.shape(state) not in shapes:
            raise InputError(f"state must have shape {shapes[1]}; got {np.shape(state)}")
        return {"policy": jnp.broadcast_to(jnp.asarray(state, float), shapes[1])}

    def _fill_privileged_keys(self, observation: Any) -> Any:
        """Add zeros for the privileged keys that `observation` lacks: the actor drops them."""
        spaces = self.observation_normaliser.space
        if not (isinstance(observation, Mapping) and isinstance(spaces, Mapping)):
            return observation
        present_keys = [key for key in observation if key in spaces]
        missing_keys = set(get_privileged_keys(self.actor)) - set(present_keys)
        if not (present_keys and missing_keys):
            return observation
        structure: Any
        (space, *_), structure = jax.tree.flatten(spaces[present_keys[0]])
        leaf, *_ = structure.flatten_up_to(observation[present_keys[0]])
        batch_shape = np.shape(leaf)[: max(np.ndim(leaf) - len(space.shape), 0)]
        zeros = jnp.zeros if isinstance(leaf, jax.Array) else np.zeros
        return dict(observation) | jax.tree.map(
            lambda space: zeros(batch_shape + space.shape, space.dtype),
            {key: spaces[key] for key in missing_keys},
        )

    def __call__(self, observation: PyTree[ArrayLike], state: ArrayLike | None = None) -> Any:
        """Return the deterministic action: a JAX array for JAX input, and otherwise NumPy.

        Args:
            observation: One raw observation, or a batch with any leading axes. The privileged
                keys of a dictionary may be absent.
            state: A recurrent policy's hidden state, which begins as `initial_state`. The result
                is then the pair of the action and the next state.
        """
        structure: Any
        observation_space = self.observation_normaliser.space
        spaces, structure = jax.tree.flatten(observation_space)
        try:
            leaves = structure.flatten_up_to(self._fill_privileged_keys(observation))
        except ValueError as error:
            raise InputError(f"this policy observes {observation_space}: {error}") from None
        leaves = [leaf if isinstance(leaf, jax.Array) else np.asarray(leaf) for leaf in leaves]
        batch_axis_count = max(leaves[0].ndim - len(spaces[0].shape), 0)
        for space, leaf in zip(spaces, leaves, strict=True):
            if leaf.shape[batch_axis_count:] != space.shape:
                raise InputError(f"this policy observes shape {space.shape}; got {leaf.shape}")
        states = self._broadcast_state(state, leaves[0].shape[:batch_axis_count])
        results = _compute_actions(self, structure.unflatten(leaves), states, batch_axis_count)
        if not isinstance(leaves[0], jax.Array):
            results = jax.tree.map(lambda leaf: np.array(leaf)[()], results)
        action, states = results
        return (action, states["policy"]) if states else action


@functools.partial(jax.jit, static_argnums=3)
def _compute_actions(
    policy: Policy, observation: PyTree[Array], states: HiddenStates, batch_axis_count: int
) -> tuple[Array, HiddenStates]:
    get_action = policy.get_normalised_action
    for _ in range(batch_axis_count):
        get_action = jax.vmap(get_action)
    with jax.default_matmul_precision("highest"):
        action, states = get_action(observation, states)
    return policy.action_space.from_unit(action), states
