"""The training step, collect -> improve -> evaluate, and the loop over it. Both are pure."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PRNGKeyArray

from mosopi_jax.algorithm import Algorithm
from mosopi_jax.config.overrides import is_built_in
from mosopi_jax.data.sources import Replay
from mosopi_jax.envs.protocol import Environment
from mosopi_jax.numerics.sharding import get_shard_count
from mosopi_jax.optimisation.schedules import compute_schedule_factor
from mosopi_jax.training.initialisation import derive_run_key, init
from mosopi_jax.training.learner import update_learner, update_learner_from_stored_trace
from mosopi_jax.training.metrics import Metrics, MetricSum, MetricSums, flatten_metric_sums
from mosopi_jax.training.rollout import collect_rollout
from mosopi_jax.training.state import State
from mosopi_jax.training.teacher import check_teacher, label_rollout


@jax.jit
def run_iteration(algo: Algorithm, env: Environment, state: State) -> tuple[State, MetricSums]:
    """`step`, with metrics that declare their reduction over iterations."""
    rollout_key, *update_keys = jax.random.split(jax.random.fold_in(state.key, state.iteration), 6)
    progress = jnp.minimum(state.iteration / state.horizon, 1)
    schedule_factor = compute_schedule_factor(algo.schedule, progress, algo.final_pace)
    warmup_iterations = -(-algo.source.get_warmup_steps() // algo.steps_per_iteration)
    in_warmup = state.iteration < jnp.minimum(warmup_iterations, state.horizon // 4)
    uniform_probability = jnp.maximum(
        in_warmup & state.random_warmup, algo.exploration.uniform_share(progress)
    )

    env, time_limit = env.replace_progress(progress), algo.compute_time_limit(progress)
    rollout_state, rollout, episode_metrics = collect_rollout(
        algo,
        env,
        state.policy,
        state.rollout_state,
        uniform_probability,
        rollout_key,
        time_limit,
        state.learner.critic.memory,
    )

    with jax.default_matmul_precision(algo.precision):
        rollout = label_rollout(algo, state.teacher, rollout)
        normaliser = state.observation_normaliser
        return_statistics = state.return_statistics.update_statistics(
            rollout.reward, rollout.terminated, algo.gamma
        )
        reward_scale = algo.compute_reward_scale(return_statistics)
        replay_buffer, experience = algo.source.add(
            state.replay_buffer, rollout, state.iteration, normaliser, reward_scale
        )
        if isinstance(algo.source, Replay):  # a dataset's rows precede the first rollout
            experience = experience.resize_history(experience.row_count + state.dataset_row_count)
        max_abs_reward = algo.normalisation.get_max_abs_reward(return_statistics)
        experience = dataclasses.replace(
            experience,
            max_abs_reward=max_abs_reward,
            sequence_length=algo.unroll_length,
            burn_in=algo.burn_in,
        )

        update_args = algo, state.learner, experience, schedule_factor, update_keys
        # No fingerprint covers a custom component, and a stored trace is for one device.
        is_storable = is_built_in(algo) and get_shard_count() == 1
        update = update_learner_from_stored_trace if is_storable else update_learner
        skipped_update = state.learner, _get_zero_metrics(update, update_args)
        # The branch also stops XLA fusing the buffer's write into its reads, which would copy it.
        learner, learner_metrics = jax.lax.cond(
            in_warmup, lambda: skipped_update, lambda: update(*update_args)
        )

    update_count = (~in_warmup).astype(int)
    metric_sums = {name: MetricSum(value, update_count) for name, value in learner_metrics.items()}
    return dataclasses.replace(
        state,
        learner=learner,
        observation_normaliser=normaliser.update_statistics(rollout.observation, rollout.valid),
        return_statistics=return_statistics,
        rollout_state=rollout_state,
        replay_buffer=replay_buffer,
        iteration=state.iteration + 1,
        initial_temperature=jnp.asarray(algo.temperature.initial, float),
    ), episode_metrics | metric_sums


def _get_zero_metrics(update: Any, update_args: tuple) -> Any:
    return optax.tree.zeros_like(jax.eval_shape(update, *update_args)[1])


@jax.jit
def step(algo: Algorithm, env: Environment, state: State) -> tuple[State, Metrics]:
    """Run one iteration: collect a rollout, improve the policy, and evaluate it.

    Args:
        algo: The algorithm. Its floats may differ from those that `state` was built with.
        env: The environment.
        state: From `init`, `step` or `train`.

    Returns:
        The next state, and the iteration's scalar metrics.
    """
    check_teacher(algo, env, state.teacher)
    state, metric_sums = run_iteration(algo, env, state)
    return state, flatten_metric_sums(metric_sums)


@functools.partial(jax.jit, static_argnames="steps")
def train(
    algo: Algorithm, env: Environment, key: PRNGKeyArray, steps: int, state: State | None = None
) -> tuple[State, Metrics]:
    """Scan `step` for a number of environment steps.

    Args:
        algo: The algorithm.
        env: The environment.
        key: Seeds the run, with or without `state`. To continue a run exactly, pass the key that
            began it.
        steps: Environment steps, rounded up to whole iterations. Static.
        state: The state to continue from; by default `init(algo, env, key, steps)`.

    Returns:
        The final state, and metrics with a leading iteration axis.
    """
    if state is None:
        initial_state = init(algo, env, key, steps)
    else:
        run_key = derive_run_key(algo.evaluation.check_mapped_fields(key))
        initial_state = dataclasses.replace(state, key=run_key)
    return jax.lax.scan(
        lambda state, _: step(algo, env, state), initial_state, length=algo.iterations(steps)
    )
