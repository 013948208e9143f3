"""Scoring the deterministic policy on complete episodes."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree, Scalar

from mosopi_jax.algorithm import Algorithm
from mosopi_jax.envs.protocol import Environment
from mosopi_jax.envs.vector import VectorEnvironment, VectorState, VectorStep
from mosopi_jax.models.inference import Policy
from mosopi_jax.models.memory import HiddenStates, Memory, init_hidden_states, step_memory
from mosopi_jax.numerics import Number
from mosopi_jax.spaces import Box
from mosopi_jax.training.metrics import EVAL_PREFIX, Metrics
from mosopi_jax.training.state import State


class EvaluationResult(eqx.Module):
    """Episodes of the deterministic policy. Arrays have a leading episode axis."""

    initial_observation: PyTree[Array]
    final_observation: PyTree[Array]
    episode_return: Float[Array, " episodes"]
    discounted_return: Float[Array, " episodes"]
    discount: Float[Array, " episodes"]
    """The discount on the value of `final_observation`; zero after a termination."""
    failed: Bool[Array, " episodes"]
    """Whether a simulation failure ended the episode, which invalidates its returns."""
    metric_sums: dict[str, Float[Array, " episodes"]]
    """Each of the environment's metrics, summed over the episode."""
    final_hidden_states: HiddenStates

    def compute_mean(self, values: Float[Array, " episodes"]) -> Scalar:
        """Average `values` over the episodes without a failure; NaN if there is none."""
        return jnp.mean(values, where=~self.failed)

    def compute_env_metrics(self) -> Metrics:
        """Return each `eval/NAME`: a mean that omits failures and non-finite sums, or else NaN."""
        return {
            EVAL_PREFIX + name: jnp.mean(totals, where=~self.failed & jnp.isfinite(totals))
            for name, totals in self.metric_sums.items()
        }


def step_deterministic_policy(
    policy: Policy,
    env: Environment,
    envs: VectorState,
    states: HiddenStates,
    keys: PRNGKeyArray,
    critic_memory: Memory | None = None,
) -> tuple[VectorState, VectorStep, HiddenStates]:
    """Take one step in each of `envs`, without auto-reset. `keys` has one key per episode."""
    with jax.default_matmul_precision("highest"):
        get_actions = jax.vmap(policy.get_normalised_action, (0, 0, None))
        actions, states = get_actions(envs.episode.observation, states, critic_memory)
    space = env.action_space
    if isinstance(space, Box) and space != policy.action_space:  # keep the policy's own units
        actions = policy.action_space.from_unit(actions)
        actions = space.to_unit(actions.reshape(-1, *space.shape))
    step_keys = jax.vmap(jax.random.fold_in)(keys, envs.episode.step_count)
    return *VectorEnvironment(env).step(envs, actions, step_keys, reset_keys=None), states


@functools.partial(jax.jit, static_argnames="episode_count")
def evaluate_policy(
    policy: Policy,
    env: Environment,
    key: PRNGKeyArray,
    episode_count: int,
    gamma: Number = 1.0,
    critic_memory: Memory | None = None,
) -> EvaluationResult:
    """Run `episode_count` episodes in parallel. `gamma` sets only the discounted return."""
    reset_key, step_key = jax.random.split(key)
    initial_envs = VectorEnvironment(env).reset(jax.random.split(reset_key, episode_count))
    step_keys = jax.random.split(step_key, episode_count)
    observation = initial_envs.episode.observation

    def step_episodes(carry: tuple[VectorState, EvaluationResult, Array]) -> tuple:
        envs, previous, done = carry
        envs, step, states = step_deterministic_policy(
            policy, env, envs, previous.final_hidden_states, step_keys, critic_memory
        )
        current: Any = EvaluationResult(
            initial_observation=previous.initial_observation,
            final_observation=step.result.observation,
            episode_return=step.episode_return,
            discounted_return=previous.discounted_return + previous.discount * step.result.reward,
            discount=jnp.where(step.result.terminated, 0, gamma * previous.discount),
            failed=~step.result.valid,
            metric_sums=step.metric_sums,
            final_hidden_states=states,
        )
        return envs, jax.vmap(optax.tree.where)(done, previous, current), done | step.done

    zeros, done = initial_envs.episode.episode_return, jnp.zeros(episode_count, bool)
    states = init_hidden_states((policy, critic_memory), (episode_count,))
    initial_result = EvaluationResult(
        observation, observation, zeros, zeros, zeros + 1, done, initial_envs.metric_sums, states
    )
    carry = initial_envs, initial_result, done
    return jax.lax.while_loop(lambda carry: ~carry[2].all(), step_episodes, carry)[1]


@functools.partial(jax.jit, static_argnames="episodes")
def evaluate(
    algo: Algorithm, env: Environment, state: State, key: PRNGKeyArray, episodes: int = 10
) -> Metrics:
    """Run the deterministic policy, and compare its discounted return with the critic's estimate.

    Args:
        algo: The algorithm that `state` belongs to.
        env: The environment to run.
        state: Holds the policy and the critic.
        key: Seeds the episodes.
        episodes: Number of episodes. Static.

    Returns:
        `eval_return`, `value_estimate` and `value_realised`, as means in raw reward units, and
        `eval_failures`: the episodes that ended in a simulation failure, which the means omit.
        Each of the environment's own metrics is there as `eval/NAME`.
    """
    episode_key, value_key = jax.random.split(key)
    actor, critic = state.learner.actor, state.learner.critic
    result = evaluate_policy(state.policy, env, episode_key, episodes, algo.gamma, critic.memory)

    def compute_value(observation: PyTree, states: HiddenStates, key: PRNGKeyArray) -> Scalar:
        inputs = state.observation_normaliser(observation)
        features, _ = step_memory((actor, critic), inputs, states)
        value = critic.compute_state_value(features, actor(features), key)
        return value / algo.compute_reward_scale(state.return_statistics)

    observations, states = jax.tree.map(
        lambda *pair: jnp.concatenate(pair),
        (result.initial_observation, init_hidden_states((actor, critic), (episodes,))),
        (result.final_observation, result.final_hidden_states),
    )
    value_keys = jax.random.split(value_key, 2 * episodes)
    values = jax.vmap(compute_value)(observations, states, value_keys)
    initial_value, final_value = values.reshape(2, -1)
    realised_value = result.discounted_return + result.discount * final_value
    return {
        "eval_return": result.compute_mean(result.episode_return),
        "value_estimate": result.compute_mean(initial_value),
        "value_realised": result.compute_mean(realised_value),
        "eval_failures": result.failed.sum(),
        **result.compute_env_metrics(),
    }
