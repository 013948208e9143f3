"""Validation of an environment against the protocol, before training compiles it."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from mosopi_jax.envs.adapters import adapt
from mosopi_jax.envs.error_context import check_same_structure, get_leaves_by_path, wrap_user_errors
from mosopi_jax.envs.impure import ImpureEnvironment
from mosopi_jax.envs.protocol import Environment, Outcome
from mosopi_jax.errors import InputError
from mosopi_jax.spaces import (
    ACTION_MASK_KEY,
    Box,
    Discrete,
    MultiDiscrete,
    Tensor,
    get_legal_actions,
)

CHECK_ENV_COUNT = 8
CHECK_STEP_COUNT = 200


def check_shapes(env: Any) -> None:
    """Raise `InputError` if `env` violates the protocol in structure, shape or dtype.

    It only traces `reset` and `step`: nothing is compiled or run.

    Args:
        env: An `Environment`, or a third-party environment that `adapt` accepts.
    """
    env = adapt(env)
    _check_fields(env)
    if isinstance(env, ImpureEnvironment):  # its adapter has checked a reset and a step
        env.check_episode_length()
        _check_privileged_keys(env)
        return
    env = env.replace_progress(0.0)  # so that it is traced, as in training
    key = jax.eval_shape(lambda: jax.random.key(0))
    with wrap_user_errors("reset"):
        state, observation = jax.eval_shape(_call_reset, env, key)
    _check_observation(env, observation)
    action = jax.ShapeDtypeStruct(env.action_space.shape, env.action_space.dtype)
    with wrap_user_errors("step"):
        next_state, outcome = jax.eval_shape(_call_step, env, state, action, key)
    results_by_method = {"step": (next_state, outcome.observation)}
    if env.keeps_state:
        with wrap_user_errors("reset_from"):
            results_by_method["reset_from"] = jax.eval_shape(_call_reset_from, env, state, key)
    for method_name, (new_state, new_observation) in results_by_method.items():
        attribute_names = "shape", "dtype"
        check_same_structure("state", state, new_state, attribute_names, method_name)
        check_same_structure(
            "observation", observation, new_observation, attribute_names, method_name
        )
    for name in ("reward", "terminated", "truncated", "broken"):
        value = getattr(outcome, name)
        if getattr(value, "shape", None) != ():
            raise InputError(f"{name} must be a scalar; got {_describe_type(value)}")


def check_env(env: Any) -> None:
    """Run `check_shapes`, then episodes of random actions, and raise `InputError` on a bad value.

    It detects non-finite observations and rewards, discrete observations outside their space, and
    simulation failures, in 8 episodes of at most 200 steps.

    Args:
        env: An `Environment`, or a third-party environment that `adapt` accepts.
    """
    env = adapt(env)
    check_shapes(env)
    with wrap_user_errors("running a batch of episodes"), env.manage_instances() as env:
        initial_observations, outcomes = jax.device_get(_run_random_episodes(env))
    for message, error_mask in _find_invalid_observations(env, initial_observations).items():
        if error_mask.any():
            raise InputError(f"{message} after reset")
    done = (outcomes.terminated != 0) | (outcomes.truncated != 0)
    alive_mask = np.cumsum(done, axis=1) - done == 0
    error_masks = _find_invalid_observations(env, outcomes.observation) | {
        "reward is NaN or infinite": ~np.isfinite(outcomes.reward),
        "the simulation fails": outcomes.broken != 0,
    }
    for step in range(alive_mask.shape[1]):
        for message, error_mask in error_masks.items():
            if error_mask[alive_mask[:, step], step].any():
                raise InputError(f"{message} at step {step + 1} of an episode of random actions")


def check_action_mask(env: Environment) -> None:
    """Raise `InputError` unless the `action_mask` that `env` observes fits its discrete actions."""
    space, size = env.observation_space[ACTION_MASK_KEY], env.action_space.size  # type: ignore[index,call-overload]
    if not isinstance(space, Tensor) or space.shape != (size,):
        raise InputError(
            f"observation[{ACTION_MASK_KEY!r}] must have shape ({size},) for {env.action_space};"
            f" got {space}"
        )
    if ACTION_MASK_KEY in env.privileged:
        raise InputError(f"{ACTION_MASK_KEY} cannot be privileged, because the policy obeys it")


def _describe_type(value: Any) -> str:
    return f"an array of shape {value.shape}" if hasattr(value, "shape") else type(value).__name__


def _check_fields(env: Environment) -> None:
    for path, leaf in get_leaves_by_path(type(env).__name__, env).items():
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
            raise InputError(f"{path} is not an array: declare it with eqx.field(static=True)")
    with wrap_user_errors("action_space"):
        space = env.action_space
    if not isinstance(space, Box | Discrete | MultiDiscrete):
        raise InputError(
            "action_space must be a property that is a Box, Discrete or MultiDiscrete;"
            f" got {space!r}"
        )


def _call_reset(env: Environment, key: PRNGKeyArray) -> tuple[PyTree[Array], PyTree[Array]]:
    return _require_reset_result(env.reset(key), "reset")


def _call_reset_from(
    env: Environment, previous_state: PyTree[Array], key: PRNGKeyArray
) -> tuple[PyTree[Array], PyTree[Array]]:
    return _require_reset_result(env.reset_from(previous_state, key), "reset_from")


def _require_reset_result(result: Any, method_name: str) -> tuple[PyTree[Array], PyTree[Array]]:
    if not (isinstance(result, tuple) and len(result) == 2):
        raise InputError(
            f"{method_name} must return (state, observation); got {_describe_type(result)}"
        )
    return result


def _call_step(
    env: Environment, state: PyTree[Array], action: Array, key: PRNGKeyArray
) -> tuple[PyTree[Array], Outcome]:
    result = env.step(state, action, key)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Outcome)):
        raise InputError("step must return (state, Outcome(observation, reward, terminated))")
    _check_metrics(result[1].metrics)
    return result


def _check_metrics(metrics: Any) -> None:
    if not isinstance(metrics, dict):
        raise InputError(f"metrics must be a dictionary of scalars; got {_describe_type(metrics)}")
    for name, value in metrics.items():
        if not (isinstance(name, str) and name):
            raise InputError(f"the name of a metric must be a non-empty string; got {name!r}")
        if not isinstance(value, jax.typing.ArrayLike) or jnp.ndim(value):
            raise InputError(f"metrics[{name!r}] must be a scalar; got {_describe_type(value)}")


def _get_observation_leaves(observation: Any, path: str = "observation") -> dict[str, Any]:
    """Return the arrays of an observation, or the spaces of an observation space, by path."""
    if not (isinstance(observation, Mapping) or type(observation) is tuple):
        return {path: observation}
    leaves: dict[str, Any] = {}
    items = observation.items() if isinstance(observation, Mapping) else enumerate(observation)
    for key, value in items:
        leaves |= _get_observation_leaves(value, f"{path}[{key!r}]")
    return leaves


def _check_observation(env: Environment, observation: PyTree) -> None:
    leaves = _get_observation_leaves(observation)
    for path, leaf in leaves.items():
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            raise InputError(
                f"{path} is a {type(leaf).__name__}: an observation must be an array,"
                " or a dictionary or tuple of observations"
            )
    with wrap_user_errors("observation_space"):
        spaces = _get_observation_leaves(env.observation_space)
    if spaces.keys() != leaves.keys():
        raise InputError(f"observation_space has {list(spaces)} but reset returns {list(leaves)}")
    for path, leaf in leaves.items():
        space = spaces[path]
        if not isinstance(space, Tensor | Discrete | MultiDiscrete):
            raise InputError(
                f"the space of {path} must be a Tensor, Discrete or MultiDiscrete; got {space!r}"
            )
        if tuple(space.shape) != leaf.shape or np.dtype(space.dtype) != leaf.dtype:
            raise InputError(f"{path} is {leaf.dtype}{list(leaf.shape)}, but its space is {space}")
        if not leaf.size:
            raise InputError(f"{path} is empty")
    _check_privileged_keys(env)


def _check_privileged_keys(env: Environment) -> None:
    space = env.observation_space
    keys = set(space) if isinstance(space, Mapping) else set()
    if env.privileged and not set(env.privileged) < keys:
        raise InputError(
            f"privileged is {env.privileged!r}: it must name some of the observation's keys "
            f"{sorted(keys)}, and leave the policy at least one"
        )


def _sample_action(env: Environment, observation: PyTree[Array], key: PRNGKeyArray) -> Array:
    space = env.action_space
    if isinstance(space, Box):
        action = jax.random.uniform(key, (space.size,), minval=-1)
    else:
        mask = observation.get(ACTION_MASK_KEY) if isinstance(observation, Mapping) else None
        if mask is not None:
            check_action_mask(env)
        action = jax.random.categorical(key, jnp.where(get_legal_actions(space, mask), 0, -jnp.inf))
    return jnp.asarray(space.from_unit(action), space.dtype)


@jax.jit
def _run_random_episodes(env: Environment) -> tuple[PyTree[Array], Outcome]:
    """Return the initial observations, and outcomes with leading axes (episodes, time)."""

    def step(carry: tuple, keys: PRNGKeyArray) -> tuple[tuple, Outcome]:
        states, observations = carry
        actions = jax.vmap(functools.partial(_sample_action, env))(observations, keys[0])
        if isinstance(env, ImpureEnvironment):
            states, outcomes = env.step_batch(states, actions)
            states = env.stop_instances(states, outcomes.terminated | outcomes.truncated)  # type: ignore[operator,arg-type]
        else:
            states, outcomes = jax.vmap(env.step)(states, actions, keys[1])
        return (states, outcomes.observation), outcomes

    step_count = min(CHECK_STEP_COUNT, env.episode_length)
    keys = jax.random.split(jax.random.key(0), (1 + step_count, 2, CHECK_ENV_COUNT))
    reset = env.reset_batch if isinstance(env, ImpureEnvironment) else jax.vmap(env.reset)
    states, observations = reset(keys[0, 0])
    _, outcomes = jax.lax.scan(step, (states, observations), keys[1:])
    return observations, jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), outcomes)


def _find_invalid_observations(env: Environment, observations: PyTree) -> dict[str, np.ndarray]:
    """Return each possible error message, with a mask of the entries to which it applies."""
    error_masks: dict[str, Any] = {}
    spaces = _get_observation_leaves(env.observation_space)
    for path, leaf in _get_observation_leaves(observations).items():
        if isinstance(space := spaces[path], Discrete | MultiDiscrete):
            indices, counts = space.to_unit(leaf), getattr(space, "nvec", space.size)
            error_masks[f"{path} is outside {space}"] = (indices < 0) | (
                indices >= np.array(counts)
            )
        else:
            error_masks[f"{path} is NaN or infinite"] = ~np.isfinite(leaf)
    return error_masks
