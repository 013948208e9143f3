"""The initial state of a run: new networks, or those of a parent run."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from mosopi_jax.algorithm import Algorithm
from mosopi_jax.data.dataset import Dataset
from mosopi_jax.envs.protocol import Environment
from mosopi_jax.errors import InputError
from mosopi_jax.models.critics import CriticNetwork
from mosopi_jax.models.inference import Policy
from mosopi_jax.spaces import ActionSpace, ObservationSpace
from mosopi_jax.training.prefill import prefill_state
from mosopi_jax.training.rollout import collect_rollout, init_rollout_state
from mosopi_jax.training.state import LearnerState, State
from mosopi_jax.training.teacher import check_teacher, label_rollout


def init_networks(
    algo: Algorithm,
    observation_space: ObservationSpace,
    privileged_keys: tuple[str, ...],
    action_space: ActionSpace,
    key: PRNGKeyArray,
) -> tuple[Policy, CriticNetwork]:
    """Build an untrained policy and critic for the given spaces; no environment is needed."""
    actor_key, critic_key = jax.random.split(key)
    has_action_mask = algo.obeys_action_mask(observation_space, action_space)
    normaliser = algo.normalisation.init_observation_normaliser(observation_space, has_action_mask)
    features = normaliser.make_dummy_features()
    critic = algo.critic.build(features, action_space, critic_key)
    actor = algo.policy.build(features, privileged_keys, action_space, actor_key)
    return Policy(algo.greedy.wrap_actor(actor, critic), normaliser, action_space), critic


def _inherit_networks(
    parent: State, policy: Policy, critic: CriticNetwork
) -> tuple[Policy, CriticNetwork]:
    """Return the networks of `parent`, which must have the classes and shapes of those given."""
    parent_policy = dataclasses.replace(parent.policy, action_space=policy.action_space)
    parent_critic = dataclasses.replace(parent.learner.critic, combine=critic.combine)
    normalisers = parent.observation_normaliser, policy.observation_normaliser
    pairs = {
        "observation or its normalisation": normalisers,
        "policy": (parent_policy.actor, policy.actor),
        "critic": (parent_critic, critic),
    }
    for name, pair in pairs.items():
        parent_layout, layout = (jax.tree.flatten(jax.tree.map(jnp.shape, tree)) for tree in pair)
        if parent_layout != layout:
            raise InputError(
                f"the parent's {name} does not fit this algorithm and environment; they must agree"
                " in the class and the static fields of policy, critic and normalisation"
            )
    return parent_policy, parent_critic


def derive_run_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """Return `State.key` for a run that is seeded with `key`."""
    return jax.random.split(key, 3)[2]


@functools.partial(jax.jit, static_argnames="steps")
def init(
    algo: Algorithm,
    env: Environment,
    key: PRNGKeyArray,
    steps: int,
    parent: State | None = None,
    dataset: Dataset | None = None,
    teacher: Policy | None = None,
) -> State:
    """Build the state of a new run.

    Args:
        algo: The algorithm.
        env: The environment.
        key: Seeds the networks, the environments and all later iterations.
        steps: Environment steps that the schedules span. Static.
        parent: A state whose policy, critic, normalisers and temperature the run starts from.
        dataset: Transitions from `load_dataset`, which fill the replay buffer.
        teacher: The policy that the distillation step imitates.
    """
    algo.check_fits(env)
    if teacher is not None:
        check_teacher(algo, env, teacher)
    key = algo.evaluation.check_mapped_fields(key)
    network_key, env_key, _ = jax.random.split(key, 3)
    policy, critic = init_networks(
        algo, env.observation_space, env.privileged, env.action_space, network_key
    )
    return_statistics = algo.normalisation.init_return_statistics(algo.num_envs)
    log_temperature_ratio = jnp.zeros(())
    if parent is not None:
        policy, critic = _inherit_networks(parent, policy, critic)
        return_statistics = dataclasses.replace(
            parent.return_statistics, discounted_return=return_statistics.discounted_return
        )
        log_temperature_ratio = algo.temperature.inherit_state(
            parent.learner.log_temperature_ratio, parent.initial_temperature
        )
    component_states = algo.greedy.init(policy.actor), algo.evaluation.init(critic)
    env = env.replace_progress(jnp.zeros(()))
    rollout_state = init_rollout_state(algo, env, policy, env_key, critic.memory)
    rollout_types = jax.eval_shape(
        lambda: collect_rollout(algo, env, policy, rollout_state, 0.0, key, None, critic.memory)[1]
    )
    state = State(
        learner=LearnerState(policy.actor, critic, *component_states, log_temperature_ratio),
        observation_normaliser=policy.observation_normaliser,
        return_statistics=return_statistics,
        rollout_state=rollout_state,
        replay_buffer=algo.source.init(label_rollout(algo, None, rollout_types)),
        key=derive_run_key(key),
        iteration=jnp.zeros((), int),
        horizon=jnp.full((), algo.iterations(steps), int),
        random_warmup=jnp.array(parent is None),
        initial_temperature=jnp.asarray(algo.temperature.initial, float),
        dataset_row_count=jnp.zeros((), int),
        action_space=env.action_space,
        teacher=teacher,
    )
    return state if dataset is None else prefill_state(algo, state, dataset)
