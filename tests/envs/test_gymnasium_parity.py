"""Each built-in task against Gymnasium's, one step from every state of Gymnasium's episodes."""

import inspect
import re
import types

import gymnasium
import jax
import mujoco
import numpy as np
import pytest
import scipy.stats

from mosopi_jax import InputError
from mosopi_jax.envs import list_environments, make, randomise
from mosopi_jax.envs.physics.task import Data, TaskState
from mosopi_jax.envs.tasks.base import get_asset_path
from mosopi_jax.envs.tasks.locomotion import Ant

TASKS = [name for name in list_environments() if name.endswith("-v5")]


def list_task_params(quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in TASKS]


def convert_state(env, data, factors=None):
    """Convert Gymnasium's `MjData` to a `TaskState`."""
    float64_state = np.concatenate(
        [np.ravel(getattr(data, name)) for name in env._model.state_slices]
    )
    rounded = float64_state.astype("float32")
    components = np.stack([rounded, (float64_state - rounded).astype("float32")])[
        : env._engine.float32_component_count
    ]
    before = env.remember(Data(**{name: getattr(data, name) for name in ("qpos", *env.reads)}))
    return TaskState(components, jax.tree.map(np.float32, before), factors or {})


def step_both(env, step_count=1000, x_offset=0.0, edit_model=None, factors=None, **arguments):
    """Run Gymnasium with random actions, step `env` from each state, and return both results."""
    reference = gymnasium.make(env.name.partition("+")[0], **arguments)
    reference.action_space.seed(0)
    if edit_model:
        edit_model(reference.unwrapped.model)
    rows, done = [], True
    for step in range(step_count):
        if done:
            reference.reset(seed=step)
            data = reference.unwrapped.data
            data.qpos[0] += x_offset
            reference.unwrapped.set_state(data.qpos, data.qvel)
        state, action = convert_state(env, data, factors), reference.action_space.sample()
        observation, reward, terminated, truncated, _ = reference.step(action)
        rows.append((state, action, observation, reward, terminated))
        done = terminated or truncated
    state, action, *results = jax.tree.map(lambda *leaves: np.stack(leaves), *rows)
    _, actual = jax.jit(jax.vmap(env.step, (0, 0, None)))(state, action, jax.random.key(0))
    actual = jax.device_get(actual)
    fields = dict(zip(("observation", "reward", "terminated"), results, strict=True))
    return actual, types.SimpleNamespace(state=state, action=action, **fields)


@pytest.mark.parametrize("name", TASKS)
def test_native_step_matches_gymnasium(name):
    actual, expected = step_both(make(name, engine="native"))
    print(name, *(f"{error.max():.0e}" for error in compute_errors(actual, expected)))
    np.testing.assert_allclose(actual.observation, expected.observation, rtol=2e-7, atol=1e-6)
    np.testing.assert_allclose(actual.reward, expected.reward, rtol=1e-6, atol=2e-6)
    np.testing.assert_array_equal(actual.terminated, expected.terminated)
    assert not actual.broken.any()


CHANGED_ARGUMENTS = {
    "frame_skip": 3,
    "main_body": "aux_1",
    "healthy_state_range": (-3.0, 3.0),
    "healthy_angle_range": (-0.05, 0.1),
    "contact_force_range": (0.1, 2.0),
    "contact_cost_range": (0.01, 0.2),
    "impact_cost_range": (0.01, 0.2),
}
CHANGED_HEIGHT_RANGES = {"Ant-v5": (0.5, 0.9), "Humanoid-v5": (1.2, 1.41)}


def get_gymnasium_defaults(name):
    parameters = inspect.signature(type(gymnasium.make(name).unwrapped)).parameters
    ignored_names = ("xml_file", "default_camera_config", "kwargs")
    return {key: value.default for key, value in parameters.items() if key not in ignored_names}


@pytest.mark.filterwarnings("ignore:uph_cost_weight has no effect")
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", list_task_params(quick={"Hopper-v5"}))
def test_every_argument_acts_as_in_gymnasium(name, seed):
    """Every number changes; each flag takes one value under seed 0, and the other under seed 1."""
    generator, arguments = np.random.default_rng(seed), {}
    changed_values = CHANGED_ARGUMENTS | {
        "healthy_z_range": CHANGED_HEIGHT_RANGES.get(name, (1.15, 1.252))
    }
    for index, (key, default) in enumerate(get_gymnasium_defaults(name).items()):
        if isinstance(default, bool):
            arguments[key] = (index + seed) % 2 == 0
        else:
            arguments[key] = changed_values.get(key) or default * generator.uniform(1.5, 3)
    env = make(name, engine="native", **arguments)
    actual, expected = step_both(env, 200, **arguments)
    np.testing.assert_allclose(actual.observation, expected.observation, atol=2e-4, rtol=1e-6)
    np.testing.assert_allclose(actual.reward, expected.reward, rtol=1e-5, atol=5e-5)
    np.testing.assert_array_equal(actual.terminated, expected.terminated)
    if "terminate_when_unhealthy" in arguments:
        assert arguments["terminate_when_unhealthy"] == actual.terminated.any()


