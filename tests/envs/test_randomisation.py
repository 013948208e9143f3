"""Randomisation of model fields, against plain MuJoCo on a model that is edited by the test."""

import copy
import re

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import mosopi_jax as mosopi
from mosopi_jax.envs import MujocoTask, check_shapes, make, randomise
from mosopi_jax.envs.physics import model_fields
from mosopi_jax.envs.physics.randomisation import Target

KEY = jax.random.key(0)
ENGINES = ["native", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mjx", "warp"))]
MJCF = """
<mujoco>
  <compiler angle="radian"/>
  <default><geom size="0.05" mass="1" contype="0" conaffinity="0"/><joint axis="0 1 0"/></default>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1" conaffinity="1"/>
    <body name="ball" pos="1 0 0.06" simple="false">
      <freejoint name="base"/><geom name="ball" contype="1"/>
    </body>
    <body name="arm/upper" pos="0 0 1">
      <joint name="left_hinge" damping="0.1" armature="0.01"/><geom pos="0.2 0 0"/>
      <body name="lower" pos="0.3 0 0">
        <joint name="right_hinge" damping="0.2" armature="0.02"/><geom pos="0.2 0 0"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position name="left" joint="left_hinge" kp="10" ctrlrange="-1 1"/>
    <position name="right" joint="right_hinge" kp="5" ctrlrange="-1 1"/>
  </actuator>
</mujoco>"""


class BallAndArm(MujocoTask):
    mjcf = MJCF
    substeps = 20

    def start(self, key):
        return {"qvel": jnp.array([1, 0, 0, 0, 0, 2, 1, -1.0])}

    def observe(self, data):
        return jnp.concatenate([data.qpos, data.qvel])

    def reward(self, data, action):
        return 0.0


def step_episodes(env, episode_count=3):
    def step_once(key):
        state, _ = env.reset(key)
        return state.factors, env.step(state, jnp.full(env.model.nu, 0.5), key)[1].observation

    return jax.device_get(jax.jit(jax.vmap(step_once))(jax.random.split(KEY, episode_count)))


def step_reference(model, env):
    data = mujoco.MjData(model)
    data.qvel, data.ctrl = env.start(KEY)["qvel"], 0.5
    mujoco.mj_step(model, data, env.substeps)
    return np.concatenate([data.qpos, data.qvel])


@pytest.mark.parametrize("engine", ENGINES)
def test_selected_elements_match_mujoco_with_edited_model(engine):
    env = randomise(
        BallAndArm(engine=engine),
        mass={"arm/upper": (2, 3)},
        gain={1: (0.3, 0.6)},
        damping={"left_*": (2, 4)},
        dof_armature=(2, 5),
        geom_size={"ball": (1.25, 1.3)},
    )
    env = randomise(
        env,
        operation="add",
        body_mass={"arm/upper": (0.1, 0.5)},
        body_ipos={"lower": (-0.05, 0.05), ("ball", 0): (0.005, 0.01)},
        dof_frictionloss=(0.1, 0.3),
        gravity=(-2, 2),
    )
    all_factors, observations = step_episodes(env)
    for episode, observation in enumerate(observations):
        factors = {name: values[episode] for name, values in all_factors.items()}
        model = mujoco.MjModel.from_xml_string(MJCF)
        model.body_mass[2] = factors["mass[arm/upper]"][0] + factors["body_mass[arm/upper]"][0]
        model.body_inertia[2] *= factors["mass[arm/upper]"]
        model.actuator_gainprm[1] *= factors["gain[1]"]
        model.actuator_biasprm[1] *= factors["gain[1]"]
        model.dof_damping[6:7] *= factors["damping[left_*]"]
        model.dof_armature[6:] *= factors["dof_armature"]
        model.geom_size[1] *= factors["geom_size[ball]"]
        model.geom_rbound[1] = model.geom_aabb[1, 3:] = model.geom_size[1, 0]
        model.body_ipos[3] += factors["body_ipos[lower]"]
        model.body_ipos[1, :1] += factors["body_ipos[ball][0]"]
        model.dof_frictionloss[6:] = factors["dof_frictionloss"]
        model.opt.gravity += factors["gravity"]
        expected = step_reference(update_constants(model, env), env)
        np.testing.assert_allclose(observation, expected, atol=1e-5 if engine == "native" else 1e-3)
    assert len(np.unique(observations[:, -1])) == 3


def update_constants(model, env):
    """Run `mj_setConst`. Only the native engine lets the softness of constraints follow."""
    mujoco.mj_setConst(model, mujoco.MjData(model))
    for name in () if env.engine == "native" else ("body", "dof", "tendon"):
        setattr(model, f"{name}_invweight0", getattr(env.model, f"{name}_invweight0"))
    return model


FEATURES_MJCF = """
<mujoco>
  <compiler angle="radian"/>
  <option density="2" viscosity="0.1" wind="1 0 0"/>
  <default><geom size="0.05" mass="1" contype="0" conaffinity="0"/><joint axis="0 1 0"/></default>
  <worldbody>
    <body mocap="true" simple="false"><geom name="floor" type="plane" size="0 0 1" conaffinity="1"/>
    </body>
    <body pos="1 0 0.04" simple="false"><freejoint/><geom contype="1"/></body>
    <body pos="0 0 0.04">
      <joint name="a" range="0.05 1" stiffness="1" actuatorfrcrange="-1 1"/>
      <geom name="tip" pos="0.2 0 0"/><site name="s" pos="0 0 0.1"/>
      <body pos="0.3 0 0" gravcomp="0.5">
        <joint name="b" frictionloss="0.1"/><geom pos="0.2 0 0"/><site name="t" pos="0.1 0 0.1"/>
      </body>
    </body>
  </worldbody>
  <contact><pair geom1="floor" geom2="tip"/></contact>
  <tendon>
    <spatial name="rope" range="0 0.39" stiffness="5" frictionloss="0.1" actuatorfrcrange="-1 1">
      <site site="s"/><site site="t"/>
    </spatial>
  </tendon>
  <equality><joint joint1="a" joint2="b" solref="0.2 1"/></equality>
  <actuator>
    <position joint="a" kp="10" ctrlrange="-0.4 0.4" forcerange="-2 2"/>
    <general tendon="rope" dyntype="filter" dynprm="0.02" actrange="-0.3 0.3" ctrlrange="-1 1"/>
  </actuator>
</mujoco>"""


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["native", "mjx", "warp"])
def test_every_variable_field_reaches_the_engine(engine):
    """Each field in turn receives offsets, while the bounds of the others are zero."""

    def step_once(env):
        return env.step(env.reset(KEY)[0], jnp.full(2, 0.5), KEY)[1].observation

    env = type("Features", (BallAndArm,), {"mjcf": FEATURES_MJCF, "substeps": 5})(engine=engine)
    unsupported = ("actuator_armature", "actuator_damping") if engine == "mjx" else ()
    fields = [name for name in model_fields.VARIABLE_FIELDS if name not in unsupported]
    env = randomise(env, operation="add", **dict.fromkeys(fields, (0.005, 0.02)))
    step = jax.jit(step_once)
    errors = {}
    for field in fields:
        bounds = [float(name == field) * 0.01 for name in fields for _ in ("low", "high")]
        actual = step(jax.tree.unflatten(jax.tree.structure(env), bounds))
        model = copy.copy(env._engine.model.mj)
        value = model_fields.get_field_value(env.model, field)
        value[Target(field, is_additive=True).index_samples(env.model) >= 0] += 0.01
        if field in model_fields.UNIT_VECTOR_FIELDS:
            value /= np.linalg.norm(value, axis=1, keepdims=True)
        model_fields.set_field_value(model, field, value)
        if engine == "native" or field != "qpos0":
            update_constants(model, env)
        data = mujoco.MjData(model)
        data.qpos, data.qvel, data.ctrl = env.model.qpos0, env.start(KEY)["qvel"], 0.5
        mujoco.mj_step(model, data, env.substeps)
        errors[field] = abs(actual - np.concatenate([data.qpos, data.qvel])).max()
    if engine == "mjx":  # MJX has the same error on a model that is compiled with these values
        assert errors.pop("dof_frictionloss") < 1e-3
    assert {field: float(error) for field, error in errors.items() if error > 1e-4} == {}


