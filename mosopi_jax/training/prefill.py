"""Loading a dataset into a new run: its replay buffer, and its normalisers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mosopi_jax.algorithm import Algorithm
from mosopi_jax.data.dataset import Dataset
from mosopi_jax.data.observation_ring import count_slots, has_image
from mosopi_jax.data.sources import Replay
from mosopi_jax.errors import InputError
from mosopi_jax.models.memory import init_hidden_states
from mosopi_jax.models.normalisation import ReturnStatistics
from mosopi_jax.numerics.trees import index_tree
from mosopi_jax.training.state import State


def check_accepts_dataset(algo: Algorithm) -> Replay:
    """Return the replay buffer of `algo`; raise `InputError` if it has none."""
    if not isinstance(algo.source, Replay):
        raise InputError(
            "a dataset needs a replay buffer, and this algorithm learns from its last rollout"
            " only; use a preset such as moppo, or critic q with source replay"
        )
    if algo.greedy.needs_teacher:
        raise InputError("distillation learns from the student's own steps, so it takes no dataset")
    return algo.source


def check_dataset_fits(algo: Algorithm, dataset: Dataset) -> None:
    """Raise `InputError` unless `algo` can store all of `dataset`, and learn from it."""
    source, env_count = check_accepts_dataset(algo), algo.num_envs
    if algo.evaluation.estimator.needs_density and dataset.log_probs is None:
        raise InputError(
            "evaluation.estimator weights by the behaviour policy's density, and the dataset has no"
            " log_probs; add them, or use evaluation.estimator n_step or one_step"
        )
    row_count = source.count_rows(algo.rollout_length, env_count)
    dataset_row_count = dataset.count_rows(env_count)
    if dataset_row_count > row_count:
        raise InputError(
            f"the dataset has {dataset.step_count:,} steps, and the replay buffer holds"
            f" {row_count * env_count:,}; raise source.capacity, or pass fewer steps"
        )
    if isinstance(dataset.terminals, np.ndarray) and source.deduplicate:
        (end_indices,) = (dataset.terminals | dataset.timeouts).nonzero()
        end_count = np.bincount(end_indices // dataset_row_count, minlength=1).max()
        slot_count = dataset_row_count + end_count + 1
        is_deduplicated = has_image(index_tree(dataset.observations, (None, slice(1))))
        if is_deduplicated and slot_count > count_slots(row_count, algo.rollout_length):
            raise InputError(
                "the dataset's steps and final observations do not fit in the replay buffer; raise"
                f" source.capacity to {slot_count * env_count:,}"
            )


def prefill_state(algo: Algorithm, state: State, dataset: Dataset) -> State:
    """Store `dataset` as the rollouts before iteration 0, and merge it into the statistics."""
    check_dataset_fits(algo, dataset)
    rollout_length, env_count = algo.rollout_length, algo.num_envs
    row_count = dataset.count_rows(env_count)
    networks = state.learner.actor, state.learner.critic
    first_observation = index_tree(state.rollout_state.envs.episode.observation, 0)
    distribution, _ = state.policy.compute_distribution(
        first_observation, init_hidden_states(networks), state.learner.critic.memory
    )

    def add_rollout(iteration: Array, carry: tuple) -> tuple:
        buffer, normaliser = carry
        row_indices = row_count + iteration * rollout_length + jnp.arange(rollout_length)
        # At the target entropy, a step of unknown density gets no entropy bonus.
        rollout = dataset.get_rows(
            row_indices, env_count, state.action_space, -algo.temperature.target
        )
        rollout = dataclasses.replace(
            rollout,
            action=distribution.unsquash(rollout.normalised_action),
            hidden_states=init_hidden_states(networks, rollout.valid.shape),
        )
        buffer, _ = algo.source.add(buffer, rollout, iteration, normaliser, jnp.ones(()))
        return buffer, normaliser.update_statistics(rollout.observation, rollout.valid)

    buffer, normaliser = jax.lax.fori_loop(
        -row_count // rollout_length,
        0,
        add_rollout,
        (state.replay_buffer, state.observation_normaliser),
    )
    return dataclasses.replace(
        state,
        observation_normaliser=normaliser,
        return_statistics=_merge_returns(algo, state.return_statistics, dataset),
        replay_buffer=buffer,
        dataset_row_count=jnp.full((), row_count, int),
    )


def _merge_returns(
    algo: Algorithm, statistics: ReturnStatistics, dataset: Dataset
) -> ReturnStatistics:
    """The dataset counts as one environment, so that its discounted sums span whole episodes."""
    rewards, terminals = jnp.asarray(dataset.rewards, float), jnp.asarray(dataset.terminals)
    merged = dataclasses.replace(statistics, discounted_return=jnp.zeros(1)).update_statistics(
        rewards[:, None], terminals[:, None], algo.gamma
    )
    return dataclasses.replace(merged, discounted_return=statistics.discounted_return)
