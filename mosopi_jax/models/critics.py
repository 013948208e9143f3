"""Critics of states (V) or of actions in states (Q), alone or in an ensemble."""

import abc
import functools
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, Scalar

from mosopi_jax.models.distributions import Distribution
from mosopi_jax.models.layers import Dense
from mosopi_jax.models.losses import Loss, Squared
from mosopi_jax.models.memory import Memory, apply_memory
from mosopi_jax.models.networks import MLP, Network, Torso, get_output_size
from mosopi_jax.numerics.backend import has_accelerator
from mosopi_jax.numerics.trees import map_members, stack_trees
from mosopi_jax.part import Part, component_field, option, size
from mosopi_jax.spaces import ActionSpace, Discrete, MultiDiscrete


class CriticNetwork(eqx.Module):
    """A critic's weights. Its methods take one state's features, and normalised actions.

    The arrays of `torsos` and `heads` have a leading axis over the members of the ensemble.
    """

    torsos: Torso
    heads: Dense
    loss: Loss = eqx.field(static=True)
    combine: str = eqx.field(static=True)
    memory: Memory | None = eqx.field(default=None, kw_only=True)

    @abc.abstractmethod
    def _compute_output(
        self, torso: Torso, head: Dense, features: PyTree[Array], action: Array
    ) -> Array:
        """Compute the output of the ensemble member with this `torso` and `head`."""

    def compute_outputs(
        self, features: PyTree[Array], action: Array
    ) -> Float[Array, "members outputs"]:
        """Compute each member's raw output for `features` and `action`."""

        def compute_member_output(member: tuple[Torso, Dense], *inputs: PyTree[Array]) -> Array:
            return self._compute_output(*member, *inputs)

        inputs = apply_memory(self.memory, features)
        return map_members(compute_member_output, (self.torsos, self.heads), inputs, action)

    def __call__(self, features: PyTree[Array], action: Array) -> Scalar:
        """Compute the ensemble's value of `action`, which a V critic ignores, at `features`."""
        values = jax.vmap(self.loss.value)(self.compute_outputs(features, action))
        return values.min() if self.combine == "min" else values.mean()

    def compute_loss(self, features: PyTree[Array], action: Array, target: Scalar) -> Scalar:
        """Average the members' losses for `target` at `features` and `action`."""
        return jax.vmap(self.loss.error, (0, None))(
            self.compute_outputs(features, action), target
        ).mean()

    def compute_q_values(self, features: PyTree[Array], actions: Array) -> Float[Array, " k"]:
        """Compute Q(s, a) at `features` for each of k `actions`."""
        return jax.vmap(self, (None, 0))(features, actions)

    def compute_state_value(
        self, features: PyTree[Array], policy: Distribution, key: PRNGKeyArray
    ) -> Scalar:
        """Compute E_pi Q(s, a): exactly for `Discrete` actions, else from a sample of `policy`."""
        actions, weights = policy.quadrature(key, 1)
        return (weights * self.compute_q_values(features, policy.squash(actions))).sum()

    def compute_probs(self, features: PyTree[Array], action: Array) -> Float[Array, " outputs"]:
        """Compute the distribution of the return of `action`, whose mean is this critic's value."""
        outputs = self.compute_outputs(features, action)
        probs = jax.nn.softmax(outputs)
        if self.combine == "mean":
            return probs.mean(0)
        return probs[jax.vmap(self.loss.value)(outputs).argmin()]

    def compute_state_probs(
        self, features: PyTree[Array], policy: Distribution, key: PRNGKeyArray
    ) -> Float[Array, " outputs"]:
        """Compute the distribution of the return whose mean is `compute_state_value`."""
        actions, weights = policy.quadrature(key, 1)
        actions = policy.squash(actions)
        if len(actions) == 1:  # a CPU is slow at the products of a second `vmap`
            return self.compute_probs(features, actions[0])
        probs = jax.vmap(self.compute_probs, (None, 0))(features, actions)
        return (weights[:, None] * probs).sum(0)


class _VNetwork(CriticNetwork):
    def _compute_output(
        self, torso: Torso, head: Dense, features: PyTree[Array], action: Array
    ) -> Array:
        return head(torso(features))

    def compute_state_value(
        self, features: PyTree[Array], policy: Distribution, key: PRNGKeyArray
    ) -> Scalar:
        return self(features, policy.mode())


