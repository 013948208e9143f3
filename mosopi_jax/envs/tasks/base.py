"""The base class and helpers of Gymnasium's MuJoCo tasks."""

import dataclasses
import importlib.util
from pathlib import Path
from typing import Any, ClassVar

import jax
import mujoco
import numpy as np
from jaxtyping import PRNGKeyArray

from mosopi_jax.envs.physics.arguments import declare_argument
from mosopi_jax.envs.physics.model import Fields, Model, load_model
from mosopi_jax.envs.physics.task import MujocoTask
from mosopi_jax.errors import InputError
from mosopi_jax.validation import check_range, require_integer

Range = tuple[float, float]

SHORT_NEWTON = {"solver": mujoco.mjtSolver.mjSOL_NEWTON, "iterations": 8, "ls_iterations": 4}
"""Solver options for MJX, which has no PGS, and whose line search always runs to its limit."""


def get_asset_path(file_name: str) -> Path:
    """Return the path of one of Gymnasium's model files, without importing the package.

    Args:
        file_name: The name of an MJCF file, such as "hopper.xml".
    """
    package = importlib.util.find_spec("gymnasium")
    assert package and package.origin
    return Path(package.origin).parent / "envs" / "mujoco" / "assets" / file_name


def sample_uniform(key: PRNGKeyArray, size: int, bound: float) -> jax.Array:
    """Sample a float32 vector uniformly from [-bound, bound).

    Args:
        key: Random key.
        size: Length of the vector.
        bound: Half-width of the interval.
    """
    return jax.random.uniform(key, (size,), "float32", -bound, bound)


def _check_argument(value: Any, expected_type: Any, name: str) -> None:
    if expected_type is float:
        check_range(value, name)
    elif expected_type is bool and not isinstance(value, bool):
        raise InputError(f"{name} must be True or False; got {value!r}")
    elif expected_type == Range:
        if not (isinstance(value, tuple) and len(value) == 2):
            raise InputError(f"{name} must be a pair (low, high); got {value!r}")
        check_range(value[0], f"{name}[0]", allow_infinity=True)
        check_range(value[1], f"{name}[1]", allow_infinity=True, at_least=value[0])


class GymTask(MujocoTask):
    """A task whose constructor takes the keyword arguments of Gymnasium's, under their names.

    Args:
        xml_file: Replaces `mjcf`: the path of a file, or the name of one of Gymnasium's models.
        frame_skip: Replaces `substeps`.
    """

    mjx_options = SHORT_NEWTON
    xml_file: str | Path | None = declare_argument(None)
    frame_skip: int | None = declare_argument(None)

    def __check_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.metadata.get("is_task_argument"):
                _check_argument(getattr(self, field.name), field.type, field.name)

    @property
    def _substep_count(self) -> int:
        if self.frame_skip is None:
            return self.substeps
        return require_integer(self.frame_skip, "frame_skip", at_least=1, below=2**31)

    @property
    def _unbounded_mask(self) -> np.ndarray:
        # Another model may have obstacles, which make its dynamics depend on the position.
        return super()._unbounded_mask & (self.xml_file is None)

    @property
    def _model(self) -> Model:
        if self.xml_file is None:
            return super()._model
        if not isinstance(self.xml_file, str | Path):
            raise InputError(f"xml_file must be a path; got {self.xml_file!r}")
        asset_path = get_asset_path(str(self.xml_file))
        is_asset = asset_path.name == self.xml_file and asset_path.is_file()
        return load_model(asset_path if is_asset else Path(self.xml_file).expanduser().absolute())


class NoisyStartTask(GymTask):
    """A task whose initial state is the model's reference pose at rest, plus noise.

    Args:
        reset_noise_scale: The scale of the noise on the initial positions and velocities.
    """

    reset_noise_scale: float = declare_argument(0.1)
    gaussian_velocity_noise: ClassVar[bool] = False
    """Whether the velocity noise is Gaussian; otherwise it is uniform, like the position noise."""

    def start(self, key: PRNGKeyArray) -> Fields:
        nq, nv = self.model.nq, self.model.nv
        # One sample serves both: this runs at every step, and each random call has a fixed cost.
        noise = sample_uniform(key, nq + nv, 1 - 2**-24)
        qvel = 2**0.5 * jax.lax.erf_inv(noise[nq:]) if self.gaussian_velocity_noise else noise[nq:]
        # JAX caches the conversion of a NumPy array by identity, across changes of 64-bit mode.
        qpos = self._keyframe_fields.get("qpos", self.model.qpos0).copy()
        scale = self.reset_noise_scale
        return {"qpos": qpos + scale * noise[:nq], "qvel": scale * qvel}
