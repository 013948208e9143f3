"""A Playground task's calls of MJX, redirected to the warp or native engine while it is traced.

MJX's own Warp backend passes some 850 buffers to a callback at every substep, and needs contact
buffers of a fixed size. An engine passes two per environment step, and sizes its own.
"""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mosopi_jax.config.patching import replace_attributes
from mosopi_jax.envs.adapters.playground_internals import replace_substep_loop
from mosopi_jax.envs.physics.engines.base import build_engine, make_physics_state
from mosopi_jax.envs.physics.mjx_internals import PUBLIC_DATA_FIELDS, make_public_data, mjx
from mosopi_jax.envs.physics.model import INPUT_FIELDS, STATE_FIELDS, Fields, Model
from mosopi_jax.envs.physics.model_fields import VARIABLE_FIELDS, get_field_path
from mosopi_jax.errors import InputError

_DERIVED_FIELDS = tuple(
    name
    for name in PUBLIC_DATA_FIELDS
    if name not in (*STATE_FIELDS, *INPUT_FIELDS, "qfrc_inverse")
)


def _find_modified_fields(mjx_model: Any, nominal_model: Any) -> dict[str, Any]:
    """Return the fields that differ from the nominal model's, or are traced, by attribute path."""

    def is_equal(value: Any, nominal_value: Any) -> bool:
        return not isinstance(value, jax.core.Tracer) and np.array_equal(value, nominal_value)

    structures: list = [jax.tree.structure(model) for model in (mjx_model, nominal_model)]
    if structures[0] != structures[1]:
        return {"a static field": None}
    pairs = zip(jax.tree.leaves_with_path(mjx_model), jax.tree.leaves(nominal_model), strict=True)
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): value
        for (path, value), nominal_value in pairs
        if not is_equal(value, nominal_value)
    }


class EnginePhysics:
    """MJX's `make_data`, `forward` and `step` for one model, implemented by another engine.

    Args:
        env: The Playground environment whose `mj_model` is simulated.
        engine_name: "warp" or "native".
    """

    def __init__(self, env: Any, engine_name: str) -> None:
        self._model, self._engine_name = Model(env.mj_model), engine_name
        self._engine = build_engine(engine_name, self._model, _DERIVED_FIELDS)
        self._nominal_model = mjx.put_model(env.mj_model, impl=env.mjx_model.impl)

    @contextlib.contextmanager
    def redirect_mjx_calls(self) -> Iterator[None]:
        """Replace those functions, and Playground's loop over substeps, inside the context."""
        replacements: dict = {
            (mjx, "make_data"): self._make_data,
            (mjx, "forward"): lambda model, data: self._simulate(model, data, 0),
            (mjx, "step"): lambda model, data: self._simulate(model, data, 1),
        }
        with replace_attributes(replacements), replace_substep_loop(self._step):
            yield

    def _make_data(self, *_: Any, **__: Any) -> mjx.Data:
        def get_default(name: str) -> Array:
            value = jnp.asarray(getattr(self._model.default_data, name), "float32")
            value = value.reshape(-1, 3, 3) if name.endswith("mat") else value
            return value.astype(bool) if name == "eq_active" else value

        return make_public_data({name: get_default(name) for name in PUBLIC_DATA_FIELDS})

    def _step(self, model: Any, data: mjx.Data, action: Array, n_substeps: int = 1) -> mjx.Data:
        return self._simulate(model, data.replace(ctrl=action), n_substeps) if n_substeps else data

    def _get_model_overrides(self, mjx_model: Any) -> Fields:
        """Return the fields in which a task or its randomiser departs from `mj_model`."""
        fields = _find_modified_fields(mjx_model, self._nominal_model)
        if fixed_paths := sorted(fields.keys() - map(get_field_path, VARIABLE_FIELDS)):
            raise InputError(
                f"the {self._engine_name} engine simulates the task's mj_model, and its mjx_model"
                f" differs in {', '.join(fixed_paths)}, which that engine cannot vary; edit"
                " mj_model, or use the mjx engine"
            )
        return {
            path: jnp.asarray(value, "float32").reshape(
                np.shape(operator.attrgetter(path)(self._model.mj))
            )
            for path, value in fields.items()
        }

    def _simulate(self, mjx_model: Any, data: mjx.Data, substep_count: int) -> mjx.Data:
        model = self._model
        physics_state = make_physics_state(self._engine, model.pack_state(vars(data)))
        inputs = {name: jnp.asarray(getattr(data, name), "float32") for name in INPUT_FIELDS}
        physics_state, derived_fields, failed = self._engine.simulate(
            substep_count, physics_state, inputs, self._get_model_overrides(mjx_model)
        )

        def convert_field(name: str, value: Array) -> Array:
            template = jnp.asarray(getattr(data, name))
            # A task has no failure flag, so a failure reaches its outcome as NaN.
            value = jnp.where(failed, jnp.nan, value).reshape(template.shape)
            return value.astype(template.dtype)

        fields = derived_fields | model.unpack_state(physics_state[0])
        return data.replace(**{name: convert_field(name, value) for name, value in fields.items()})
