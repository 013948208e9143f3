"""Each adapted environment against the original, called directly with its full state."""

import functools
import re
import struct
import sys

import chex
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from brax import envs as brax
from brax.envs.inverted_pendulum import InvertedPendulum
from brax.envs.wrappers import training

from mosopi_jax.envs import adapt, check_shapes, make
from mosopi_jax.envs.adapters import brax_api, import_adapter
from mosopi_jax.errors import InputError
from mosopi_jax.numerics import trace_cache
from mosopi_jax.spaces import Box, Discrete, Tensor

KEY = jax.random.key(0)
pytestmark = pytest.mark.filterwarnings("ignore:Brax System")


def run_actions(env, actions):
    def step(state, action):
        return env.step(state, action, KEY)

    return jax.jit(lambda: jax.lax.scan(step, env.reset(KEY)[0], actions)[1])()


def assert_matches_original(env, original, step_count=20, tolerance=1e-4):
    """Compare an adapted Brax or Playground environment with the original, on random actions."""

    def step(state, action):
        state = original.step(state, action)
        return state, (state.obs, state.reward, state.metrics, state.done != 0)

    actions = (
        np.random.default_rng(0)
        .uniform(-1, 1, (step_count, original.action_size))
        .astype("float32")
    )
    _, expected = jax.jit(
        lambda: jax.lax.scan(step, original.reset(jax.random.PRNGKey(0)), actions)
    )()
    actual = run_actions(env, actions)
    actual_values = actual.observation, actual.reward, actual.metrics
    chex.assert_trees_all_close(actual_values, expected[:3], atol=tolerance)
    np.testing.assert_array_equal(actual.terminated, expected[3])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["generalized", "mjx", "positional", "spring"])
def test_brax_task_matches_original(backend):
    original = brax.get_environment("inverted_pendulum", backend=backend)
    if backend != "mjx":
        original.sys = original.sys.replace(mj_model=None)
    assert_matches_original(make(f"brax:inverted_pendulum:{backend}"), original)


class AccumulatorEnv(brax.Env):
    """Observes a sum in `info` that starts as an integer, and terminates when it exceeds 5.2."""

    action_size, observation_size, backend = 1, 1, "none"

    def reset(self, rng):
        info = {"sum": 0, "pending": jnp.zeros(()), "unused": jnp.ones(99), "empty": jnp.ones(0)}
        noise = jax.random.uniform(rng, (1,))
        observation = {"state": noise, "privileged_state": jnp.zeros(1)}
        return brax.State(None, observation, jnp.zeros(()), jnp.zeros(()), {}, info)

    def step(self, state, action):
        total = state.info["sum"] + state.info["pending"]  # an action is added one step later
        info = state.info | {"sum": total, "pending": action[0]}
        observation = state.obs | {"privileged_state": total[None]}
        done = jnp.float32(total > 5.2)
        return state.replace(obs=observation, reward=jnp.ones(()), done=done, info=info)


class DoubleRewardWrapper(brax.Wrapper):
    def step(self, state, action):
        state = self.env.step(state, action)
        return state.replace(reward=2 * state.reward)


def test_adapt_prunes_state_to_leaves_that_later_steps_read():
    env = adapt(AccumulatorEnv())
    outcomes = run_actions(env, jnp.full((12, 1), 0.5))
    np.testing.assert_array_equal(outcomes.observation["privileged_state"][:, 0], np.arange(12) / 2)
    np.testing.assert_array_equal(outcomes.terminated, np.arange(12) == 11)
    assert sum(leaf.size for leaf in env.reset(KEY)[0]) == 3
    assert env.privileged == ("privileged_state",)


def test_adapt_removes_training_wrappers_and_keeps_custom_wrappers():
    env = adapt(DoubleRewardWrapper(training.wrap(AccumulatorEnv(), episode_length=3)))
    assert env.episode_length == 3
    outcomes = run_actions(env, jnp.ones((5, 1)))
    np.testing.assert_array_equal(outcomes.observation["privileged_state"][:, 0], np.arange(5))
    np.testing.assert_array_equal(outcomes.reward, 2)
    assert not outcomes.terminated.any()


