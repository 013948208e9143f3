"""Collecting training data with the behaviour policy."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, Scalar

from mosopi_jax.algorithm import Algorithm
from mosopi_jax.data.experience import Transition
from mosopi_jax.envs.protocol import Environment
from mosopi_jax.envs.vector import VectorEnvironment, VectorState
from mosopi_jax.models.inference import Policy
from mosopi_jax.models.memory import HiddenStates, Memory, init_hidden_states
from mosopi_jax.numerics import Number
from mosopi_jax.numerics.sharding import vmap_sharded
from mosopi_jax.training.metrics import TRAIN_PREFIX, MetricSum, MetricSums, sum_finite_values


class RolloutState(eqx.Module):
    """The environments in mid-episode, and the exploration noise of their last actions."""

    envs: VectorState
    last_noise: Float[Array, "envs size"]
    exploration_state: PyTree[Array] = None
    hidden_states: HiddenStates = eqx.field(default_factory=dict)


def init_rollout_state(
    algo: Algorithm,
    env: Environment,
    policy: Policy,
    key: PRNGKeyArray,
    critic_memory: Memory | None = None,
) -> RolloutState:
    """Reset `algo.num_envs` instances of `env`. `policy` gives the shape of the noise."""

    def init_exploration(observation: PyTree[Array]) -> tuple:
        states = init_hidden_states((policy, critic_memory))
        distribution, _ = policy.compute_distribution(observation, states, critic_memory)
        zero_noise = jnp.zeros_like(distribution.get_noise(distribution.mode()))
        return zero_noise, algo.exploration.init_state(), states

    stagger_length = min(algo.initial_time_limit or env.episode_length, env.episode_length)
    with jax.default_matmul_precision(algo.precision):  # as in `step`, which reuses these traces
        keys = jax.random.split(key, algo.num_envs)
        envs = VectorEnvironment(env).reset(keys, stagger_length if algo.stagger else 0)
        return RolloutState(envs, *vmap_sharded(init_exploration)(envs.episode.observation))


def collect_rollout(
    algo: Algorithm,
    env: Environment,
    policy: Policy,
    state: RolloutState,
    uniform_probability: Number,
    key: PRNGKeyArray,
    time_limit: Scalar | None = None,
    critic_memory: Memory | None = None,
) -> tuple[RolloutState, Transition, MetricSums]:
    """Step every environment `algo.rollout_length` times.

    Args:
        algo: Gives the exploration, the rollout length and the matmul precision.
        env: The environment.
        policy: The policy that the behaviour is derived from.
        state: From `init_rollout_state` or the previous call.
        uniform_probability: Probability of a uniformly random action.
        key: Seeds actions, steps and resets.
        time_limit: From `Algorithm.compute_time_limit`.
        critic_memory: A recurrent critic's memory, whose states are stored with the policy's.

    Returns:
        The next state, transitions with leading axes (time, envs), and episode metrics.
    """

    def sample_action(
        observation: PyTree[Array], noise: Array, state: PyTree, states: HiddenStates, keys: tuple
    ) -> tuple:
        distribution, states = policy.compute_distribution(observation, states, critic_memory)
        action, log_prob, state = algo.exploration.sample_action(
            distribution, noise, state, uniform_probability, keys
        )
        noise = distribution.get_noise(action)
        return action, distribution.squash(action), log_prob, noise, state, states

    sample_actions = vmap_sharded(sample_action)

    def collect_step(state: RolloutState, keys: PRNGKeyArray) -> tuple[RolloutState, tuple]:
        observation = state.envs.episode.observation
        action, normalised_action, log_prob, noise, exploration_state, states = sample_actions(
            observation,
            state.last_noise,
            state.exploration_state,
            state.hidden_states,
            (keys[0], keys[1]),
        )
        envs, step = VectorEnvironment(env).step(
            state.envs, normalised_action, keys[2], keys[3], time_limit
        )
        result = step.result
        transition = Transition(
            observation=observation,
            action=action,
            normalised_action=normalised_action,
            behaviour_log_prob=log_prob,
            reward=result.reward,
            next_observation=result.observation,
            terminated=result.terminated,
            done=step.done,
            valid=result.valid,
            hidden_states=state.hidden_states,
        )
        states = jax.tree.map(lambda leaf: jnp.where(step.done[:, None], 0, leaf), states)
        is_complete = result.done & result.valid
        episode_sums = step.episode_return, step.metric_sums
        return RolloutState(envs, noise, exploration_state, states), (
            transition,
            is_complete,
            step.failed,
            episode_sums,
        )

    keys = jax.random.split(key, (algo.rollout_length, 4, len(state.last_noise)))
    with jax.default_matmul_precision(algo.precision):
        state, (rollout, is_complete, failed, episode_sums) = jax.lax.scan(
            collect_step, state, keys
        )
    returns, metric_sums = episode_sums
    episode_count = is_complete.sum()
    episode_metrics = {
        "episodes": MetricSum(episode_count),
        "train_return": MetricSum((returns * is_complete).sum(), episode_count),
        "blow_ups": MetricSum(failed.sum()),
    }
    for name, totals in metric_sums.items():
        episode_metrics[TRAIN_PREFIX + name] = sum_finite_values(totals, is_complete)
    return state, rollout, episode_metrics