def test_reset_noise_scale_of_zero_gives_gymnasium_initial_observation():
    arguments = {"reset_noise_scale": 0, "exclude_current_positions_from_observation": False}
    _, actual = jax.jit(make("Hopper-v5", **arguments).reset)(jax.random.key(0))
    np.testing.assert_allclose(actual, gymnasium.make("Hopper-v5", **arguments).reset()[0])


def test_xml_file_with_an_obstacle_matches_gymnasium(tmp_path):
    platform = '<geom type="box" pos="5 0 0" size="1 1 0.03" conaffinity="1"/></worldbody>'
    path = tmp_path / "platform.xml"
    path.write_text(get_asset_path("hopper.xml").read_text().replace("</worldbody>", platform))
    env = make("Hopper-v5", engine="native", xml_file=str(path))
    actual, expected = step_both(env, 100, x_offset=5.0, xml_file=str(path))
    np.testing.assert_allclose(actual.observation, expected.observation, rtol=2e-7, atol=1e-6)
    np.testing.assert_allclose(actual.reward, expected.reward, atol=2e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ctrl_cost_weight": "high"}, "ctrl_cost_weight must be a number"),
        ({"terminate_when_unhealthy": "no"}, "terminate_when_unhealthy must be True or False"),
        ({"healthy_z_range": 1}, "healthy_z_range must be a pair"),
        ({"healthy_z_range": [2, 1]}, "healthy_z_range[1] must be at least 2"),
        ({"frame_skip": 0}, "frame_skip must be at least 1"),
        ({"main_body": "tail"}, "main_body must be the name or index of a body"),
        ({"xml_file": "absent.xml"}, "cannot compile the MJCF model"),
    ],
)
def test_invalid_argument_is_reported_by_name(arguments, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Ant(**arguments)


def compute_errors(actual, expected):
    """Return each step's largest observation error, over 1 + |expected|, and its reward error."""
    observation_error = abs(actual.observation - expected.observation) / (
        1 + abs(expected.observation)
    )
    return observation_error.max(axis=1), abs(actual.reward - expected.reward)


# Bounds on the median and on the 99th percentile of either error; the docs have the measurements.
MJX_BOUNDS = dict.fromkeys(TASKS, (1e-5, 3e-4)) | {
    "Humanoid-v5": (3e-5, 1e-3),
    "HumanoidStandup-v5": (2e-4, 1e-2),
}
MJX_MAX_ERRORS = {"Humanoid-v5": 1e-2}  # except where rounding activates or deactivates a contact


# Bounds on the median, the 99th percentile and the maximum.
WARP_BOUNDS = dict.fromkeys(TASKS, (1e-5, 3e-4, 3e-3)) | {
    "Humanoid-v5": (3e-5, 1e-3, 1e-2),
    "HumanoidStandup-v5": (2e-4, 1e-2, 0.1),
}


def step_with_margin_offset(env, physics_state, action, margin_offset):
    """Return Gymnasium's next observation, with `margin_offset` added to each geom's margin."""
    task = gymnasium.make(env.name).unwrapped
    task.model.geom_margin += margin_offset
    for name in ("qpos", "qvel", "qacc_warmstart"):
        setattr(task.data, name, physics_state[0, env._model.state_slices[name]])
    return task.step(action)[0]


def assert_outliers_are_at_contact_margins(env, actual, expected, max_error):
    """Each step with an error over `max_error` matches Gymnasium with margins offset by 1e-7.

    A contact's damping force is discontinuous at its margin, and float32 resolves about 1e-7 m.
    """
    (outliers,) = np.nonzero(np.maximum(*compute_errors(actual, expected)) > max_error)
    assert len(outliers) <= 2
    for index in outliers:
        inputs = env, expected.state.physics_state[index], expected.action[index]
        references = np.stack(
            [step_with_margin_offset(*inputs, offset) for offset in (-1e-7, 1e-7)]
        )
        error = (abs(actual.observation[index] - references) / (1 + abs(references))).max(axis=1)
        print(env.name, f"step {index}, margins offset by -1e-7 and 1e-7: {error}")
        assert error.min() < max_error < error.max()


@pytest.mark.parametrize("name", list_task_params(quick={"InvertedPendulum-v5"}))
def test_mjx_step_is_close_to_gymnasium(name):
    env = make(name, engine="mjx")
    actual, expected = step_both(env)
    for error in compute_errors(actual, expected):
        print(name, *(f"{value:.0e}" for value in np.quantile(error, [0.5, 0.99, 1])))
    for error in compute_errors(actual, expected):
        np.testing.assert_array_less(np.quantile(error, [0.5, 0.99]), MJX_BOUNDS[name])
    if name in MJX_MAX_ERRORS:
        assert_outliers_are_at_contact_margins(env, actual, expected, MJX_MAX_ERRORS[name])
    assert np.mean(actual.terminated != expected.terminated) < 0.003
    assert not actual.broken.any()


@pytest.mark.parametrize("name", list_task_params(quick={"Hopper-v5"}))
def test_warp_step_is_close_to_gymnasium(name):
    actual, expected = step_both(make(name, engine="warp"))
    for error in compute_errors(actual, expected):
        print(name, *(f"{value:.0e}" for value in np.quantile(error, [0.5, 0.99, 1])))
        np.testing.assert_array_less(np.quantile(error, [0.5, 0.99, 1]), WARP_BOUNDS[name])
    np.testing.assert_array_equal(actual.terminated, expected.terminated)
    assert not actual.broken.any()


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        ("Hopper-v5", "native"),
        pytest.param("Ant-v5", "native", marks=pytest.mark.slow),
        pytest.param("Hopper-v5", "mjx", marks=pytest.mark.slow),
    ],
)
def test_reward_keeps_its_precision_far_from_the_origin(name, engine):
    # Neighbouring float32 numbers near 10,000 are 0.001 apart: 0.1 of Hopper's reward.
    actual, expected = step_both(make(name, engine=engine), x_offset=1e4)
    np.testing.assert_allclose(actual.reward, expected.reward, atol=1e-4)