def test_adapt_keeps_action_repeat():
    class StableDtypeEnv(AccumulatorEnv):
        def reset(self, rng):
            return self.step(super().reset(rng), jnp.zeros(1))

    env = adapt(training.EpisodeWrapper(StableDtypeEnv(), episode_length=10, action_repeat=2))
    assert env.episode_length == 5
    outcomes = run_actions(env, jnp.ones((3, 1)))
    np.testing.assert_array_equal(outcomes.observation["privileged_state"][:, 0], [1, 3, 5])
    np.testing.assert_array_equal(outcomes.reward, 2)


class CurriculumEnv(AccumulatorEnv):
    """Sums its actions in three entries of `info`, of which one is read only by a metric."""

    def __init__(self, persistent_key="AutoResetWrapper_preserve_info"):
        self.keys = "A_metric_input", persistent_key, "episode_sum"

    def reset(self, rng):
        zero = jnp.zeros(())
        metrics = {"sum": zero, "constant": 1.0, "nested": {"flag": False}, "vector": jnp.ones(2)}
        return brax.State(None, jnp.zeros(2), zero, zero, metrics, dict.fromkeys(self.keys, zero))

    def step(self, state, action):
        sums = [state.info[key] + action[0] for key in self.keys]
        metrics = state.metrics | {"sum": sums[0], "nested": {"flag": sums[0] == 1}}
        info = state.info | dict(zip(self.keys, sums, strict=True))
        return brax.State(None, jnp.stack(sums[1:]), jnp.zeros(()), jnp.zeros(()), metrics, info)


@pytest.mark.parametrize(
    ("action_repeat", "expected"),
    [
        (1, {"sum": [1, 2], "constant": [1, 1], "nested/flag": [1, 0]}),
        (3, {"sum": [1 + 2 + 3, 4 + 5 + 6], "constant": [3, 3], "nested/flag": [1, 0]}),
    ],
)
def test_scalar_metrics_are_summed_over_action_repeats(action_repeat, expected):
    env = adapt(training.EpisodeWrapper(CurriculumEnv(), 100, action_repeat))
    metrics = run_actions(env, jnp.ones((2, 1))).metrics
    assert {name: values.tolist() for name, values in metrics.items()} == expected


def test_leaves_that_only_metrics_read_follow_the_other_leaves():
    env = adapt(CurriculumEnv())
    _, outcome = env.step(tuple(jnp.arange(4.0)), jnp.zeros(1), KEY)
    assert outcome.observation.tolist() == [0, 1]
    assert {float(outcome.metrics[name]) for name in ("constant", "sum")} == {2, 3}


@pytest.mark.parametrize(
    ("key", "is_kept"),
    [("AutoResetWrapper_preserve_info", True), ("curriculum_id", True), ("timer", False)],
)
def test_reset_from_keeps_only_persistent_info(key, is_kept):
    env, action = adapt(CurriculumEnv(key)), jnp.ones(1)
    state, _ = env.step(env.reset(KEY)[0], action, KEY)
    _, outcome = env.step(env.reset_from(state, KEY)[0], action, KEY)
    assert env.keeps_state == is_kept
    assert outcome.observation.tolist() == [1 + is_kept, 1]


