"""Validation of a `MujocoTask`'s attributes and of what its methods return."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree
from mujoco.batch import DATA_FIELDS

from mosopi_jax.envs.physics.model import UNCOMPUTED_FIELDS, Fields, Model, ModelSource
from mosopi_jax.envs.physics.model_fields import list_row_owners
from mosopi_jax.envs.physics.randomisation import RandomisationRange
from mosopi_jax.errors import InputError, resolve_name
from mosopi_jax.validation import check_range, require_integer

if TYPE_CHECKING:
    from mosopi_jax.envs.physics.task import MujocoTask

_MAX_STEP_COUNT = 1000
"""The longest action delay and observation history."""


def require_model_source(task: "MujocoTask") -> ModelSource:
    """Return the task's `mjcf`, or raise `InputError` if it is missing or has another type.

    Args:
        task: The task under construction.
    """
    class_name, expected = type(task).__name__, "a path, MJCF text, an MjSpec or an MjModel"
    if not (hasattr(type(task), "mjcf") or hasattr(task, "mjcf")):
        raise InputError(f"{class_name} must define `mjcf`: {expected}")
    if not isinstance(source := task.mjcf, ModelSource):
        raise InputError(f"{class_name}.mjcf must be {expected}; got {source!r}")
    return source


def check_task_attributes(task: "MujocoTask") -> None:
    """Raise `InputError` on the first invalid class attribute or field.

    Args:
        task: The task under construction.
    """
    class_name = type(task).__name__
    require_integer(task.substeps, f"{class_name}.substeps", at_least=1, below=2**31)
    _check_reads(task.reads, f"{class_name}.reads")
    _check_unbounded(task.unbounded, f"{class_name}.unbounded", task.model.nq)
    _check_mjx_options(task.mjx_options, f"{class_name}.mjx_options")
    _check_variations(task.randomisation_ranges, f"{class_name}.randomisation_ranges")
    _check_keyframe(task.initial_keyframe, f"{class_name}.initial_keyframe", task.model)
    _check_action_delay(task.action_delay, f"{class_name}.action_delay")
    _check_noise(task.observation_noise, f"{class_name}.observation_noise")
    history_name = f"{class_name}.observation_history"
    require_integer(task.observation_history, history_name, at_least=1, at_most=_MAX_STEP_COUNT)


def check_control_substeps(task: "MujocoTask", substep_count: int) -> None:
    """Raise `InputError` unless the task's `control_substeps` divides a step.

    Args:
        task: The task under construction.
        substep_count: The physics steps per environment step.
    """
    name, value = f"{type(task).__name__}.control_substeps", task.control_substeps
    if value is not None and substep_count % require_integer(value, name, at_least=1):
        raise InputError(f"{name} must divide substeps ({substep_count}); got {value}")


def check_control_ranges(model: mujoco.MjModel) -> None:
    """Raise `InputError` unless the model's control ranges define an action space.

    Args:
        model: The task's model.
    """
    alternative = "or set the task's `action_space`"
    if not model.nu:
        raise InputError(f"the MJCF model has no actuators; add one, {alternative}")
    owners = list_row_owners(model, "actuator_ctrlrange")
    if indices := list(dict.fromkeys(owners[model.actuator_ctrllimited == 0])):
        names = [model.actuator(index).name or f"number {index}" for index in indices]
        raise InputError(
            f"these actuators have no ctrlrange, which bounds their actions: {', '.join(names)};"
            f' add ctrlrange="LOW HIGH" to each (on a position actuator, inheritrange="1" takes'
            f" its joint's range), {alternative}"
        )


def require_fields(
    task: "MujocoTask", method: str, fields: Any, allowed_names: Sequence[str], model: Model
) -> Fields:
    """Return a method's result, or raise `InputError` if it has a wrong field or a wrong shape.

    Args:
        task: The task.
        method: The name of the method.
        fields: Its result, which must be a dictionary of `MjData` fields.
        allowed_names: The fields that it may return.
        model: The task's model.
    """
    method_name = f"{type(task).__name__}.{method}"
    if not isinstance(fields, dict):
        raise InputError(
            f"{method_name} must return a dictionary with any of the keys"
            f" {', '.join(allowed_names)}; got {type(fields).__name__}"
        )
    for name, value in fields.items():
        if name not in allowed_names:
            raise InputError(
                f"{method_name} returns {name!r}; the allowed fields are {', '.join(allowed_names)}"
            )
        if jnp.shape(value) != (expected_shape := model.get_field_shape(name)):
            raise InputError(
                f"{method_name} returns {name} of shape {jnp.shape(value)};"
                f" expected {expected_shape}"
            )
    return fields


def require_scalars(task: "MujocoTask", method: str, values: Any) -> dict[str, Array]:
    """Return reward terms or metrics as float32 scalars, or raise `InputError`.

    Args:
        task: The task.
        method: The name of the method that returned `values`.
        values: A dictionary of scalars by name.
    """
    method_name = f"{type(task).__name__}.{method}"
    if not isinstance(values, Mapping):
        raise InputError(f"{method_name} must return a dictionary; got {type(values).__name__}")
    for name, value in values.items():
        if not isinstance(name, str):
            raise InputError(f"{method_name} must return strings as keys; got {name!r}")
        if not isinstance(value, ArrayLike) or jnp.shape(value) != ():
            description = f"shape {value.shape}" if hasattr(value, "shape") else repr(value)
            raise InputError(f"{method_name} must return a scalar as {name!r}; got {description}")
    return {name: jnp.asarray(value, "float32") for name, value in values.items()}


def check_curriculum(task: "MujocoTask", previous: PyTree[Array], updated: PyTree[Array]) -> None:
    """Raise `InputError` if an update changes the structure, shapes or dtypes of a curriculum.

    Args:
        task: The task.
        previous: The curriculum of the episode that ended.
        updated: The result of `update_curriculum`.
    """
    expected, actual = (
        jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", tree)
        for tree in (previous, updated)
    )
    if actual != expected:
        raise InputError(
            f"{type(task).__name__}.update_curriculum must return {expected}, as init_curriculum"
            f" does; got {actual}"
        )


def _check_keyframe(keyframe: Any, name: str, model: mujoco.MjModel) -> None:
    if keyframe is None:
        return
    names = [model.key(index).name for index in range(model.nkey)]
    choices = [*filter(None, names), *range(model.nkey)]
    if type(keyframe) not in (str, int) or keyframe not in choices:
        raise InputError(
            f"{name} must be the name or index of a keyframe, and the model has"
            f" {choices or 'none'}; got {keyframe!r}"
        )


def _check_action_delay(delay: Any, name: str) -> None:
    low, high = delay if isinstance(delay, tuple) and len(delay) == 2 else (delay, delay)
    low = require_integer(low, name, at_least=0)
    require_integer(high, name, at_least=low, at_most=_MAX_STEP_COUNT)


def _check_noise(noise: Any, name: str) -> None:
    if isinstance(noise, Mapping):
        for key, value in noise.items():
            _check_noise(value, f"{name}[{key!r}]")
    else:
        for scale in noise if isinstance(noise, tuple) else (noise,):
            check_range(scale, name, at_least=0)


def _check_reads(reads: Any, name: str) -> None:
    if not (isinstance(reads, tuple) and all(isinstance(field, str) for field in reads)):
        raise InputError(f"{name} must be a tuple of names; got {reads!r}")
    for field in reads:
        if field != (resolved_field := resolve_name("MjData field", field, sorted(DATA_FIELDS))):
            raise InputError(f"{name} has {field!r}, which MuJoCo spells {resolved_field!r}")
        if field in UNCOMPUTED_FIELDS:
            raise InputError(f"{name} has {field!r}, which a step does not compute")


def _check_unbounded(indices: Any, name: str, qpos_size: int) -> None:
    if not isinstance(indices, tuple | list | range | np.ndarray):
        raise InputError(f"{name} must be a tuple of indices; got {indices!r}")
    for index in indices:
        if not 0 <= require_integer(index, f"an index in {name}") < qpos_size:
            raise InputError(f"{name} must index a qpos of size {qpos_size}; got {index}")


def _check_variations(randomisation_ranges: Any, name: str) -> None:
    if not (
        isinstance(randomisation_ranges, tuple | list)
        and all(isinstance(each, RandomisationRange) for each in randomisation_ranges)
    ):
        raise InputError(
            f"{name} must be a tuple of RandomisationRange, as `randomise` sets;"
            f" got {randomisation_ranges!r}"
        )


def _check_mjx_options(options: Any, name: str) -> None:
    if not isinstance(options, Mapping):
        raise InputError(f"{name} must be a mapping of MjOption fields; got {options!r}")
    trial_options = mujoco.MjOption()
    for field, value in options.items():
        try:
            hash(value)
            setattr(trial_options, field, value)
        except AttributeError:
            raise InputError(f"{name} must have MjOption fields as keys; got {field!r}") from None
        except (TypeError, ValueError):
            raise InputError(
                f"{name}[{field!r}] must be a hashable value of that field's type; got {value!r}"
            ) from None
