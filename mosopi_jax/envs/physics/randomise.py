"""`randomise`, and its spelling in an environment's name: `Hopper-v5+mass=0.8..1.2`.

The registry imports this module for every name, so it imports MuJoCo only inside `randomise`.
"""

import re
from collections.abc import Mapping
from typing import Any

from mosopi_jax.envs.protocol import Environment
from mosopi_jax.errors import InputError, resolve_name

Bounds = tuple[float, float]

_RANDOMISED_NAME = re.compile(
    r"(?P<base>.+)\+(?P<quantity>\w+)(?:\[(?P<element>[^\[\]]*)\])?(?:\[(?P<column>\d+)\])?"
    r"(?P<operator>\+?=)(?P<bounds>[^:/]*)"
)


def randomise(
    env: Environment, *, operation: str = "scale", **ranges: Bounds | Mapping[Any, Bounds]
) -> Environment:
    """Return a copy of a MuJoCo task whose model parameters are resampled in every episode.

    Args:
        env: A `MujocoTask`. A new range replaces an earlier one on the same selection.
        operation: "scale" multiplies each element's values by a factor; "add" adds an offset to
            each value.
        **ranges: The bounds `(low, high)` of uniform samples, for `mass`, `friction`, `gain`,
            `damping` or an `MjModel` field such as `dof_armature`. A dictionary gives bounds by
            element, as in `mass={"torso": (0.8, 1.2)}`: a key is a name, an index, a pattern such
            as `"*_knee"`, or a pair of one of these and a column of the field.
    """
    from mosopi_jax.envs.physics.randomisation import RandomisationRange, check_ranges
    from mosopi_jax.envs.physics.task import MujocoTask

    if not isinstance(env, MujocoTask):
        description = getattr(env, "name", "") or type(env).__name__
        raise InputError(f"only a MuJoCo task can be randomised; got {description}")
    is_additive = resolve_name("operation", operation, ("scale", "add")) == "add"
    new_ranges = []
    for quantity, value in ranges.items():
        bounds_by_selector = value if isinstance(value, Mapping) else {None: value}
        if not bounds_by_selector:
            raise InputError(f"{quantity} must select at least one element; got {value!r}")
        new_ranges += [
            RandomisationRange.from_bounds(quantity, selector, bounds, is_additive)
            for selector, bounds in bounds_by_selector.items()
        ]
    range_by_target = {str(each.target): each for each in (*env.randomisation_ranges, *new_ranges)}
    all_ranges = tuple(range_by_target.values())
    check_ranges(env.model, all_ranges)
    operator = "+=" if is_additive else "="
    suffix = "".join(f"+{each.target}{operator}{each.low}..{each.high}" for each in new_ranges)
    return env.replace_fields(randomisation_ranges=all_ranges, name=env.name and env.name + suffix)


def split_randomised_name(name: str) -> tuple[str, list[dict[str, Any]]]:
    """Return a name without its randomisation suffixes, and each one's arguments of `randomise`.

    Args:
        name: An environment's name, as for `make`.
    """
    if not (match := _RANDOMISED_NAME.fullmatch(name.strip())):
        return name.strip(), []
    base_name, calls = split_randomised_name(match["base"])
    quantity, element, column = match.group("quantity", "element", "column")
    selector = element if column is None else (element, int(column))
    operation = "add" if match["operator"] == "+=" else "scale"
    bounds_by_selector = {selector: _parse_bounds(quantity, match["bounds"])}
    return base_name, [*calls, {"operation": operation, quantity: bounds_by_selector}]


def _parse_bounds(quantity: str, text: str) -> Bounds:
    try:
        low, high = map(float, text.split(".."))
    except ValueError:
        raise InputError(
            f"{quantity} must be a range LOW..HIGH, as in +{quantity}=0.8..1.2; got {text!r}"
        ) from None
    return low, high
