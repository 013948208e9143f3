"""Partial evaluation by m Bellman regressions."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from mosopi_jax.data.experience import Experience
from mosopi_jax.errors import InputError
from mosopi_jax.evaluation.base import Evaluation
from mosopi_jax.evaluation.bellman import Bellman, Targets
from mosopi_jax.models.critics import CriticNetwork
from mosopi_jax.models.memory import unroll_memory
from mosopi_jax.models.network_state import BATCH_AXIS
from mosopi_jax.numerics import Number
from mosopi_jax.numerics.control_flow import select_lazily
from mosopi_jax.optimisation.optimisers import (
    Optimiser,
    OptimiserFactory,
    max_grad_norm_field,
    optimiser_field,
)
from mosopi_jax.part import number, size


def compute_loss_terms(critic: CriticNetwork, targets: Targets) -> Float[Array, " n"]:
    """Return each step's term of the critic's mean loss over the valid steps."""
    steps = targets.steps
    labels: Any = targets.probs if critic.loss.needs_distribution else targets.returns
    compute_losses = jax.vmap(critic.compute_loss, axis_name=BATCH_AXIS)
    losses = compute_losses(
        unroll_memory(critic, steps.observation), steps.normalised_action, labels
    )
    return steps.valid * losses / jnp.maximum(steps.valid.sum(), 1)


class RegressionState(NamedTuple):
    """The state of `Regression`."""

    target_critic: CriticNetwork
    optimiser_state: optax.OptState


class Regression(Evaluation):
    """m regressions of the critic on targets from a target network, which is updated after each.

    Each epoch computes a batch of targets in one forward pass, and takes gradient steps over it.
    `m` only selects the epochs after which the target network is updated, so it can be vmapped,
    and every m costs the same.

    Args:
        m: Regressions per iteration; at most `blocks`.
        blocks: Critic epochs per iteration.
        batch_size: Targets per gradient step.
        learning_rate: Multiplied by the schedule's factor.
        weight_decay: Decoupled weight decay.
        target_rate: Polyak coefficient (tau) of the target network; 1 is a hard update.
        optimiser: The name of an Optax optimiser, or a function from a learning rate to one.
        max_grad_norm: The maximum global norm of a gradient; None disables clipping.
    """

    m: int = number(
        5,
        "Bellman regressions (target network updates) per iteration; at most `blocks`.",
        at_least=1,
    )
    blocks: int = size(25, "Critic epochs per iteration, divided among the m regressions.")
    batch_size: int = size(256, "Critic minibatch size.")
    learning_rate: float = number(1e-3, "Critic learning rate.", above=0)
    weight_decay: float = number(0.0, "Critic weight decay, decoupled as in AdamW.", at_least=0)
    target_rate: float = number(
        1.0,
        "Polyak coefficient (tau) of the target network; 1 is a hard update.",
        above=0,
        at_most=1,
    )
    optimiser: OptimiserFactory = optimiser_field("Critic")
    max_grad_norm: float | None = max_grad_norm_field("Critic")

    def __check_init__(self) -> None:
        super().__check_init__()  # Equinox would run it only after this one
        if isinstance(self.m, int) and self.m > self.blocks:
            raise InputError(
                f"evaluation.m must be at most evaluation.blocks ({self.blocks}); got {self.m}"
            )

    def check_mapped_fields(self, key: PRNGKeyArray) -> PRNGKeyArray:
        # The check is a host callback, so only a program that maps over `m` has it.
        get_valid_m = jax.custom_batching.custom_vmap(lambda m: m)

        @get_valid_m.def_vmap
        def check_batch(_: int, __: list[bool], m: Array) -> tuple[Array, bool]:
            message = f"evaluation.m must be from 1 to evaluation.blocks ({self.blocks})"
            return eqx.error_if(m, (m < 1) | (m > self.blocks), message), True

        is_valid = get_valid_m(jnp.asarray(self.m)) == self.m
        key_data = jnp.where(is_valid, jax.random.key_data(key), 0)
        return jax.random.wrap_key_data(key_data, impl=jax.random.key_impl(key))

    def count_gradient_steps(self, target_count: int) -> int:
        return self.blocks * max(target_count // self.batch_size, 1)

    def init(self, critic: CriticNetwork) -> RegressionState:
        return RegressionState(
            jax.tree.map(jnp.copy, critic), Optimiser.from_config(self).init_state(critic)
        )

    def evaluate(
        self,
        bellman: Bellman,
        state: RegressionState,
        experience: Experience,
        pace: Number,
        key: PRNGKeyArray,
    ) -> tuple[CriticNetwork, RegressionState, Scalar]:
        optimiser = Optimiser.from_config(self, pace)
        packer = optimiser.create_packer(bellman.critic)

        def compute_targets(target_critic: CriticNetwork, key: PRNGKeyArray) -> Targets:
            operator = dataclasses.replace(bellman, critic=packer.unpack(target_critic))
            return self.estimator.compute_targets(operator, experience, key)

        def run_critic_epoch(carry: tuple, epoch_inputs: tuple) -> tuple[tuple, None]:
            critic, target_critic, optimiser_state, cached_targets, loss_sum = carry
            target_key, shuffle_key, begins_regression, target_rate = epoch_inputs
            if experience.is_full_batch:  # the same steps keep their targets through a regression
                targets = cached_targets = select_lazily(
                    begins_regression, compute_targets, (target_critic, target_key), cached_targets
                )
            else:
                targets = compute_targets(target_critic, target_key)
            critic, optimiser_state, loss = optimiser.run_epoch(
                lambda critic, targets: compute_loss_terms(packer.unpack(critic), targets),
                critic,
                optimiser_state,
                targets,
                batch_size=self.batch_size,
                shuffle_key=shuffle_key if experience.is_full_batch else None,
                dropout_key=shuffle_key,
            )
            target_critic = optax.incremental_update(critic, target_critic, target_rate)
            return (critic, target_critic, optimiser_state, cached_targets, loss_sum + loss), None

        cached_targets = None
        if experience.is_full_batch:
            cached_targets = optax.tree.zeros_like(
                jax.eval_shape(compute_targets, bellman.critic, key)
            )
        completed_regressions = jnp.arange(-1, self.blocks + 1) * self.m // self.blocks
        is_boundary = jnp.diff(completed_regressions) > 0
        keys = jax.random.split(key, (2, self.blocks))
        scan_inputs = *keys, is_boundary[:-1], is_boundary[1:] * self.target_rate
        initial_carry = *packer.pack((bellman.critic, *state)), cached_targets, jnp.zeros(())
        (critic, target_critic, optimiser_state, _, loss_sum), _ = jax.lax.scan(
            run_critic_epoch, initial_carry, scan_inputs
        )
        return *packer.unpack(
            (critic, RegressionState(target_critic, optimiser_state))
        ), loss_sum / self.blocks
