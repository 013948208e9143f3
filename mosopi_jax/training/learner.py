"""The two equations of Modified Soft Policy Iteration.

improve    find pi' with  T_pi' v >= T_pi v      any step of `mosopi_jax.greedy`
evaluate   v' = (T_pi')^m v                      any evaluation of `mosopi_jax.evaluation`
"""

import dataclasses
import functools
from typing import Any

import jax
from jaxtyping import PRNGKeyArray, Scalar

from mosopi_jax.algorithm import Algorithm
from mosopi_jax.data.experience import Experience, Transition
from mosopi_jax.data.sequences import sample_with_memory
from mosopi_jax.evaluation import Bellman
from mosopi_jax.greedy.surrogate import AdvantageBatch, Pathwise, Surrogate
from mosopi_jax.numerics.trace_cache import cache_trace
from mosopi_jax.training.metrics import Metrics, compute_bellman_residuals, compute_policy_metrics
from mosopi_jax.training.state import LearnerState


@jax.jit
def update_learner(
    algo: Algorithm,
    learner: LearnerState,
    experience: Experience,
    schedule_factor: Scalar,
    keys: list[PRNGKeyArray],
) -> tuple[LearnerState, Metrics]:
    """Improve the policy, evaluate it partially, and tune the temperature.

    Args:
        algo: Selects the greedy step and the evaluation.
        learner: The networks and component states to update.
        experience: The transitions to learn from.
        schedule_factor: Multiplies learning rates and KL bounds.
        keys: Five random keys.
    """
    state_key, action_key, improve_key, evaluate_key, residual_key = keys
    temperature = algo.temperature.get_temperature(learner.log_temperature_ratio)
    bellman = Bellman(
        learner.actor, learner.critic, algo.gamma, temperature, algo.temperature.target
    )

    # Improve: find pi' with T_pi' v >= T_pi v.
    surrogate, transitions = _build_surrogate(
        algo, bellman, experience, schedule_factor, state_key, action_key
    )
    actor, greedy_state = algo.greedy.improve(
        learner.actor, learner.greedy_state, surrogate, improve_key
    )

    # Evaluate: v' = (T_pi')^m v.
    bellman = dataclasses.replace(bellman, actor=actor)
    critic, evaluation_state, loss = algo.evaluation.evaluate(
        bellman, learner.evaluation_state, experience, schedule_factor, evaluate_key
    )

    entropy = surrogate.old.entropy().mean()
    log_ratio = algo.temperature.update_state(learner.log_temperature_ratio, entropy)
    reward_scale = experience.reward_scale
    metrics = (
        {"critic_loss": loss, "entropy": entropy, "temperature": temperature}
        | compute_policy_metrics(algo.greedy, surrogate, actor)
        | algo.greedy.get_state_metrics(greedy_state)
        | compute_bellman_residuals(bellman, critic, transitions, reward_scale, residual_key)
    )
    return LearnerState(actor, critic, greedy_state, evaluation_state, log_ratio), metrics


@functools.partial(cache_trace, get_fingerprint=tuple)
def update_learner_from_stored_trace(
    algo: Algorithm, *arguments: Any
) -> tuple[LearnerState, Metrics]:
    """`update_learner` through the trace cache; only for built-in components on one device."""
    with jax.default_matmul_precision(algo.precision):  # it is exported outside `step`
        return update_learner(algo, *arguments)


def _sample_states(bellman: Bellman, experience: Experience, key: PRNGKeyArray) -> Transition:
    if not experience.is_recurrent:
        return experience.sample_transitions(key)
    networks = bellman.actor, bellman.critic
    state_count = experience.sample_sizes and experience.sample_sizes[0]
    return sample_with_memory(
        lambda sequences: sequences.sample_transitions(key),
        networks,
        experience,
        state_count,
        0,
        key,
    )


def _build_surrogate(
    algo: Algorithm,
    bellman: Bellman,
    experience: Experience,
    schedule_factor: Scalar,
    state_key: PRNGKeyArray,
    action_key: PRNGKeyArray,
) -> tuple[Surrogate, Transition]:
    """Return the greedy step's objective, and the transitions whose states it holds."""
    actor, critic, greedy = bellman.actor, bellman.critic, algo.greedy
    if algo.critic.is_q_function:
        transitions = _sample_states(bellman, experience, state_key)
        batch = AdvantageBatch.from_q_values(actor, critic, transitions, greedy.actions, action_key)
    else:
        targets = algo.evaluation.estimator.compute_targets(bellman, experience, action_key)
        transitions = targets.steps
        batch = AdvantageBatch.from_returns(actor, critic, transitions, targets.returns)
    surrogate = (Pathwise if greedy.pathwise else Surrogate)(
        batch,
        critic,
        algo.gamma,
        bellman.temperature,
        schedule_factor,
        needs_shuffle=experience.is_full_batch,
    )
    return surrogate.standardise_advantages() if greedy.standardise else surrogate, transitions
