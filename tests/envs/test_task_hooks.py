"""The optional members of `MujocoTask`, against loops over plain MuJoCo."""

import re
from typing import ClassVar

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import mosopi_jax as mosopi
from mosopi_jax.envs import MujocoTask, check_shapes, randomise
from mosopi_jax.spaces import Box, Discrete, MultiDiscrete

KEY = jax.random.key(0)
ENGINES = ["native", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mjx", "warp"))]
MJCF = """
<mujoco>
  <option timestep="0.004"/>
  <default><joint axis="0 1 0" damping="0.1"/><geom size="0.05" pos="0.2 0 0" mass="1"/></default>
  <worldbody><body name="upper">
    <joint name="shoulder"/><geom/>
    <body name="lower" pos="0.3 0 0"><joint name="elbow"/><geom/></body>
  </body></worldbody>
  <actuator>
    <motor name="shoulder" joint="shoulder" ctrlrange="-9 9"/>
    <motor name="elbow" joint="elbow" ctrlrange="-9 9"/>
  </actuator>
  <keyframe><key name="raised" qpos="-0.5 0.3" qvel="1 0" ctrl="2 -1"/></keyframe>
</mujoco>"""


class Arm(MujocoTask):
    mjcf = MJCF
    substeps = 4
    initial_keyframe = "raised"

    def observe(self, data):
        return jnp.concatenate([data.qpos, data.qvel])

    def reward(self, data, action):
        return 0.0


def make_variant(base=Arm, **members):
    return type("Variant", (base,), members)


def run_episode(env, actions, key=KEY):
    """Return the initial state, the initial observation and the outcome of each action."""
    state, observation = env.reset(key)
    inputs = actions, jax.random.split(key, len(actions))
    return state, observation, jax.lax.scan(lambda state, x: env.step(state, *x), state, inputs)[1]


def run_episodes(env, actions, episode_count):
    run = jax.jit(jax.vmap(lambda key: run_episode(env, actions, key)))
    return jax.device_get(run(jax.random.split(KEY, episode_count)))


def make_reference(mass_factors=1.0):
    model = mujoco.MjModel.from_xml_string(MJCF)
    model.body_mass *= mass_factors
    model.body_inertia *= np.reshape(mass_factors, (-1, 1))
    data = mujoco.MjData(model)
    mujoco.mj_setConst(model, data)
    mujoco.mj_resetDataKeyframe(model, data, 0)
    mujoco.mj_forward(model, data)
    return model, data


class ServoArm(Arm):
    """One action sets both joints' targets. A random force acts along the lower link's axis."""

    control_substeps = 2
    reads = ("xmat",)
    action_space = Box(-1, 1)
    action_delay = 1
    observation_history = 2

    def init_variables(self, data):
        return jax.random.normal(data.key)

    def update_variables(self, data, action):
        return data.variables + jax.random.normal(data.key)

    def compute_controls(self, data, action):
        return 8 * (action * jnp.array([1, -0.5]) - data.qpos) - 0.3 * data.qvel

    def compute_forces(self, data, action):
        force = 3 * data.variables * data.xmat[2].reshape(3, 3)[:, 0]
        return {
            "xfrc_applied": jnp.zeros((3, 6)).at[2, :3].set(force),
            "qfrc_applied": jnp.array([0.5, 0]),
        }

    def observe(self, data):
        return jnp.append(super().observe(data), data.variables)

    def reward(self, data, action):
        return {"thrust": data.variables, "effort": -(action[0] ** 2)}

    def compute_metrics(self, data, action):
        return {"is_low": data.qpos[0] > -0.4}


@pytest.mark.parametrize("engine", ENGINES)
def test_task_with_every_hook_matches_mujoco_loop(engine):
    env = randomise(ServoArm(engine=engine), mass=(0.5, 2))
    actions = np.random.default_rng(0).uniform(-1, 1, (12, 1)).astype("float32")
    states, first_observations, outcomes = run_episodes(env, actions, 3)
    for episode in range(3):
        model, data = make_reference(states.factors["mass"][episode])
        thrusts = [first_observations[episode, -1], *outcomes.observation[episode, :, -1]]
        frames = [[*data.qpos, *data.qvel, thrusts[0]]]
        for step, target in enumerate([0.0, *actions[:-1, 0]]):
            for _ in range(2):
                data.ctrl = 8 * (target * np.array([1, -0.5]) - data.qpos) - 0.3 * data.qvel
                data.xfrc_applied[2, :3] = 3 * thrusts[step] * data.xmat[2].reshape(3, 3)[:, 0]
                data.qfrc_applied = [0.5, 0]
                mujoco.mj_step(model, data, 2)
            frames.append([*data.qpos, *data.qvel, thrusts[step + 1]])
        frames = np.array(frames)
        np.testing.assert_allclose(first_observations[episode], np.tile(frames[0], 2), atol=1e-6)
        expected = np.hstack([frames[:-1], frames[1:]])
        np.testing.assert_allclose(outcomes.observation[episode], expected, atol=2e-4)
        terms = {"thrust": frames[:-1, -1], "effort": -(actions[:, 0] ** 2)}
        np.testing.assert_allclose(outcomes.reward[episode], sum(terms.values()), atol=1e-6)
        expected_metrics = terms | {"is_low": frames[1:, 0] > -0.4}
        assert outcomes.metrics.keys() == expected_metrics.keys()
        for name, values in expected_metrics.items():
            np.testing.assert_allclose(outcomes.metrics[name][episode], values, atol=1e-6)
    increments = np.diff(outcomes.observation[..., -1])
    assert len(np.unique(increments)) == increments.size
    assert not outcomes.broken.any()


@pytest.mark.slow
def test_sampled_action_delay_holds_keyframe_controls_until_first_action():
    env = make_variant(reads=("ctrl",), observe=lambda self, data: data.ctrl)(action_delay=[0, 2])
    actions = np.arange(8, dtype="float32").reshape(4, 2)
    *_, outcomes = run_episodes(env, actions, 300)
    candidates = [[*[[2, -1]] * delay, *actions[: 4 - delay]] for delay in range(3)]
    counts = [(outcomes.observation == row).all(axis=(1, 2)).sum() for row in candidates]
    assert sum(counts) == 300 and min(counts) > 70


def test_noise_is_independent_and_is_kept_in_history_but_spares_privileged_keys():
    def observe(self, data):
        own_noise = jax.random.normal(data.key, (2,))
        return {"a": jnp.zeros(2), "b": own_noise, "flag": jnp.ones(1, bool), "hint": jnp.zeros(3)}

    task_class = make_variant(observe=observe, privileged=("hint",))
    env = task_class(observation_noise=np.array([1.0, 2.0]), observation_history=2)
    _, first, outcomes = run_episodes(env, np.zeros((2, 2), "float32"), 2000)
    stacks = outcomes.observation
    np.testing.assert_array_equal(stacks["a"][:, 0, :2], first["a"][:, 2:])
    np.testing.assert_array_equal(stacks["a"][:, 1, :2], stacks["a"][:, 0, 2:])
    samples = np.hstack([first["a"][:, 2:], stacks["a"][:, 1], stacks["b"][:, 1, 2:]])
    np.testing.assert_allclose(samples.var(axis=0), [1, 4, 1, 4, 1, 4, 2, 5], rtol=0.12)
    assert abs(np.corrcoef(samples.T) - np.eye(8)).max() < 0.1
    assert stacks["hint"].shape == (2000, 2, 3) and not stacks["hint"].any()
    assert stacks["flag"].shape == (2000, 2, 2) and stacks["flag"].all()


def test_history_and_delay_accept_nested_observations_masks_and_factored_actions():
    observation = {"imu": {"gyro": jnp.zeros(3), "tick": 1}, "action_mask": jnp.ones(5)}
    task_class = make_variant(
        observe=lambda self, data: observation,
        action_space=MultiDiscrete([2, 3]),
        compute_controls=lambda self, data, action: jnp.array([-1.0, 0, 1])[action],
    )
    env = task_class(observation_noise=0.1, observation_history=2, action_delay=1)
    check_shapes(env)
    shapes = jax.tree.map(lambda space: space.shape, env.observation_space)
    assert shapes == {"imu": {"gyro": (6,), "tick": (2,)}, "action_mask": (5,)}


def test_discrete_action_drives_model_without_actuators():
    mjcf = """<mujoco><option gravity="0 0 0"/><worldbody><body>
        <joint type="slide"/><geom size="0.1" mass="2"/></body></worldbody></mujoco>"""
    env = make_variant(
        mjcf=mjcf,
        initial_keyframe=None,
        action_space=Discrete(3),
        compute_forces=lambda self, data, action: {
            "qfrc_applied": jnp.array([[0], [5], [-1]])[action]
        },
    )(action_delay=1)
    *_, outcomes = run_episodes(env, np.array([1, 2, 0]), 1)
    np.testing.assert_allclose(outcomes.observation[0, :, 1], [0, 0.02, 0.016], atol=1e-7)


class LevelledArm(Arm):
    """The level sets the initial angle, and rises by the steps of each episode."""

    reads = ("xpos",)

    def init_curriculum(self):
        return {"level": 0, "last_height": 0.0}

    def update_curriculum(self, data):
        return {"level": data.curriculum["level"] + data.variables, "last_height": data.xpos[2, 2]}

    def start(self, key, curriculum):
        return {"qpos": jnp.array([0.1 * curriculum["level"], self.progress])}

    def init_variables(self, data):
        return 0

    def update_variables(self, data, action):
        return data.variables + 1

    def compute_metrics(self, data, action):
        return {"level": data.curriculum["level"], "height": data.xpos[2, 2]}


def test_curriculum_outlasts_episodes_and_variables_do_not():
    def run_two_steps(state):
        for _ in range(2):
            state, outcome = env.step(state, jnp.zeros(2), KEY)
        return *env.reset_from(state, KEY), outcome

    env, run = LevelledArm().replace_progress(0.25), jax.jit(run_two_steps)
    assert env.keeps_state and not Arm().keeps_state
    state, _ = jax.jit(lambda: env.reset(KEY))()
    for level in (2, 4):
        state, observation, outcome = run(state)
        np.testing.assert_allclose(observation[:2], [0.1 * level, 0.25])
        assert state.curriculum["last_height"] == outcome.metrics["height"] != 0


@pytest.mark.slow
def test_training_logs_curriculum_and_evaluation_starts_from_initial_one(tmp_path):
    env = LevelledArm(episode_length=4)
    algo = mosopi.configure(mosopi.presets.ppo(env), {"num_envs": 4, "rollout_length": 4})
    mosopi.sweep(algo, env, steps=48, eval_every=16, out=tmp_path, progress=False)
    rows = mosopi.load_metrics(tmp_path)
    assert [row["env/level"] for row in rows] == [0, 16, 32]
    assert rows[-1]["eval/level"] == 0


def test_class_attribute_replaces_default_of_argument():
    class AnnotatedArm(Arm):
        observation_history: int = 3
        action_delay: ClassVar[int] = 2

    class PropertyArm(AnnotatedArm):
        observation_history = property(lambda self: 4)

    class CustomInitArm(AnnotatedArm):
        def __init__(self):
            pass

    envs = AnnotatedArm(), AnnotatedArm(observation_history=2), PropertyArm(), CustomInitArm()
    assert [env.observation_space.shape for env in envs] == [(12,), (8,), (16,), (12,)]
    assert [env.action_delay for env in envs] == [2] * 4
    assert not jax.tree.leaves(envs)


@pytest.mark.parametrize("convert", [lambda spec: spec, mujoco.MjSpec.compile])
def test_model_object_is_copied_at_construction(convert):
    source = convert(mujoco.MjSpec.from_string(MJCF))
    task_class = make_variant(mjcf=source)
    env = task_class()
    assert env == task_class()
    (source.option if isinstance(source, mujoco.MjSpec) else source.opt).timestep = 0.001
    assert (env.dt, task_class().dt) == (0.016, 0.004)
    assert env.model.body("lower").pos[0] == 0.3
    check_shapes(env)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (
            {"mjcf": MJCF.replace('"elbow" ctrlrange="-9 9"', '"elbow"')},
            'no ctrlrange, which bounds their actions: elbow; add ctrlrange="LOW HIGH"',
        ),
        ({"initial_keyframe": "home"}, "the model has ['raised', 0]; got 'home'"),
        ({"control_substeps": 3}, "control_substeps must divide substeps (4); got 3"),
        ({"action_delay": 0.02}, "action_delay must be an integer; got 0.02"),
        ({"action_delay": (2, 1)}, "action_delay must be at least 2"),
        ({"observation_history": 0}, "observation_history must be at least 1"),
        ({"observation_noise": -1}, "observation_noise must be at least 0"),
        ({"observation_noise": [1, 2]}, "an observation of shape (4,); got 2 numbers"),
        ({"observation_noise": {"gyro": 1}}, "['gyro'], but the observation is not a dictionary"),
        ({"compute_controls": lambda *_: jnp.ones(3)}, "ctrl of shape (3,); expected (2,)"),
        ({"compute_forces": lambda *_: {"qvel": jnp.ones(2)}}, "compute_forces returns 'qvel'"),
        ({"reward": lambda *_: {"a": jnp.ones(2)}}, "a scalar as 'a'; got shape (2,)"),
        ({"compute_metrics": lambda *_: 1.0}, "compute_metrics must return a dictionary"),
        (dict.fromkeys(("reward", "compute_metrics"), lambda *_: {"a": 1}), "both return ['a']"),
        ({"init_variables": lambda self, data: data.variables}, "no 'variables' at this point"),
    ],
)
def test_invalid_member_is_reported_by_name(members, message):
    with pytest.raises(mosopi.InputError, match=re.escape(message)):
        check_shapes(make_variant(**members)())
