"""Labelling a student's rollouts with the actions of a trained policy."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from mosopi_jax.algorithm import Algorithm
from mosopi_jax.data.experience import Transition
from mosopi_jax.envs.error_context import get_leaves_by_path
from mosopi_jax.envs.protocol import Environment
from mosopi_jax.errors import InputError
from mosopi_jax.models.inference import Policy
from mosopi_jax.models.memory import init_hidden_states
from mosopi_jax.models.policies import drop_keys, get_privileged_keys
from mosopi_jax.numerics.trees import merge_leading_axes


def check_teacher(algo: Algorithm, env: Environment, teacher: Policy | None) -> None:
    """Raise `InputError` if `teacher` is missing, unused by `algo`, or does not fit `env`."""
    if algo.greedy.needs_teacher and teacher is None:
        raise InputError("the distillation step needs a teacher: pass --teacher DIR, or teacher=")
    if teacher is None:
        return
    if not isinstance(teacher, Policy):
        raise InputError(f"teacher must be a Policy, as from load_policy; got {teacher!r}")
    if not algo.greedy.needs_teacher:
        raise InputError("only the distillation step uses a teacher: pass --greedy distillation")
    if init_hidden_states(teacher):
        raise InputError("a teacher cannot be recurrent; give it privileged observations instead")
    if teacher.action_space != env.action_space:
        raise InputError(
            f"the teacher acts in {teacher.action_space}, and the student in {env.action_space}"
        )
    spaces = get_leaves_by_path("observation", env.observation_space)
    has_history = getattr(env, "observation_history", 1) > 1
    for path, space in _get_teacher_spaces(teacher).items():
        actual = spaces.get(path)
        if actual != space and not (has_history and actual and _is_history(actual, space)):
            raise InputError(
                f"the teacher reads {path} as {space}, and the student's environment has"
                f" {actual or 'only ' + ', '.join(spaces)}"
            )


def _get_teacher_spaces(teacher: Policy) -> dict[str, Any]:
    space = drop_keys(get_privileged_keys(teacher.actor), teacher.observation_normaliser.space)
    return get_leaves_by_path("observation", space)


def _is_history(stack: Any, frame: Any) -> bool:
    """Return whether the space `stack` is several of `frame`, joined along the last axis."""
    if not (stack.shape and frame.shape) or stack.dtype != frame.dtype:
        return False
    return stack.shape[:-1] == frame.shape[:-1] and stack.shape[-1] % frame.shape[-1] == 0


def _select_observation(teacher: Policy, observation: PyTree[Array]) -> PyTree[Array]:
    """Return the keys that `teacher` reads, and of a history its newest frames."""
    leaves, read_paths = get_leaves_by_path("", observation), _get_teacher_spaces(teacher)

    def select_leaf(key_path: tuple, space: Any) -> Array:
        path = jax.tree_util.keystr(key_path)
        if "observation" + path not in read_paths:
            return jnp.zeros(space.shape, space.dtype)
        return leaves[path][..., -space.shape[-1] :] if space.shape else leaves[path]

    return jax.tree.map_with_path(select_leaf, teacher.observation_normaliser.space)


def label_rollout(algo: Algorithm, teacher: Policy | None, rollout: Transition) -> Transition:
    """Fill `teacher_action`, if `algo` needs it. Without `teacher`, only its type is right."""
    if not algo.greedy.needs_teacher:
        return rollout
    actions = rollout.normalised_action
    if teacher is not None:

        def get_action(observation: PyTree[Array]) -> Array:
            return teacher.get_normalised_action(_select_observation(teacher, observation), {})[0]

        labels = jax.vmap(get_action)(merge_leading_axes(rollout.observation))
        actions = labels.reshape(actions.shape).astype(actions.dtype)
    return dataclasses.replace(rollout, teacher_action=actions)
