"""A compiled MJCF model, and the layout of the state that the engines carry."""

import contextlib
import copy
import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax.numpy as jnp
import mujoco
import numpy as np
from jaxtyping import Array, Float

from mosopi_jax.errors import InputError

PhysicsState = Float[Array, "components size"]
"""MuJoCo's state vector as a sum of float32 components; the first alone is its rounded value."""

Fields = dict[str, Array]
"""Arrays by their names in `MjData` or `MjModel`."""

ModelSource = str | Path | mujoco.MjSpec | mujoco.MjModel
"""A path, MJCF text, or a model built in Python."""

# The fields on which the next step depends, other than `INPUT_FIELDS`, in MuJoCo's order.
STATE_FIELDS = {
    "time": mujoco.mjtState.mjSTATE_TIME,
    "qpos": mujoco.mjtState.mjSTATE_QPOS,
    "qvel": mujoco.mjtState.mjSTATE_QVEL,
    "act": mujoco.mjtState.mjSTATE_ACT,
    "history": mujoco.mjtState.mjSTATE_HISTORY,
    "qacc_warmstart": mujoco.mjtState.mjSTATE_WARMSTART,
    "eq_active": mujoco.mjtState.mjSTATE_EQ_ACTIVE,
    "mocap_pos": mujoco.mjtState.mjSTATE_MOCAP_POS,
    "mocap_quat": mujoco.mjtState.mjSTATE_MOCAP_QUAT,
    "userdata": mujoco.mjtState.mjSTATE_USERDATA,
    "plugin_state": mujoco.mjtState.mjSTATE_PLUGIN,
    "plastic": mujoco.mjtState.mjSTATE_PLASTIC,
}

FORCE_FIELDS = ("qfrc_applied", "xfrc_applied")

INPUT_FIELDS = ("ctrl", *FORCE_FIELDS)
"""The controls and applied forces, which a step reads in addition to the state."""

ON_DEMAND_FIELDS = {
    **dict.fromkeys(("cacc", "cfrc_ext", "cfrc_int"), "rne_postconstraint"),
    **dict.fromkeys(("subtree_angmom", "subtree_linvel"), "subtree_vel"),
}
"""Fields that `mj_step` does not compute, and the function of MJX and Warp that computes each."""

UNCOMPUTED_FIELDS = frozenset(
    "bvh_active plugin plugin_data qDeriv qH qHDiagInv qLU qfrc_inverse solver_fwdinv".split()
)
"""Results of inverse dynamics, and workspace that only some integrators or the viewer fill."""


def list_on_demand_functions(reads: Iterable[str]) -> list[str]:
    """Return the names of the functions that must follow a step to compute some fields.

    Args:
        reads: Names of `MjData` fields.
    """
    return sorted({ON_DEMAND_FIELDS[name] for name in reads if name in ON_DEMAND_FIELDS})


def disable_mujoco_logging() -> None:
    """Stop MuJoCo printing warnings and writing them to a file in the working directory.

    The configuration is process-wide, as warnings come from MuJoCo's own threads.
    """
    log = mujoco.MjLogConfig.get()
    log.logto_console = log.logto_file = False
    log.set()


class Model:
    """An `MjModel`, with the layout of its state vector. `load_model` builds one per MJCF.

    Args:
        mj: The compiled model.
    """

    def __init__(self, mj: mujoco.MjModel) -> None:
        self.mj = mj
        self.default_data = mujoco.MjData(mj)
        field_sizes = [mujoco.mj_stateSize(mj, flag) for flag in STATE_FIELDS.values()]
        bounds = itertools.pairwise(itertools.accumulate(field_sizes, initial=0))
        self.state_slices = {
            name: slice(start, stop)
            for name, (start, stop) in zip(STATE_FIELDS, bounds, strict=True)
            if stop > start
        }
        self.state_size = sum(field_sizes)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the compiled model."""
        content = np.empty(mujoco.mj_sizeModel(self.mj), "uint8")
        mujoco.mj_saveModel(self.mj, buffer=content)
        return hashlib.sha256(content.data).hexdigest()

    def get_field_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of a field in MuJoCo.

        Args:
            name: The name of an `MjData` field.
        """
        return np.shape(getattr(self.default_data, name))

    def get_keyframe(self, keyframe: str | int) -> dict[str, np.ndarray]:
        """Return the `MjData` fields that `mj_resetDataKeyframe` sets.

        Args:
            keyframe: The keyframe's name or index.
        """
        key = self.mj.key(keyframe)
        values = {"mocap_pos": key.mpos, "mocap_quat": key.mquat} | {
            name: getattr(key, name) for name in ("time", "qpos", "qvel", "act", "ctrl")
        }
        return {
            name: value.astype("float32").reshape(self.get_field_shape(name))
            for name, value in values.items()
            if value.size
        }

    def pack_state(self, fields: Fields) -> Float[Array, " size"]:
        """Concatenate fields into a float32 state vector.

        Args:
            fields: `MjData` fields. Missing state fields take their defaults; others are ignored.
        """
        values = [fields.get(name, getattr(self.default_data, name)) for name in self.state_slices]
        return jnp.concatenate([jnp.ravel(jnp.asarray(value, "float32")) for value in values])

    def unpack_state(self, state_vector: Float[Array, " size"]) -> Fields:
        """Split a state vector into `MjData` fields.

        Args:
            state_vector: From `pack_state`, or one component of a `PhysicsState`.
        """
        return {
            name: state_vector[field_slice].reshape(self.get_field_shape(name))
            for name, field_slice in self.state_slices.items()
        }


@functools.cache
def replace_options(model: Model, options: tuple[tuple[str, float], ...]) -> Model:
    """Return a copy of a model with other physics options.

    Args:
        model: The model to copy.
        options: Pairs of an `MjOption` field's name and its new value.
    """
    mj = copy.copy(model.mj)
    for name, value in options:
        setattr(mj.opt, name, value)
    return Model(mj)


_MODELS_BY_FINGERPRINT: dict[str, Model] = {}


def snapshot_model(source: mujoco.MjSpec | mujoco.MjModel) -> Model:
    """Return a copy of a mutable model. Equal models share one `Model`, and so its engines.

    Args:
        source: A specification to compile, or a compiled model.
    """
    disable_mujoco_logging()
    with _report_compiler_errors():
        model = Model(source.compile() if isinstance(source, mujoco.MjSpec) else copy.copy(source))
    return _MODELS_BY_FINGERPRINT.setdefault(model.fingerprint, model)


@contextlib.contextmanager
def _report_compiler_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(f"cannot compile the MJCF model: {str(error).strip()}") from error


@functools.cache
def load_model(mjcf: str | Path) -> Model:
    """Compile a model, once per process.

    Args:
        mjcf: The path of an MJCF file, or MJCF text.
    """
    disable_mujoco_logging()
    with _report_compiler_errors():
        if str(mjcf).lstrip().startswith("<"):
            return Model(mujoco.MjModel.from_xml_string(mjcf))
        return Model(mujoco.MjModel.from_xml_path(str(mjcf)))