@pytest.mark.parametrize(("key", "expected"), [("curriculum_id", {0}), ("timer", set())])
def test_stored_trace_provides_persistent_indices(key, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(trace_cache, "directory", tmp_path)
    brax_api.build_dynamics(CurriculumEnv(key), None, lambda: (key,))
    monkeypatch.setattr(CurriculumEnv, "reset", lambda *_: pytest.fail("traced again"))
    dynamics, _ = brax_api.build_dynamics(CurriculumEnv(key), None, lambda: (key,))
    assert dynamics.persistent_indices == expected


def batch_field(model, name, values):
    """A domain randomiser in upstream's form."""
    in_axes = jax.tree.map(lambda _: None, model).tree_replace({name: 0})
    return model.tree_replace({name: values}), in_axes


@pytest.mark.slow
def test_brax_randomiser_gives_each_episode_one_of_its_models():
    class FixedStartPendulum(InvertedPendulum):
        def reset(self, rng):
            return super().reset(jax.random.PRNGKey(0))

    original = FixedStartPendulum(backend="spring")
    gears = original.sys.actuator.gear * jnp.array([[0.5], [1.0], [2.0]])
    randomiser = functools.partial(batch_field, name="actuator.gear", values=gears)
    wrapped = training.wrap(original, randomization_fn=randomiser)
    env, action = adapt(wrapped), jnp.full(1, 0.1)

    def run_episode(key):
        step = lambda state, _: env.step(state, action, key)  # noqa: E731
        return jax.lax.scan(step, env.reset(key)[0], length=2)[1].observation[-1]

    actual = jax.jit(jax.vmap(run_episode))(jax.random.split(KEY, 32))
    original.sys = original.sys.replace(mj_model=None)  # Brax's validation fails
    upstream = training.wrap(original, randomization_fn=randomiser)
    state, step = jax.jit(upstream.reset)(jnp.zeros((3, 2), "uint32")), jax.jit(upstream.step)
    expected = step(step(state, jnp.tile(action, (3, 1))), jnp.tile(action, (3, 1))).obs
    is_match = abs(actual[:, None] - expected).max(axis=-1) < 1e-4
    assert (is_match.sum(axis=1) == 1).all()
    assert is_match.any(axis=0).all()


@pytest.mark.parametrize(
    "engine", ["native", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mjx", "warp"))]
)
def test_playground_randomiser_matches_mujoco_with_one_of_its_models(engine):
    playground = pytest.importorskip("mujoco_playground")
    original = playground.registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    original._reset_balance = lambda _: jnp.zeros(2)
    masses = original.mjx_model.body_mass * jnp.array([[0.5], [1.0], [2.0]])
    wrapped = playground.wrapper.wrap_for_brax_training(
        original, randomization_fn=functools.partial(batch_field, name="body_mass", values=masses)
    )
    env = import_adapter("playground").wrap_env(wrapped, engine)

    def compute_velocity_change(key):
        state, observation = env.reset(key)
        return env.step(state, jnp.ones(1), key)[1].observation[-2] - observation[-2]

    actual = jax.jit(jax.vmap(compute_velocity_change))(jax.random.split(KEY, 16))
    expected, model = [], original.mj_model.__copy__()
    for model.body_mass in masses:
        data = mujoco.MjData(model)
        data.ctrl = 1
        mujoco.mj_step(model, data)
        expected.append(data.qvel[0])
    is_match = np.isclose(actual[:, None], expected, rtol=1e-2)
    assert is_match.any(axis=1).all()
    assert is_match.any(axis=0).all()


def test_playground_task_may_use_removed_clip_keywords():
    registry = pytest.importorskip("mujoco_playground").registry
    original, clip = registry.load("CartpoleBalance", config_overrides={"impl": "jax"}), jnp.clip
    original._get_obs = lambda *_: jnp.clip(jnp.arange(4.0), a_min=1, a_max=2)
    env = import_adapter("playground").wrap_env(original, "native")
    assert env.reset(KEY)[1].tolist() == [1, 1, 2, 2]
    assert jnp.clip is clip


def test_adapt_reports_changing_state_structure():
    class ChangingStructureEnv(AccumulatorEnv):
        def step(self, state, action):
            return state.replace(metrics={"speed": action})

    with pytest.raises(InputError, match=re.escape("step returns state.metrics['speed']")):
        adapt(ChangingStructureEnv())


@pytest.mark.slow
def test_playground_task_matches_original():
    registry = pytest.importorskip("mujoco_playground").registry
    original = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    assert_matches_original(make("playground:CartpoleBalance"), original)
    assert adapt(original).episode_length == 1000


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        ("CartpoleBalance", "native"),
        *(
            pytest.param(name, engine, marks=pytest.mark.slow)
            for name in ("CheetahRun", "WalkerWalk", "ReacherEasy")
            for engine in ("native", "warp")
        ),
    ],
)
def test_playground_task_on_other_engine_matches_original_on_mjx(name, engine):
    registry = pytest.importorskip("mujoco_playground").registry
    original = registry.load(name, config_overrides={"impl": "jax"})
    assert_matches_original(
        make(f"playground:{name}", engine=engine), original, step_count=5, tolerance=5e-3
    )


def test_playground_engine_defaults_to_configured_impl():
    registry = pytest.importorskip("mujoco_playground").registry
    env = adapt(registry.load("CartpoleBalance"))
    assert (env.engine, env.to_host().engine) == ("warp", "native")
    with pytest.raises(InputError, match=re.escape('config_overrides={"impl": "jax"}')):
        env.replace_engine("mjx")


