"""Domain randomisation: factors and offsets on a model's parameters, sampled for every episode."""

import copy
import dataclasses
import functools
import numbers
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from mosopi_jax.envs.physics import model_fields
from mosopi_jax.envs.physics.model import Fields, Model
from mosopi_jax.errors import InputError, resolve_name

MAX_SCALE_FACTOR = 1000.0
MAX_OFFSET = 1e9
_PLACEHOLDER_VALUE = 1e-9
_POSE_FIELDS = ("body_pos", "body_quat", "geom_pos", "geom_quat")
# For each type of gain or bias, the indices of the parameters to which the force is proportional.
_FORCE_PARAMETERS = {"NONE": [], "FIXED": [0], "AFFINE": [0, 1, 2], "MUSCLE": [2, 3]}


def _scale_masses(model: mujoco.MjModel, factors: Array, shared_factor: Array) -> Fields:
    return {"body_mass": factors, "body_inertia": factors[:, None]}


def _scale_friction(model: mujoco.MjModel, factors: Array, shared_factor: Array) -> Fields:
    return dict.fromkeys(("geom_friction", "pair_friction"), shared_factor)


def _scale_gains(model: mujoco.MjModel, factors: Array, shared_factor: Array) -> Fields:
    """Scale each actuator's force, bias included, so that a servo keeps its set point."""
    multipliers = {}
    for name, types, enum in (
        ("actuator_gainprm", model.actuator_gaintype, mujoco.mjtGain),
        ("actuator_biasprm", model.actuator_biastype, mujoco.mjtBias),
    ):
        is_force = np.zeros(getattr(model, name).shape, bool)
        for index, type_number in enumerate(types):
            if (type_name := enum(type_number).name.partition("_")[2]) not in _FORCE_PARAMETERS:
                raise InputError(f"gain cannot randomise actuator {index}, of type {type_name}")
            is_force[index, _FORCE_PARAMETERS[type_name]] = True
        multipliers[name] = jnp.where(is_force, factors[:, None], 1)
    return multipliers


def _scale_damping(model: mujoco.MjModel, factors: Array, shared_factor: Array) -> Fields:
    """An actuator takes the factor of its joint. Dampers on tendons take the shared factor."""
    joint_types = int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT)
    is_on_joint = np.isin(model.actuator_trntype, joint_types)
    joints = np.where(is_on_joint, model.actuator_trnid[:, 0], 0)
    factors_by_element = {
        "dof": factors,
        "actuator": jnp.where(is_on_joint, factors[model.jnt_dofadr[joints]], shared_factor),
        "tendon": shared_factor[None],
    }
    multipliers = {f"{element}_damping": value for element, value in factors_by_element.items()}
    return multipliers | {f"{name}poly": value[:, None] for name, value in multipliers.items()}


@dataclasses.dataclass(frozen=True)
class _Quantity:
    """A physical quantity that several `MjModel` fields hold."""

    main_field: str
    """The field that has a row for each factor."""
    get_multipliers: Callable[[mujoco.MjModel, Array, Array], Fields]
    """Maps the rows' factors, and one for the whole model, to each affected field's multiplier."""
    is_shared: bool = False
    """Whether all rows have one factor."""


_QUANTITIES = {
    "mass": _Quantity("body_mass", _scale_masses),
    # A contact takes the larger friction of its two geoms, which biases independent factors up.
    "friction": _Quantity("geom_friction", _scale_friction, is_shared=True),
    "gain": _Quantity("actuator_gainprm", _scale_gains),
    "damping": _Quantity("dof_damping", _scale_damping),
}


