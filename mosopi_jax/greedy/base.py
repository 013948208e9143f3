"""The base classes of softened greedy steps."""

import abc
from typing import ClassVar

import jax
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree, Scalar

from mosopi_jax.greedy.surrogate import AdvantageBatch, Surrogate
from mosopi_jax.models.critics import CriticNetwork
from mosopi_jax.models.distributions import Distribution
from mosopi_jax.models.policies import Actor
from mosopi_jax.optimisation.optimisers import (
    Optimiser,
    OptimiserFactory,
    max_grad_norm_field,
    optimiser_field,
)
from mosopi_jax.part import Part, number, option, size

type GreedyState = PyTree[Array]
"""The arrays that a greedy step keeps between iterations; None if it keeps none."""


class Greedy(Part):
    """Base class of greedy steps, which find a policy pi' with T_pi' v >= T_pi v.

    Args:
        pathwise: Whether to differentiate Q, instead of weighting sampled actions.
        actions: Continuous actions per state that Q scores.
        standardise: Whether to divide the gain by the standard deviation of the advantages.
    """

    pathwise: bool = option(
        False, "Reparameterised gradient through Q, instead of likelihood ratios."
    )
    # Two pairs: one, centred on itself, gives no gradient for the scale of the policy.
    actions: int = size(4, "Action samples per state that Q scores, in antithetic pairs.")
    standardise: bool = option(
        True, "Advantage normalisation: divide the gain by their standard deviation."
    )

    needs_all_actions: ClassVar[bool] = False
    needs_dense_layers: ClassVar[bool] = False
    needs_teacher: ClassVar[bool] = False

    @property
    def acts_with_critic(self) -> bool:
        """Whether the policy is the argmax of Q, and so reads all that the critic does."""
        return False

    def wrap_actor(self, actor: Actor, critic: CriticNetwork) -> Actor:
        """Return the actor that this step improves.

        Args:
            actor: The untrained actor of the policy configuration.
            critic: The untrained critic.
        """
        return actor

    def init(self, actor: Actor) -> GreedyState:
        """Return the arrays that this step keeps between iterations. They are checkpointed.

        Args:
            actor: The initial policy's weights.
        """
        return None

    def diagnostics(self, surrogate: Surrogate, new: Distribution) -> dict[str, Scalar]:
        """Return scalar metrics of the improved policy, to be logged by name.

        Args:
            surrogate: The objective, on a subsample of its states.
            new: The improved policy's distributions in those states.
        """
        return {}

    def get_state_metrics(self, state: GreedyState) -> dict[str, Scalar]:
        """Return scalars of this step's state, to be logged by name.

        Args:
            state: As `improve` returned it.
        """
        return {}

    @abc.abstractmethod
    def improve(
        self, actor: Actor, state: GreedyState, surrogate: Surrogate, key: PRNGKeyArray
    ) -> tuple[Actor, GreedyState]:
        """Return the improved actor, and the next state.

        Args:
            actor: The weights of the current policy, pi_k.
            state: From `init`, or from the previous call.
            surrogate: Estimates the gain of any candidate policy.
            key: A random key for this call.
        """


class Ascent(Greedy):
    """A greedy step that maximises its `objective` by gradient ascent on minibatches of states.

    Args:
        epochs: Passes over the states per iteration.
        batch_size: States per gradient step.
        learning_rate: Multiplied by the schedule's factor.
        weight_decay: Decoupled weight decay.
        optimiser: The name of an Optax optimiser, or a function from a learning rate to one.
        max_grad_norm: The maximum global norm of a gradient; None disables clipping.
    """

    epochs: int = size(1, "Policy epochs per iteration.")
    batch_size: int = size(256, "Policy minibatch size.")
    learning_rate: float = number(1e-3, "Policy learning rate.", above=0)
    weight_decay: float = number(0.0, "Policy weight decay, decoupled as in AdamW.", at_least=0)
    optimiser: OptimiserFactory = optimiser_field("Policy")
    max_grad_norm: float | None = max_grad_norm_field("Policy")

    @abc.abstractmethod
    def objective(self, surrogate: Surrogate, new: Distribution) -> Scalar:
        """Return the scalar to maximise.

        Args:
            surrogate: The gain estimator, restricted to one minibatch.
            new: The candidate policy's distributions in the minibatch's states.
        """

    def init(self, actor: Actor) -> optax.OptState:
        return Optimiser.from_config(self).init_state(actor)

    def improve(
        self, actor: Actor, state: GreedyState, surrogate: Surrogate, key: PRNGKeyArray
    ) -> tuple[Actor, GreedyState]:
        optimiser = Optimiser.from_config(self, surrogate.pace)
        packer = optimiser.create_packer(actor)

        def compute_loss(actor: Actor, batch: AdvantageBatch) -> Scalar:
            minibatch = surrogate.with_batch(batch)
            return -self.objective(minibatch, minibatch.policy(packer.unpack(actor)))

        def run_policy_epoch(
            carry: tuple[Actor, optax.OptState], key: PRNGKeyArray
        ) -> tuple[tuple, None]:
            actor, optimiser_state, _ = optimiser.run_epoch(
                compute_loss,
                *carry,
                surrogate.batch,
                batch_size=self.batch_size,
                shuffle_key=key if surrogate.needs_shuffle else None,
                dropout_key=key,
            )
            return (actor, optimiser_state), None

        keys = jax.random.split(key, self.epochs)
        return packer.unpack(jax.lax.scan(run_policy_epoch, packer.pack((actor, state)), keys)[0])
