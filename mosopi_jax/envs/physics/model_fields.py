"""The `MjModel` fields that may differ between episodes, and the selection of their entries."""

import fnmatch
import operator

import jax.numpy as jnp
import mujoco
import numpy as np

from mosopi_jax.envs.physics.model import Fields
from mosopi_jax.errors import InputError, suggest_name

NON_NEGATIVE_FIELDS = frozenset(
    "body_mass body_inertia body_gravcomp jnt_stiffness jnt_margin dof_armature dof_damping"
    " dof_frictionloss geom_size geom_friction geom_margin geom_gap pair_friction pair_margin"
    " pair_gap tendon_stiffness tendon_damping tendon_armature tendon_frictionloss tendon_margin"
    " actuator_armature actuator_damping density viscosity".split()
)
UNIT_VECTOR_FIELDS = frozenset("body_quat body_iquat jnt_axis geom_quat site_quat".split())
_OPTION_FIELDS = frozenset("gravity wind magnetic density viscosity".split())
VARIABLE_FIELDS = sorted(
    NON_NEGATIVE_FIELDS.union(
        UNIT_VECTOR_FIELDS,
        _OPTION_FIELDS,
        "qpos0 qpos_spring body_pos body_ipos jnt_pos jnt_range jnt_actfrcrange jnt_solref"
        " jnt_solimp dof_solref dof_solimp geom_pos geom_solref geom_solimp site_pos pair_solref"
        " pair_solreffriction pair_solimp eq_data eq_solref eq_solimp tendon_range"
        " tendon_actfrcrange tendon_lengthspring tendon_solref_lim tendon_solimp_lim"
        " tendon_solref_fri tendon_solimp_fri actuator_gainprm actuator_biasprm actuator_dynprm"
        " actuator_gear actuator_ctrlrange actuator_forcerange actuator_actrange".split(),
    )
)
"""The physical parameters that the engines read per instance, other than derived constants."""

_OBJECT_TYPES = {
    "jnt": "joint",
    "dof": "joint",
    "qpos": "joint",
    "qpos0": "joint",
    "eq": "equality",
}


def get_field_path(field: str) -> str:
    """Return the attribute path of a field in `MjModel`, by which the engines override it.

    Args:
        field: One of `VARIABLE_FIELDS`, or a derived field.
    """
    return f"opt.{field}" if field in _OPTION_FIELDS else field


def get_field_value(model: mujoco.MjModel, field: str) -> np.ndarray:
    """Return a copy of a field.

    Args:
        model: The model to read.
        field: One of `VARIABLE_FIELDS`, or a derived field.
    """
    return np.array(operator.attrgetter(get_field_path(field))(model))


def set_field_value(model: mujoco.MjModel, field: str, value: np.ndarray) -> None:
    """Overwrite a field.

    Args:
        model: The model to modify.
        field: One of `VARIABLE_FIELDS`.
        value: The new value, in the field's shape.
    """
    setattr(model.opt if field in _OPTION_FIELDS else model, field, value)


def get_element_type(field: str) -> str:
    """Return the type of the elements, such as "body", to which the rows of a field belong.

    Args:
        field: One of `VARIABLE_FIELDS`.
    """
    prefix = field.partition("_")[0]
    return "component" if field in _OPTION_FIELDS else _OBJECT_TYPES.get(prefix, prefix)


def list_row_owners(model: mujoco.MjModel, field: str) -> np.ndarray:
    """Return, for each row of a field, the index of the element to which it belongs.

    Args:
        model: The nominal model.
        field: One of `VARIABLE_FIELDS`.
    """
    if field.startswith("dof_"):
        return model.dof_jntid
    if field.startswith("qpos"):
        return np.repeat(np.arange(model.njnt), np.diff(model.jnt_qposadr, append=model.nq))
    row_counts = {
        "actuator_ctrlrange": model.actuator_ctrlnum,
        "actuator_gear": model.actuator_outnum,
    }
    if field in row_counts:
        return np.repeat(np.arange(model.nactuator), row_counts[field])
    return np.arange(len(np.atleast_1d(get_field_value(model, field))))