def test_name_records_elements_and_operations():
    env = randomise(make("Hopper-v5"), mass={"torso": (0.5, 2)}, geom_friction={("*", 0): (1, 2)})
    env = randomise(env, operation="add", body_ipos={"torso": (-0.1, -1e-5)}, gravity={2: (0, 1)})
    assert env.name == (
        "Hopper-v5+mass[torso]=0.5..2.0+geom_friction[*][0]=1.0..2.0"
        "+body_ipos[torso]+=-0.1..-1e-05+gravity[2]+=0.0..1.0"
    )
    assert make(env.name) == env


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"armature": (1, 2)}, "did you mean 'dof_armature'"),
        ({"body_invweight0": (1, 2)}, "unknown quantity to randomise"),
        ({"mass": {"lowr": (1, 2)}}, "no body of the model matches 'lowr'; did you mean 'lower'"),
        ({"tendon_damping": (1, 2)}, "no tendon of the model matches '*'; it has none"),
        ({"mass": {}}, "mass must select at least one element"),
        ({"mass": {1.5: (1, 2)}}, "a key of mass must be"),
        ({"body_ipos": {("lower", 3): (1, 2)}}, "the column must be below 3"),
        ({"friction": {"ball": (1, 2)}}, "randomise geom_friction"),
        ({"dof_frictionloss": (1, 2)}, "is zero in the model, so a factor has no effect"),
        ({"body_quat": (1, 2)}, "body_quat is normalised"),
        ({"operation": "add", "mass": (1, 2)}, "such as body_mass instead"),
        ({"operation": "add", "dof_armature": (-0.015, 0)}, "dof_armature must not be negative"),
        ({"operation": "add", "gravity": (1, np.inf)}, "gravity must be a pair"),
        ({"operation": "set", "gravity": (1, 2)}, "unknown operation 'set'"),
    ],
)
def test_invalid_range_is_reported_by_name(arguments, message):
    with pytest.raises(mosopi.InputError, match=re.escape(message)):
        randomise(BallAndArm(), **arguments)