@dataclasses.dataclass(frozen=True)
class Target:
    """The entries of a model that one range changes. `str` gives its key in `data.factors`.

    Args:
        quantity: "mass", "friction", "gain", "damping" or one of `VARIABLE_FIELDS`.
        element: The name, index or pattern of the selected elements; None for all.
        column: The selected column of the field; None for all.
        is_additive: Whether the samples are offsets, one per entry, and not factors, one per row.
    """

    quantity: str
    element: str | None = None
    column: int | None = None
    is_additive: bool = False

    def __post_init__(self) -> None:
        quantity = _QUANTITIES.get(self.quantity)
        if quantity and (self.is_additive or self.column is not None):
            raise InputError(
                f"{self.quantity} can only be scaled, in all its columns; randomise a field such as"
                f" {quantity.main_field} instead"
            )
        if quantity and quantity.is_shared and self.element is not None:
            raise InputError(
                f"{self.quantity} has one factor for the whole model; to select {self.element!r},"
                f" randomise {quantity.main_field}"
            )
        if self.quantity in model_fields.UNIT_VECTOR_FIELDS and not self.is_additive:
            raise InputError(f'{self.quantity} is normalised; randomise it with operation="add"')

    def __str__(self) -> str:
        selectors = [selector for selector in (self.element, self.column) if selector is not None]
        return self.quantity + "".join(f"[{selector}]" for selector in selectors)

    def index_samples(self, model: mujoco.MjModel) -> np.ndarray:
        """Return the index of the sample that changes each entry of the field, or -1 for none.

        For mass, friction, gain and damping, the entries are the rows of their main field.

        Args:
            model: The nominal model.
        """
        if quantity := _QUANTITIES.get(self.quantity):
            field = quantity.main_field
            shape: tuple[int, ...] = (1 if quantity.is_shared else len(getattr(model, field)),)
            if self.element is None:
                return np.arange(shape[0])
        else:
            field, shape = self.quantity, model_fields.get_field_value(model, self.quantity).shape
        rows = model_fields.select_rows(model, field, self.element)
        indices = np.full(shape, -1).reshape(shape[0] if shape else 1, -1)
        columns = np.arange(indices.shape[1])
        if self.column is not None:
            if self.column not in columns:
                raise InputError(f"{self}: the column must be below {len(columns)}")
            columns = np.array([self.column])
        sample_count = len(rows) * (len(columns) if self.is_additive else 1)
        indices[np.ix_(rows, columns)] = np.arange(sample_count).reshape(len(rows), -1)
        return indices.reshape(shape)


class RandomisationRange(eqx.Module):
    """The range of the factors or offsets on some entries of a model.

    The bounds are pytree leaves, so environments with different ranges share a compiled program.

    Args:
        target: The entries, and whether they are scaled or offset.
        low: The smallest sample.
        high: The largest sample.
    """

    target: Target = eqx.field(static=True)
    low: float
    high: float

    @classmethod
    def from_bounds(
        cls, quantity: str, selector: object, bounds: object, is_additive: bool
    ) -> "RandomisationRange":
        """Validate an argument of `randomise`, and return it as a range.

        Args:
            quantity: The name of a quantity or a field, in any letter case.
            selector: None, an element, or a pair of an element and a column.
            bounds: The pair `(low, high)`.
            is_additive: Whether the bounds are those of an offset.
        """
        choices = [*_QUANTITIES, *model_fields.VARIABLE_FIELDS]
        quantity = resolve_name("quantity to randomise", quantity, choices)
        target = Target(quantity, *_parse_selector(quantity, selector), is_additive)
        match bounds:
            case (numbers.Real(), numbers.Real()):
                low, high = map(float, bounds)
                lower_limit, upper_limit = (
                    (-MAX_OFFSET, MAX_OFFSET) if is_additive else (0, MAX_SCALE_FACTOR)
                )
                if lower_limit < low <= high <= upper_limit:
                    return cls(target, low, high)
        requirement = (
            f"{-MAX_OFFSET:g} < low <= high <= {MAX_OFFSET:g}, such as (-0.1, 0.1)"
            if is_additive
            else f"0 < low <= high <= {MAX_SCALE_FACTOR:g}, such as (0.8, 1.2)"
        )
        raise InputError(f"{target} must be a pair (low, high) with {requirement}; got {bounds!r}")


def _parse_selector(quantity: str, selector: object) -> tuple[str | None, int | None]:
    match selector:
        case None:
            return None, None
        case str() | numbers.Integral() if str(selector) and not set("[]") & set(str(selector)):
            return str(selector), None
        case (str() | numbers.Integral() as element, numbers.Integral() as column):
            return _parse_selector(quantity, element)[0], int(column)
    raise InputError(
        f"a key of {quantity} must be an element's name without brackets, its index, or a pair of"
        f" either and a column; got {selector!r}"
    )


def check_ranges(model: mujoco.MjModel, ranges: tuple[RandomisationRange, ...]) -> None:
    """Raise `InputError` if a range selects nothing, has no effect or makes the model invalid.

    Args:
        model: The nominal model.
        ranges: Ranges with concrete bounds.
    """
    indices = [bounds.target.index_samples(model) for bounds in ranges]
    field_ranges = [
        (bounds, index >= 0)
        for bounds, index in zip(ranges, indices, strict=True)
        if bounds.target.quantity not in _QUANTITIES
    ]
    for extreme in ("low", "high") if field_ranges else ():
        trial_model = copy.copy(model)
        for bounds, mask in sorted(field_ranges, key=lambda pair: pair[0].target.is_additive):
            field = bounds.target.quantity
            value = model_fields.get_field_value(trial_model, field)
            _apply_extreme(bounds.target, value, mask, getattr(bounds, extreme))
            model_fields.set_field_value(trial_model, field, value)
        try:
            mujoco.mj_setConst(trial_model, mujoco.MjData(trial_model))
        except mujoco.FatalError as error:
            names = ", ".join(str(bounds.target) for bounds, _ in field_ranges)
            raise InputError(f"MuJoCo rejects the model with {names} randomised: {error}") from None