def test_native_engine_rejects_mjx_only_playground_features():
    pytest.importorskip("mujoco_playground")
    playground = import_adapter("playground")
    original = playground.registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    model, get_observation = original.mjx_model, original._get_obs
    original._mjx_model = model.tree_replace({"opt.timestep": 2 * model.opt.timestep})
    with pytest.raises(InputError, match=r"its mjx_model differs in opt\.timestep"):
        playground.wrap_env(original, "native")
    original._mjx_model = model
    original._get_obs = lambda data, info: get_observation(data, info) + data._impl.cfrc_ext.sum()
    with pytest.raises(InputError, match="cfrc_ext is private to MJX"):
        playground.wrap_env(original, "native")


def test_playground_observation_is_nan_after_simulation_failure():
    pytest.importorskip("mujoco_playground")
    env = make("playground:CartpoleBalance", engine="native")
    assert np.isnan(run_actions(env, jnp.full((1, 1), jnp.nan)).observation).all()


@pytest.fixture
def menagerie_directory(tmp_path, monkeypatch):
    """The directory in which Playground looks for robot models. It does not exist yet."""
    mjx_env = pytest.importorskip("mujoco_playground._src.mjx_env")
    monkeypatch.setattr(mjx_env, "MENAGERIE_PATH", mjx_env.MENAGERIE_PATH)  # restored afterwards
    monkeypatch.setattr(
        mjx_env, "_clone_with_progress", lambda *_: pytest.fail("unexpected download")
    )
    monkeypatch.setenv("MENAGERIE_ROOT", str(tmp_path / "menagerie"))
    return tmp_path / "menagerie"


def test_make_reports_missing_robot_models(menagerie_directory):
    with pytest.raises(InputError, match="set MENAGERIE_ROOT"):
        make("playground:G1JoystickFlatTerrain")
    (menagerie_directory / "unitree_g1").mkdir(parents=True)
    with pytest.raises(
        InputError, match=f"from the robot models in {re.escape(str(menagerie_directory))}"
    ):
        make("playground:G1JoystickFlatTerrain")


@pytest.fixture
def go1_meshes(menagerie_directory):
    """Go1's tasks use only Menagerie's meshes, and only for rendering, so tetrahedra suffice."""
    corners = 0.01 * np.vstack([np.zeros(3), np.eye(3)])
    faces = [(0, 2, 1), (0, 1, 3), (0, 3, 2), (1, 2, 3)]
    stl = struct.pack("<80xI", 4) + b"".join(
        struct.pack("<12x9f2x", *corners[list(face)].ravel()) for face in faces
    )
    (meshes := menagerie_directory / "unitree_go1" / "assets").mkdir(parents=True)
    for part in ("trunk", "hip", "thigh", "thigh_mirror", "calf"):
        (meshes / f"{part}.stl").write_bytes(stl)


@pytest.mark.slow
@pytest.mark.usefixtures("go1_meshes")
@pytest.mark.parametrize("engine", ["native", "warp"])
def test_registered_randomiser_varies_robot_within_its_ranges(engine):
    env = make("playground:Go1JoystickFlatTerrain", engine=engine, randomise=True)

    def run_step(key):
        state, outcome = env.step(env.reset(key)[0], jnp.zeros(12), key)
        full_state = env.dynamics.expand_state(state)
        return full_state.info["randomised_model_fields"], full_state.data.qpos, outcome

    fields, qpos, outcome = jax.jit(jax.vmap(run_step))(jax.random.split(KEY, 8))
    floor_friction = np.asarray(fields[".geom_friction"][:, 0, 0])
    assert len(set(floor_friction)) == 8
    assert 0.4 <= floor_friction.min() < floor_friction.max() <= 1
    assert np.ptp(fields[".body_mass"][:, 1]) > 0.5
    chex.assert_tree_all_finite((qpos, outcome))
    assert "reward/tracking_lin_vel" in outcome.metrics


