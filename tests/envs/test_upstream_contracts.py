"""The private APIs of MJX, Brax and Playground behave as the package assumes."""

import inspect

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

from mosopi_jax.envs.adapters import import_adapter
from mosopi_jax.envs.physics import mjx_internals
from mosopi_jax.envs.physics.mjx_internals import mjx

# The capsule is within 30 degrees of the plane's normal, where MJX's contact frame differs.
STEEP_CAPSULE_MJCF = """
<mujoco><worldbody>
  <geom type="plane" size="1 1 1"/>
  <body pos="0 0 0.2" euler="0 10 0"><joint/><geom type="capsule" size="0.05 0.2"/></body>
</worldbody></mujoco>"""


@pytest.fixture(scope="module")
def capsule():
    """MuJoCo's data after a forward pass, with the model and the same data in MJX."""
    model = mujoco.MjModel.from_xml_string(STEEP_CAPSULE_MJCF)
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    return data, mjx.put_model(model, impl="jax"), mjx.put_data(model, data, impl="jax")


def test_mjx_data_fields_include_private_ones(capsule):
    data, _, mjx_data = capsule
    fields = mjx_internals.get_data_fields(mjx_data)
    assert "cinert" not in mjx_internals.PUBLIC_DATA_FIELDS
    np.testing.assert_allclose(fields["cinert"], data.cinert, atol=1e-6)
    public_fields = {name: fields[name] for name in mjx_internals.PUBLIC_DATA_FIELDS}
    with pytest.raises(AttributeError, match="cinert is private to MJX"):
        _ = mjx_internals.make_public_data(public_fields)._impl.cinert


def test_mjx_kinematics_has_barriers_only_inside_context(capsule):
    def trace_kinematics():
        return str(jax.make_jaxpr(lambda: mjx.kinematics(*capsule[1:]).xquat)())

    with mjx_internals.insert_rotation_barriers():
        assert "optimization_barrier" in trace_kinematics()
    assert "optimization_barrier" not in trace_kinematics()


def test_mjx_contact_frame_matches_mujoco_inside_context(capsule):
    data, mjx_model, mjx_data = capsule

    def compute_frame():
        return mjx_internals.get_data_fields(mjx.collision(mjx_model, mjx_data))["contact"].frame

    with mjx_internals.use_mujoco_contact_frames():
        frame = jax.jit(compute_frame)()[0]
    np.testing.assert_allclose(jnp.ravel(frame), data.contact.frame[0], atol=1e-5)


def test_brax_registry_lists_task_names():
    assert import_adapter("brax").resolve_task_name("Inverted-Pendulum") == "inverted_pendulum"


def test_playground_exposes_config_substep_loop_and_menagerie_directory(tmp_path, monkeypatch):
    registry = pytest.importorskip("mujoco_playground").registry
    from mosopi_jax.envs.adapters import playground_internals

    env = registry.load("CartpoleBalance", config_overrides={"impl": "jax", "episode_length": 7})
    config = playground_internals.get_config(env)
    assert (config.impl, config.episode_length, config.action_repeat) == ("jax", 7, 1)

    mjx_env, replacement = playground_internals.mjx_env, object()
    assert list(inspect.signature(mjx_env.step).parameters) == [
        "model",
        "data",
        "action",
        "n_substeps",
    ]
    with playground_internals.replace_substep_loop(replacement):
        assert inspect.getmodule(type(env)).mjx_env.step is replacement

    assert getattr(env, playground_internals.MODEL_ATTRIBUTE) is env.mjx_model

    monkeypatch.setattr(mjx_env, "MENAGERIE_PATH", mjx_env.MENAGERIE_PATH)  # restored afterwards
    playground_internals.set_menagerie_directory(tmp_path)
    assert playground_internals.get_menagerie_directory() == tmp_path
    assert len(playground_internals.MENAGERIE_COMMIT) == 40
