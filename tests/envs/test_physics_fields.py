"""Each field that a task may read, set or randomise acts as in MuJoCo, or raises `InputError`."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import mosopi_jax as mosopi
from mosopi_jax.envs import MujocoTask, check_shapes, randomise

KEY = jax.random.key(0)
ENGINES = ["native", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mjx", "warp"))]
MJCF = """
<mujoco>
  <option {option}/>
  <worldbody><body>
    <joint name="hinge" axis="0 1 0" range="-60 60" {joint}/>
    <geom size="0.05" pos="0.2 0 0" mass="1" {geom}/>
  </body></worldbody>
  <actuator><{actuator} joint="hinge" ctrlrange="-2 2"/></actuator>
  <sensor><jointpos joint="hinge" {sensor}/></sensor>
</mujoco>"""


def make_task(engine="native", reads=(), start=None, **attributes):
    """Build a pendulum that observes the fields `reads`, and starts at the fields `start`."""
    mjcf_attributes = {
        "option": "",
        "joint": "",
        "geom": "",
        "sensor": "",
        "actuator": "motor",
    } | attributes
    members = {
        "mjcf": MJCF.format(**mjcf_attributes),
        "reads": reads,
        "start": lambda self, key: {name: jnp.array(x) for name, x in (start or {}).items()},
        "observe": lambda self, data: {name: getattr(data, name) for name in (*reads, "qvel")},
        "reward": lambda self, data, action: 0.0,
    }
    return type("Pendulum", (MujocoTask,), members)(engine=engine)


def step_once(env):
    return jax.jit(lambda: env.step(env.reset(KEY)[0], jnp.ones(1), KEY)[1].observation)()


@pytest.mark.parametrize("engine", ENGINES)
def test_on_demand_fields_match_mujoco(engine):
    reads = ("subtree_linvel", "subtree_angmom", *(["energy"] if engine != "mjx" else []))
    env = make_task(engine, reads, {"qvel": [2.0]})
    model = mujoco.MjModel.from_xml_string(env.mjcf)
    model.opt.enableflags |= mujoco.mjtEnableBit.mjENBL_ENERGY
    data = mujoco.MjData(model)
    data.qvel, data.ctrl = 2, 1
    mujoco.mj_step(model, data)
    mujoco.mj_subtreeVel(model, data)
    for name, value in step_once(env).items():
        assert np.any(value), name
        np.testing.assert_allclose(value, getattr(data, name), atol=1e-5, err_msg=name)


def test_reads_rejects_uncomputed_field():
    with pytest.raises(mosopi.InputError, match="'qfrc_inverse', which a step does not compute"):
        make_task(reads=("qfrc_inverse",))


@pytest.mark.parametrize("engine", ENGINES)
def test_control_in_start_is_applied(engine):
    start = {"qpos": [0.5], "ctrl": [0.6]}
    env = make_task(engine, ("actuator_force",), start, actuator='position kp="100"')
    assert env.reset(KEY)[1]["actuator_force"] == pytest.approx(10, abs=1e-4)


def test_applied_force_in_start_is_rejected():
    with pytest.raises(mosopi.InputError, match="start returns 'qfrc_applied'"):
        check_shapes(make_task(reads=("qfrc_applied",), start={"qfrc_applied": [1.0]}))


def test_step_rejects_action_size_that_differs_from_control_count():
    class SingleActionHopper(type(mosopi.make("Hopper-v5"))):
        action_space = mosopi.Box(-1, 1)

    with pytest.raises(mosopi.InputError, match="actions of size 1, and its model has 3 controls"):
        check_shapes(SingleActionHopper())


@pytest.mark.parametrize(
    "actuator",
    [
        "motor",
        'position kp="10" kv="1"',
        'muscle force="100" lengthrange="-1 1"',
        'muscle lengthrange="-1 1"',
    ],
)
def test_gain_factor_scales_the_force(actuator):
    start = {"qpos": [0.7], "qvel": [0.2]} | ({"act": [1.0]} if "muscle" in actuator else {})
    env = make_task(reads=("actuator_force",), start=start, actuator=actuator)
    nominal = step_once(env)["actuator_force"]
    assert nominal != 0
    scaled = step_once(randomise(env, gain=(0.8, 0.8)))["actuator_force"]
    np.testing.assert_allclose(scaled, 0.8 * nominal, rtol=1e-5)


@pytest.mark.parametrize(
    "attributes", [{"joint": 'damping="1 2"'}, {"actuator": 'motor damping="1 2"'}]
)
def test_damping_factor_scales_the_force(attributes):
    env = make_task(reads=("qfrc_passive",), start={"qvel": [2.0]}, **attributes)
    assert step_once(env)["qfrc_passive"] == pytest.approx(-10)
    assert step_once(randomise(env, damping=(0.5, 0.5)))["qfrc_passive"] == pytest.approx(-5)


@pytest.mark.parametrize(
    ("attributes", "feature"),
    [
        ({"actuator": 'motor delay="0.01" nsample="6"'}, "actuator_delay"),
        ({"sensor": 'delay="0.01" nsample="6"'}, "sensor_delay"),
        ({"option": 'actuatorgroupdisable="0"'}, "actuatorgroupdisable"),
        ({"option": 'noslip_iterations="2"'}, "noslip_iterations"),
        ({"option": 'density="1"', "geom": 'fluidshape="ellipsoid"'}, "ellipsoid fluidshape"),
        ({"actuator": 'motor damping="1"'}, "actuator_damping"),
        ({"joint": 'stiffness="1 2"'}, "jnt_stiffnesspoly"),
    ],
)
def test_feature_that_mjx_ignores_is_rejected_by_name(attributes, feature):
    with pytest.raises(mosopi.InputError, match=f"does not simulate {feature}"):
        check_shapes(make_task("mjx", **attributes))


@pytest.mark.parametrize("engine", ENGINES)
def test_step_is_unchanged_by_earlier_randomised_steps(engine):
    env = make_task(engine, joint='damping="0.1"', start={"qvel": [1.0]})
    variants = [env, randomise(env, mass=(2, 2)), randomise(env, damping=(3, 3))]
    first, second = (
        [float(step_once(variant)["qvel"][0]) for variant in variants] for _ in range(2)
    )
    assert first == second
    assert len(set(first)) == 3