@pytest.mark.slow
@pytest.mark.usefixtures("go1_meshes")
def test_playground_robot_matches_original_and_has_privileged_observation():
    env = make("playground:Go1JoystickFlatTerrain")
    check_shapes(env)
    assert env.observation_space == {"state": Tensor((48,)), "privileged_state": Tensor((123,))}
    assert env.privileged == ("privileged_state",)
    registry = sys.modules["mujoco_playground"].registry
    original = registry.load("Go1JoystickFlatTerrain", config_overrides={"impl": "jax"})
    assert_matches_original(env, original, step_count=5, tolerance=1e-2)

    # Its solver stops after one iteration, so the reference is Playground's own use of Warp.
    original = registry.load("Go1JoystickFlatTerrain", config_overrides={"naconmax": 64})
    masks = ("sensor_plain_types", "sensor_maybe_plain_types")  # as Python ints they overflow int32
    widened = {f"_impl.{mask}": np.int64(getattr(original.mjx_model._impl, mask)) for mask in masks}
    original._mjx_model = original.mjx_model.tree_replace(widened)
    assert_matches_original(env.replace_engine("warp"), original, step_count=5, tolerance=1e-2)


@pytest.mark.parametrize(
    ("name", "action_space", "observation_space"),
    [
        ("Pendulum-v1", Box(-2, 2), Tensor((3,))),
        ("Breakout-MinAtar", Discrete(3), Tensor((10, 10, 4), "bool")),
        pytest.param("FrozenLake-misc", Discrete(4), Discrete(16), marks=pytest.mark.slow),
    ],
)
def test_gymnax_task_matches_original_without_auto_reset(name, action_space, observation_space):
    original, params = pytest.importorskip("gymnax").make(name)
    env = make(f"gymnax:{name}")
    assert (env.action_space, env.observation_space) == (action_space, observation_space)
    assert env.episode_length == params.max_steps_in_episode

    def step(state, action):
        observation, state, reward, terminated, _ = original.step_env(KEY, state, action, params)
        return state, (observation, reward, terminated)

    actions = jnp.ones((env.episode_length + 1, *action_space.shape), action_space.dtype)
    _, expected = jax.jit(lambda: jax.lax.scan(step, original.reset_env(KEY, params)[1], actions))()
    actual = run_actions(env, actions)
    for actual_values, expected_values in zip(
        (actual.observation, actual.reward, actual.terminated), expected, strict=True
    ):
        np.testing.assert_allclose(
            np.float32(actual_values), np.float32(expected_values), atol=1e-5
        )


def test_gymnax_pair_keeps_its_parameters():
    original, params = pytest.importorskip("gymnax").make("Pendulum-v1")
    env = adapt((original, params.replace(max_steps_in_episode=7, max_torque=0.5)))
    assert (env.episode_length, env.action_space) == (7, Box(-0.5, 0.5))


@pytest.mark.parametrize(
    ("suite", "package"), [("gymnax", "gymnax"), ("playground", "mujoco_playground")]
)
def test_make_reports_install_command_when_extra_is_missing(suite, package, monkeypatch):
    monkeypatch.delitem(sys.modules, f"mosopi_jax.envs.adapters.{suite}", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=re.escape(f'pip install ".[{suite}]"')):
        make(f"{suite}:anything")


@pytest.mark.parametrize("action_repeat", [1, 3])
def test_brax_task_reads_the_step_count_of_its_episode_wrapper(action_repeat):
    class StepCountEnv(AccumulatorEnv):
        def reset(self, rng):
            return brax.State(None, jnp.zeros(1), jnp.zeros(()), jnp.zeros(()), {}, {})

        def step(self, state, action):
            return state.replace(obs=state.info["steps"][None])

    original = training.EpisodeWrapper(StepCountEnv(), 100, action_repeat)
    assert_matches_original(adapt(original), original, step_count=4)
    assert run_actions(adapt(StepCountEnv()), jnp.zeros((4, 1))).observation[-1] == 3


def test_gymnax_task_keeps_its_own_truncation():
    original, params = pytest.importorskip("gymnax").make("Pendulum-v1")

    class ShortPendulum(type(original)):
        def is_truncated(self, state, params):
            return state.time >= 3

    outcomes = run_actions(adapt((ShortPendulum(), params)), jnp.zeros((3, 1)))
    np.testing.assert_array_equal(outcomes.truncated, [False, False, True])
