"""MJX's import, and every use of its private API: `mjx._src` and `Data._impl`."""

import contextlib
import dataclasses
import functools
import io
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mosopi_jax.config.patching import replace_attributes
from mosopi_jax.envs.physics.model import Fields

with contextlib.redirect_stdout(io.StringIO()):  # MJX prints a notice if Warp is not installed
    from mujoco import mjx
    from mujoco.mjx._src import collision_driver
    from mujoco.mjx._src import math as mjx_math

PUBLIC_DATA_FIELDS = [field.name for field in dataclasses.fields(mjx.Data) if field.name != "_impl"]


def get_data_fields(data: mjx.Data) -> Fields:
    """Return the public and the private fields of an MJX state, by name.

    Args:
        data: A state of MJX's JAX implementation.
    """
    return vars(data._impl) | vars(data)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _UnavailablePrivateFields:
    """Replaces `Data._impl`, so that reading a field there raises instead of being stale."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name} is private to MJX, so only the mjx engine provides it")


def make_public_data(fields: Fields) -> mjx.Data:
    """Return an MJX state whose private fields raise `AttributeError` when they are read.

    Args:
        fields: The value of each of `PUBLIC_DATA_FIELDS`.
    """
    return mjx.Data(**fields, _impl=_UnavailablePrivateFields())


def insert_rotation_barriers() -> contextlib.AbstractContextManager:
    """While tracing, put an optimisation barrier after each of MJX's quaternion products."""
    multiply = mjx_math.quat_mul
    return replace_attributes(
        {(mjx_math, "quat_mul"): lambda u, v: jax.lax.optimization_barrier(multiply(u, v))}
    )


def use_mujoco_contact_frames() -> contextlib.AbstractContextManager:
    """While tracing, align the friction pyramid under a capsule with its axis, as MuJoCo does.

    MJX takes the world's Y axis instead when the capsule is within 30 degrees of the normal.
    """
    geom_types = mjx.GeomType.PLANE, mjx.GeomType.CAPSULE
    collide = collision_driver._COLLISION_FUNC[geom_types]

    @functools.wraps(collide)
    def collide_and_align(model: mjx.Model, data: mjx.Data, key: Any, geoms: Array) -> tuple:
        distance, position, frame = collide(model, data, key, geoms)
        normal, axis = frame[:, 0], jnp.repeat(data.geom_xmat[geoms[:, 1], :, 2], 2, axis=0)
        tangent = axis - normal * (normal * axis).sum(1, keepdims=True)
        norm = jnp.linalg.norm(tangent, axis=1, keepdims=True)
        tangent = jnp.where(norm > 1e-6, tangent / jnp.maximum(norm, 1e-6), frame[:, 1])
        return distance, position, jnp.stack([normal, tangent, jnp.cross(normal, tangent)], 1)

    colliders = collision_driver._COLLISION_FUNC | {geom_types: collide_and_align}
    return replace_attributes({(collision_driver, "_COLLISION_FUNC"): colliders})