def _apply_extreme(target: Target, value: np.ndarray, mask: np.ndarray, sample: float) -> None:
    """Apply one sample to the masked entries of `value`, in place, and validate the result."""
    if not (target.is_additive or value[mask].any()):
        raise InputError(
            f"{target} is zero in the model, so a factor has no effect; give an offset, with"
            f' operation="add" or as in +{target}+=0..0.1'
        )
    smallest_nominal = value[mask].min()
    value[mask] = value[mask] + sample if target.is_additive else value[mask] * sample
    if target.quantity in model_fields.NON_NEGATIVE_FIELDS and value[mask].min() < 0:
        raise InputError(
            f"{target} must not be negative, but the offset {sample:g} applies to a value of"
            f" {smallest_nominal:g}"
        )


def check_static_geoms(model: mujoco.MjModel, targets: tuple[Target, ...]) -> None:
    """Raise `InputError` if a target moves a geom whose pose Warp computes only once.

    Args:
        model: The nominal model.
        targets: The randomised entries.
    """
    is_static = (model.body_weldid == 0) & (model.body_mocapid[model.body_rootid] < 0)
    for target in targets:
        if target.quantity in _POSE_FIELDS:
            rows = np.flatnonzero((target.index_samples(model) >= 0).any(axis=1))
            bodies = model.geom_bodyid[rows] if target.quantity.startswith("geom") else rows
            if is_static[bodies].any():
                raise InputError(
                    f"Warp cannot randomise {target} where it is fixed to the world; select other"
                    ' elements, put it in a body with mocap="true", or use another engine'
                )


@functools.cache
def enable_offset_fields(model: Model, targets: tuple[Target, ...]) -> Model:
    """Return a model in which no entry that receives an offset is zero.

    Engines omit features, such as friction loss, that are zero in the model that builds them.
    Offsets apply to this model too, as MJX is wrong where an enabled friction loss is exactly zero.

    Args:
        model: The nominal model.
        targets: The randomised entries.
    """
    offset_targets = [
        target
        for target in targets
        if target.is_additive and target.quantity in model_fields.NON_NEGATIVE_FIELDS
    ]
    if not offset_targets:
        return model
    mj = copy.copy(model.mj)
    for target in offset_targets:
        value = model_fields.get_field_value(mj, target.quantity)
        value[(target.index_samples(mj) >= 0) & (value == 0)] = _PLACEHOLDER_VALUE
        model_fields.set_field_value(mj, target.quantity, value)
    mujoco.mj_setConst(mj, mujoco.MjData(mj))
    return Model(mj)


def sample_factors(
    model: mujoco.MjModel, ranges: tuple[RandomisationRange, ...], key: PRNGKeyArray
) -> dict[str, Array]:
    """Sample one episode's factors and offsets uniformly, and return them as vectors by target.

    Args:
        model: The nominal model, which determines the number of samples.
        ranges: The range of each target.
        key: Random key.
    """
    return {
        str(bounds.target): jax.random.uniform(
            jax.random.fold_in(key, index),
            (bounds.target.index_samples(model).max(initial=-1) + 1,),
            "float32",
            bounds.low,
            bounds.high,
        )
        for index, bounds in enumerate(ranges)
    }


def compute_model_overrides(
    model: mujoco.MjModel, targets: tuple[Target, ...], factors: dict[str, Array]
) -> Fields:
    """Return the `MjModel` fields that the samples change, by path. Factors precede offsets.

    Args:
        model: The nominal model.
        targets: The randomised entries.
        factors: From `sample_factors`.
    """
    fields: Fields = {}
    for target in sorted(targets, key=lambda target: target.is_additive):
        for name, operand in _expand_samples(model, target, factors[str(target)]).items():
            value = fields.get(name, model_fields.get_field_value(model, name).astype("float32"))
            fields[name] = operand + value if target.is_additive else operand * value
    for name in model_fields.UNIT_VECTOR_FIELDS.intersection(fields):
        fields[name] /= jnp.linalg.norm(fields[name], axis=1, keepdims=True)
    fields |= model_fields.compute_derived_fields(model, fields)
    return {model_fields.get_field_path(name): value for name, value in fields.items()}


def _expand_samples(model: mujoco.MjModel, target: Target, samples: Array) -> Fields:
    """Return the multiplier or the offset of each field that a target changes."""
    identity = jnp.float32(0 if target.is_additive else 1)
    quantity = _QUANTITIES.get(target.quantity)
    if quantity and target.element is None:
        values, shared_factor = samples, jnp.append(samples, identity)[0]
    else:
        values, shared_factor = jnp.append(samples, identity)[target.index_samples(model)], identity
    if not quantity:
        return {target.quantity: values}
    multipliers = quantity.get_multipliers(model, values, shared_factor)
    return {name: value for name, value in multipliers.items() if getattr(model, name).any()}