def get_element_name(model: mujoco.MjModel, element_type: str, index: int) -> str:
    """Return the name of an element, or an empty string if it has none.

    Args:
        model: The nominal model.
        element_type: From `get_element_type`.
        index: The element's index among those of its type.
    """
    object_type = mujoco.mju_str2Type(element_type)
    return (object_type and mujoco.mj_id2name(model, object_type, index)) or ""


def _is_explicit_only(model: mujoco.MjModel, field: str, index: int) -> bool:
    """The world, a floating base and the quaternion of a ball joint are not matched by patterns."""
    element_type = get_element_type(field)
    if element_type == "joint":
        joint_type = mujoco.mjtJoint(model.jnt_type[index])
        is_quaternion = joint_type == mujoco.mjtJoint.mjJNT_BALL and field.startswith("qpos")
        return is_quaternion or joint_type == mujoco.mjtJoint.mjJNT_FREE
    return element_type == "body" and index == 0


def select_rows(model: mujoco.MjModel, field: str, element: str | None) -> np.ndarray:
    """Return the indices of the rows of a field that belong to some elements.

    Args:
        model: The nominal model.
        field: One of `VARIABLE_FIELDS`.
        element: An element's name or index, or a pattern with `*` and `?`. None is the pattern `*`.
    """
    element_type, owners = get_element_type(field), list_row_owners(model, field)
    names = {int(index): get_element_name(model, element_type, index) for index in owners}
    indices = (
        [index for index, name in names.items() if name == element]
        or [index for index in names if str(index) == element]
        or [
            index
            for index, name in names.items()
            if fnmatch.fnmatchcase(name, element or "*")
            and not _is_explicit_only(model, field, index)
        ]
    )
    if not indices:
        choices = [name or str(index) for index, name in names.items()]
        advice = suggest_name(element or "*", choices) or f"it has {', '.join(choices) or 'none'}"
        raise InputError(
            f"cannot randomise {field}: no {element_type} of the model matches"
            f" {element or '*'!r}; {advice}"
        )
    return np.flatnonzero(np.isin(owners, indices))


def compute_derived_fields(model: mujoco.MjModel, fields: Fields) -> Fields:
    """Return the constants that must follow new field values, as MJX has no `mj_setConst`.

    Args:
        model: The nominal model.
        fields: The new values of some of `VARIABLE_FIELDS`.
    """
    derived_fields = {}
    if "body_mass" in fields:
        subtree_mask = np.eye(model.nbody, dtype="float32")
        for body in range(model.nbody - 1, 0, -1):
            subtree_mask[model.body_parentid[body]] += subtree_mask[body]
        derived_fields["body_subtreemass"] = jnp.sum(subtree_mask * fields["body_mass"], axis=1)
    if "geom_size" in fields:
        # The largest ratio of a geom's sizes gives bounding volumes that still contain it.
        sizes = model.geom_size.astype("float32")
        ratios = fields["geom_size"] / np.where(sizes > 0, sizes, np.inf)
        growth = jnp.maximum(ratios.max(axis=1), 1)
        derived_fields["geom_rbound"] = model.geom_rbound.astype("float32") * growth
        half_sizes = model.geom_aabb[:, 3:].astype("float32") * growth[:, None]
        centres = model.geom_aabb[:, :3].astype("float32")
        derived_fields["geom_aabb"] = jnp.concatenate([centres, half_sizes], axis=1)
    return derived_fields


def get_mocap_poses(model: mujoco.MjModel, fields: Fields) -> Fields:
    """Return the `mocap_pos` and `mocap_quat` that `mj_resetData` takes from new body poses.

    Args:
        model: The nominal model.
        fields: The new values of some of `VARIABLE_FIELDS`.
    """
    bodies = np.flatnonzero(model.body_mocapid >= 0)
    return {
        f"mocap_{name}": fields[f"body_{name}"][bodies]
        for name in ("pos", "quat")
        if model.nmocap and f"body_{name}" in fields
    }