def test_native_episode_matches_gymnasium_trajectory():
    """Rounding the state to float32 between steps would diverge far beyond this tolerance."""
    env, reference = make("Ant-v5", engine="native"), gymnasium.make("Ant-v5")
    reference.reset(seed=0)
    state = convert_state(env, reference.unwrapped.data)
    actions = np.random.default_rng(0).uniform(-0.5, 0.5, (100, 8)).astype("float32")
    observations, rewards = zip(*(reference.step(action)[:2] for action in actions), strict=True)
    state, actual = jax.lax.scan(
        lambda state, action: env.step(state, action, jax.random.key(0)), state, actions
    )
    np.testing.assert_allclose(actual.observation, observations, atol=1e-5)
    np.testing.assert_allclose(actual.reward, rewards, atol=1e-5)
    qpos = env.scene.pose(state)["qpos"]
    np.testing.assert_allclose(qpos, reference.unwrapped.data.qpos, atol=1e-5)


@pytest.mark.parametrize(
    "name", list_task_params(quick={"Hopper-v5", "HalfCheetah-v5", "Reacher-v5"})
)
def test_initial_states_and_limits_match_gymnasium(name):
    env, reference = make(name, engine="native"), gymnasium.make(name)
    assert env.episode_length == reference.spec.max_episode_steps
    np.testing.assert_allclose(env.action_space.low, reference.action_space.low)
    np.testing.assert_allclose(env.action_space.high, reference.action_space.high)

    states, actual = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(0), 1000))
    expected = np.stack([reference.reset(seed=seed)[0] for seed in range(1000)])
    for actual_values, expected_values in zip(
        np.round(np.asarray(actual).T, 5), np.float32(expected).T.round(5), strict=True
    ):
        assert scipy.stats.ks_2samp(actual_values, expected_values, method="asymp").pvalue > 1e-6

    initial_state, task = (
        jax.tree.map(lambda leaf: np.asarray(leaf)[0], states),
        reference.unwrapped,
    )
    mujoco.mj_resetData(task.model, task.data)
    task.set_state(
        *(
            initial_state.physics_state[0, env._model.state_slices[field]]
            for field in ("qpos", "qvel")
        )
    )
    np.testing.assert_allclose(actual[0], task._get_obs(), atol=1e-6)
    np.testing.assert_allclose(
        initial_state.before or 0, convert_state(env, task.data).before or 0, atol=1e-7
    )


FACTOR_RANGES = {
    "mass": (0.6, 1.7),
    "friction": (0.3, 0.5),
    "gain": (0.5, 1.5),
    "damping": (0.5, 2.0),
}


@pytest.mark.parametrize(
    ("name", "engine", "bound"),
    [
        ("Humanoid-v5", "native", 1e-4),
        pytest.param("Pusher-v5", "native", 1e-4, marks=pytest.mark.slow),
        pytest.param("Hopper-v5", "mjx", 0.02, marks=pytest.mark.slow),
        ("Hopper-v5", "warp", 0.02),
    ],
)
def test_randomised_task_matches_gymnasium_with_edited_model(name, engine, bound):
    env = randomise(make(name, engine=engine), **FACTOR_RANGES)
    factors = jax.device_get(jax.jit(lambda: env.reset(jax.random.key(1))[0].factors)())

    def edit_model(model):
        model.body_mass *= factors["mass"]
        model.body_inertia *= factors["mass"][:, None]
        model.geom_friction *= factors["friction"]
        model.actuator_gear *= factors["gain"][:, None]
        model.dof_damping *= factors["damping"]
        mujoco.mj_setConst(model, mujoco.MjData(model))

    actual, expected = step_both(env, 200, edit_model=edit_model, factors=factors)
    for error in compute_errors(actual, expected):
        print(env.name, *(f"{value:.0e}" for value in np.quantile(error, [0.5, 0.9, 1])))
        assert np.quantile(error, 0.9) < bound