def test_centre_of_mass_of_simple_body_is_rejected_with_remedy():
    env = type("Simple", (BallAndArm,), {"mjcf": MJCF.replace('simple="false"', "")})()
    with pytest.raises(mosopi.InputError, match=r"body_ipos\[ball\] randomised.*simple"):
        randomise(env, operation="add", body_ipos={"ball": (0, 0.01)})


def test_warp_rejects_moving_a_static_geom():
    env = randomise(BallAndArm(engine="warp"), operation="add", geom_pos={"floor": (0, 0.1)})
    with pytest.raises(mosopi.InputError, match="where it is fixed to the world"):
        check_shapes(env)


def test_native_engine_recomputes_constants_only_for_changed_models(monkeypatch):
    calls, set_const = [], mujoco.batch.Batch.set_const
    monkeypatch.setattr(
        mujoco.batch.Batch,
        "set_const",
        lambda batch, ids: (calls.append(list(ids)), set_const(batch, ids)),
    )
    env, keys = randomise(BallAndArm(engine="native"), mass=(0.5, 2)), jax.random.split(KEY, 3)
    step = jax.jit(jax.vmap(lambda key: env.step(env.reset(key)[0], jnp.zeros(2), key)[1].broken))
    for indices in ([0, 1], [0, 1], [0, 2]):
        step(keys[np.array(indices)]).block_until_ready()
    assert calls == [[0, 1], [1]]