class _DiscreteQNetwork(CriticNetwork):
    def _compute_output(
        self, torso: Torso, head: Dense, features: PyTree[Array], action: Array
    ) -> Array:
        return head(torso(features)).reshape(-1, self.loss.outputs)[action]


class _ContinuousQNetwork(CriticNetwork):
    def _compute_output(
        self, torso: Torso, head: Dense, features: PyTree[Array], action: Array
    ) -> Array:
        # Doubled, actions are about as large as the standardised features beside them.
        return head(torso((features, 2 * action)))

    def compute_q_values(self, features: PyTree[Array], actions: Array) -> Float[Array, " k"]:
        if has_accelerator():
            return super().compute_q_values(features, actions)
        # Under a `vmap` over states, a second one makes 3-D products, which a CPU does slowly.
        _, values = jax.lax.scan(lambda _, a: (None, self(features, a)), None, actions, unroll=4)
        return values


class _FactoredQNetwork(_ContinuousQNetwork):
    """It takes the one-hot factors as inputs, as there are too many actions for one output each."""

    action_space: MultiDiscrete = eqx.field(static=True)

    def _compute_output(
        self, torso: Torso, head: Dense, features: PyTree[Array], action: Array
    ) -> Array:
        encoded_action = self.action_space.encode_one_hot(self.action_space.from_unit(action))
        return super()._compute_output(torso, head, features, encoded_action)


class Critic(Part):
    """The configuration of a critic.

    Args:
        network: The torso of each member.
        loss: How values are represented and fitted.
        ensemble: Number of members, all fitted to the same targets.
        combine: "min" or "mean", the reduction over members.
    """

    network: Network = component_field(MLP(), "Critic network (torso).")
    loss: Loss = component_field(Squared(), "Value loss, and with it the representation of values.")
    ensemble: int = size(1, "Number of critics, all fitted to the same targets.")
    combine: str = option(
        "min", "Reduction over the critics; min is clipped double Q.", ("min", "mean")
    )

    is_q_function: eqx.AbstractClassVar[bool]

    @abc.abstractmethod
    def build(
        self, features: PyTree[Array], actions: ActionSpace, key: PRNGKeyArray
    ) -> CriticNetwork:
        """Initialise weights for inputs shaped like `features` and the action space `actions`."""

    def _build_ensemble(
        self,
        cls: Callable[..., CriticNetwork],
        features: PyTree[Array],
        value_count: int,
        key: PRNGKeyArray,
        action_size: int = 0,
    ) -> CriticNetwork:
        memory, inputs = self.network.build_memory(features, "critic", key)
        inputs = (inputs, jnp.zeros(action_size)) if action_size else inputs
        torso_keys, head_keys = jax.random.split(key, (2, self.ensemble))
        torsos = [self.network.build(inputs, key) for key in torso_keys]
        shape = get_output_size(torsos[0], inputs), value_count * self.loss.outputs
        heads = [Dense(*shape, key, gain=0.1) for key in head_keys]
        return cls(stack_trees(torsos), stack_trees(heads), self.loss, self.combine, memory=memory)


class V(Critic):
    """A state-value function. Advantages come from the returns of the actions taken."""

    is_q_function: ClassVar[bool] = False

    def build(
        self, features: PyTree[Array], actions: ActionSpace, key: PRNGKeyArray
    ) -> CriticNetwork:
        return self._build_ensemble(_VNetwork, features, 1, key)


class Q(Critic):
    """An action-value function. It scores newly sampled actions, so it can learn from replay."""

    is_q_function: ClassVar[bool] = True

    def build(
        self, features: PyTree[Array], actions: ActionSpace, key: PRNGKeyArray
    ) -> CriticNetwork:
        if isinstance(actions, Discrete):
            return self._build_ensemble(_DiscreteQNetwork, features, actions.n, key)
        cls: Callable[..., CriticNetwork] = _ContinuousQNetwork
        if isinstance(actions, MultiDiscrete):
            cls = functools.partial(_FactoredQNetwork, action_space=actions)
        return self._build_ensemble(cls, features, 1, key, actions.size)
