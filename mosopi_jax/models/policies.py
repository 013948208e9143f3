"""Policy configurations, and the actors that they build."""

import abc
import dataclasses
import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from mosopi_jax.models import distributions
from mosopi_jax.models.distributions import Distribution
from mosopi_jax.models.layers import Dense
from mosopi_jax.models.memory import Memory, apply_memory, get_inputs
from mosopi_jax.models.networks import MLP, Network, Torso, get_output_size
from mosopi_jax.models.normalisation import get_action_mask
from mosopi_jax.numerics.trees import find_nodes
from mosopi_jax.part import Part, component_field, option
from mosopi_jax.spaces import ActionSpace, Discrete, MultiDiscrete, get_legal_actions

_HEAD_GAIN = 0.01  # an untrained policy is nearly the same in every state


class Actor(eqx.Module):
    """A policy's weights."""

    @abc.abstractmethod
    def __call__(self, features: PyTree[Array]) -> Distribution:
        """Return the action distribution at one state's `features`."""


class _UnprivilegedTorso(eqx.Module):
    """A torso that does not receive the privileged keys of an observation."""

    torso: Torso
    privileged: tuple[str, ...] = eqx.field(static=True)

    def __call__(self, features: PyTree[Array]) -> Array:
        return self.torso(drop_keys(self.privileged, get_inputs(features)))


class _RecurrentTorso(eqx.Module):
    memory: Memory
    torso: Torso

    def __call__(self, features: PyTree[Array]) -> Array:
        return self.torso(apply_memory(self.memory, features))


def get_privileged_keys(actor: Actor) -> tuple[str, ...]:
    """Return the keys of a dictionary observation that `actor` never reads."""
    return next((torso.privileged for torso in find_nodes(actor, _UnprivilegedTorso)), ())


def drop_keys(keys: tuple[str, ...], features: PyTree) -> PyTree:
    """Return the dictionary `features` without `keys`; with no keys, any pytree unchanged."""
    return {k: v for k, v in features.items() if k not in keys} if keys else features


class PolicyConfig(Part):
    """The configuration of a policy.

    Args:
        network: The policy's torso.
        privileged: Whether it sees the privileged observations too, as a teacher does.
    """

    network: Network = component_field(MLP(), "Policy network (torso).")
    _: dataclasses.KW_ONLY
    privileged: bool = option(False, "Give the policy the privileged observations, as a teacher.")

    discrete: ClassVar[bool] = False

    def build(
        self,
        features: PyTree[Array],
        privileged_keys: tuple[str, ...],
        actions: ActionSpace,
        key: PRNGKeyArray,
    ) -> Actor:
        """Initialise an actor for `features` without `privileged_keys`, and the space `actions`."""
        torso_key, head_key = jax.random.split(key)
        privileged_keys = () if self.privileged else privileged_keys
        inputs = drop_keys(privileged_keys, features)
        memory, inputs = self.network.build_memory(inputs, "policy", torso_key)
        torso = self.network.build(inputs, torso_key)
        head = Dense(get_output_size(torso, inputs), actions.size, head_key, _HEAD_GAIN)
        if memory is None:
            torso = _UnprivilegedTorso(torso, privileged_keys)
        else:
            encoder = _UnprivilegedTorso(memory.encoder, privileged_keys)
            torso = _RecurrentTorso(eqx.tree_at(lambda node: node.encoder, memory, encoder), torso)
        return self.build_actor(torso, head, actions)

    @abc.abstractmethod
    def build_actor(self, torso: Torso, head: Dense, actions: Any) -> Actor:
        """Build an actor in the space `actions`. Its logits or mean are `head(torso(features))`."""


class _SoftmaxActor(Actor):
    torso: Torso
    logits: Dense
    action_space: Discrete | MultiDiscrete = eqx.field(static=True)

    def __call__(self, features: PyTree[Array]) -> Distribution:
        logits, space = self.logits(self.torso(features)), self.action_space
        legal_mask = get_legal_actions(space, get_action_mask(features))
        if isinstance(space, Discrete):
            return distributions.Categorical.from_logits(logits, legal_mask)
        factors = distributions.Categorical.from_logits(space.split_factors(logits), legal_mask)
        return distributions.MultiCategorical(factors)


class Categorical(PolicyConfig):
    """A softmax over the legal discrete actions, or one over each factor of `MultiDiscrete`."""

    discrete: ClassVar[bool] = True

    def build_actor(self, torso: Torso, head: Dense, actions: Any) -> Actor:
        return _SoftmaxActor(torso, head, actions)


class _NormalActor(Actor):
    torso: Torso
    mean: Dense
    log_scale: Dense
    family: type[distributions.Normal] = eqx.field(static=True)
    state_dependent: bool = eqx.field(static=True)

    def __call__(self, features: PyTree[Array]) -> Distribution:
        x = self.torso(features)
        # A state-independent scale is a layer with a zero input, so that K-FAC covers it too.
        log_scale = self.log_scale(x if self.state_dependent else jnp.zeros(1))
        return self.family(self.mean(x), jnp.clip(log_scale, math.log(1e-3), math.log(7)))


class _Continuous(PolicyConfig):
    state_dependent: bool = option(False, "State-dependent standard deviation.")

    family: eqx.AbstractClassVar[type[distributions.Normal]]

    def build_actor(self, torso: Torso, head: Dense, actions: Any) -> Actor:
        input_size, output_size = head.weight.shape
        log_scale = Dense(
            input_size if self.state_dependent else 1, output_size, jax.random.key(0), 0.0
        )
        return _NormalActor(torso, head, log_scale, self.family, self.state_dependent)


class Gaussian(_Continuous):
    """A diagonal normal distribution, whose samples are clipped to the action bounds."""

    family: ClassVar[type[distributions.Normal]] = distributions.Normal


class TanhGaussian(_Continuous):
    """A diagonal normal distribution, squashed into the action bounds by tanh."""

    family: ClassVar[type[distributions.Normal]] = distributions.TanhNormal
