"""The warp engine on Warp's CPU backend, against native MuJoCo."""

import shutil

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import read_checkpoint, read_metrics, start_process, wait_for_exit
from mujoco.batch import DATA_FIELDS
from probes import assert_trees_close, get_small_overrides, make_small_algorithm

import mosopi_jax as mosopi
from mosopi_jax.envs.physics.engines import warp_worlds
from mosopi_jax.envs.physics.engines.base import choose_engine, make_physics_state
from mosopi_jax.envs.physics.engines.native import NativeEngine
from mosopi_jax.envs.physics.engines.warp import WarpEngine
from mosopi_jax.envs.physics.model import INPUT_FIELDS, UNCOMPUTED_FIELDS, load_model

KEY = jax.random.key(0)
RANDOMISED_ENV = "Hopper-v5+mass=0.5..2+friction=0.5..1.5"


def test_step_uses_each_worlds_model_under_nested_vmap():
    env = mosopi.make("Hopper-v5+mass=0.5..2", engine="warp")
    run_states, _ = jax.vmap(env.reset)(jax.random.split(KEY, 2))
    actions = jax.random.uniform(KEY, (3, 3), minval=-1)
    # The model varies along the outer axis only, and the action along the inner one only.
    step = jax.jit(lambda state, action: env.step(state, action, KEY)[1].observation)
    batched = jax.vmap(jax.vmap(step, (None, 0)), (0, None))(run_states, actions)
    for run, index in np.ndindex(2, 3):
        unbatched = step(jax.tree.map(lambda leaf: leaf[run], run_states), actions[index])  # noqa: B023
        np.testing.assert_allclose(batched[run, index], unbatched, atol=1e-6)
    assert abs(batched[0, :, 5:] - batched[1, :, 5:]).max() > 0.01


def simulate_contacts(engine):
    """Step a Hopper that penetrates the floor, so that all its geoms are in contact."""
    qpos = jnp.array([0, 0.03, 1.5, 0, 0, 0])
    physics_state = make_physics_state(engine, engine.model.pack_state({"qpos": qpos}))
    step = jax.vmap(lambda control: engine.simulate(2, physics_state, {"ctrl": control}, {}))
    physics_states, _, failed = step(jnp.zeros((2, 3)))
    return engine.model.unpack_state(physics_states[0, 0])["qvel"], failed


@pytest.mark.parametrize("capacity", [(1, 64), (16, 4)], ids=["contacts", "rows"])
def test_step_matches_native_after_buffers_overflow(capacity, monkeypatch):
    model = mosopi.make("Hopper-v5", engine="warp")._engine.model
    monkeypatch.setattr(
        warp_worlds.BufferCapacity, "estimate", lambda _: warp_worlds.BufferCapacity(*capacity)
    )
    velocity, failed = simulate_contacts(WarpEngine(model, ()))
    np.testing.assert_allclose(velocity, simulate_contacts(NativeEngine(model, ()))[0], atol=1e-3)
    assert not failed.any()

    monkeypatch.setattr(warp_worlds, "_MAX_RESIZE_COUNT", 0)
    wrong_velocity, failed = simulate_contacts(WarpEngine(model, ()))
    assert abs(wrong_velocity - velocity).max() > 0.01
    assert failed.all()


def test_simulation_failure_is_flagged_without_affecting_later_steps(capfd):
    env, keys = mosopi.make("Hopper-v5", engine="warp"), jax.random.split(KEY, 3)
    states, _ = jax.vmap(env.reset)(keys)
    step, actions = jax.jit(jax.vmap(env.step)), np.zeros((3, 3), "float32")
    expected = jax.block_until_ready(step(states, actions, keys))
    capfd.readouterr()

    physics_state, bad_actions = np.array(states.physics_state), actions.copy()
    physics_state[1, 0, env._model.state_slices["qvel"]], bad_actions[0] = 1e9, np.nan
    _, outcome = step(
        eqx.tree_at(lambda state: state.physics_state, states, physics_state), bad_actions, keys
    )
    np.testing.assert_array_equal(outcome.broken, [True, True, False])
    np.testing.assert_array_equal(outcome.observation[2], expected[1].observation[2])
    chex.assert_trees_all_equal(step(states, actions, keys), expected)
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_sweep_resumes_exactly_with_randomisation(tmp_path):
    env = mosopi.make(RANDOMISED_ENV, engine="warp", episode_length=20)
    options = {"seeds": 2, "horizon": 256, "eval_episodes": 2, "progress": False}
    algo = make_small_algorithm("ppo", env, stagger=True)
    mosopi.sweep(algo, env, steps=256, out=tmp_path / "uninterrupted", **options)
    mosopi.sweep(algo, env, steps=128, out=tmp_path / "resumed", **options)
    mosopi.resume(tmp_path / "resumed", steps=256, progress=False)
    assert read_metrics(tmp_path / "resumed") == read_metrics(tmp_path / "uninterrupted")
    assert_trees_close(
        read_checkpoint(tmp_path / "resumed"), read_checkpoint(tmp_path / "uninterrupted")
    )
    assert not any(row["blow_ups"] for row in read_metrics(tmp_path / "resumed"))


@pytest.mark.slow
@pytest.mark.parametrize("seed_count", [1, 4])
def test_two_devices_match_one_and_resume_its_checkpoint(seed_count, tmp_path):
    flags = [f"--{path}={value}" for path, value in get_small_overrides("ppo").items()]
    argv = [
        "train",
        "ppo",
        "--env",
        RANDOMISED_ENV,
        "--engine",
        "warp",
        "--seeds",
        seed_count,
        *flags,
    ]
    argv += ["--episode-length", 20, "--horizon", 128]
    wait_for_exit(start_process(*argv, "--steps", 128, "--out", tmp_path / "one"))
    wait_for_exit(start_process(*argv, "--steps", 64, "--out", tmp_path / "two", devices=2))
    shutil.copytree(tmp_path / "two", tmp_path / "moved")
    wait_for_exit(start_process("resume", tmp_path / "two", "--steps", 128, devices=2))
    wait_for_exit(start_process("resume", tmp_path / "moved", "--steps", 128))
    for name in ("two", "moved"):
        for row, expected in zip(
            read_metrics(tmp_path / name), read_metrics(tmp_path / "one"), strict=True
        ):
            assert row == pytest.approx(expected, rel=0.02, abs=0.01)


MULTI_FEATURE_MJCF = """
<mujoco>
  <option><flag energy="enable"/></option>
  <size nuserdata="2"/>
  <worldbody>
    <geom type="plane" size="1 1 1"/><light pos="0 0 1"/><camera pos="1 0 1"/>
    <body name="marker" mocap="true" pos="0.5 0 0.4"><site name="marker" euler="10 20 30"/></body>
    <body pos="0 0 0.09"><freejoint/><geom size="0.1"/><site name="ball"/></body>
    <body pos="0.5 0 0.5">
      <joint name="a" axis="0 1 0" damping="0.1" stiffness="1"/>
      <geom type="capsule" size="0.02" fromto="0 0 0 0.2 0 0"/>
      <body name="tip" pos="0.2 0 0">
        <joint name="b" axis="0 0 1"/><geom size="0.03" pos="0.1 0 0"/><site name="tip"/>
      </body>
    </body>
  </worldbody>
  <equality><joint joint1="a" joint2="b" active="false"/></equality>
  <tendon><spatial stiffness="1"><site site="marker"/><site site="tip"/></spatial></tendon>
  <actuator><general joint="a" dyntype="filter" dynprm="0.1" ctrlrange="-1 1"/></actuator>
  <sensor><subtreelinvel body="tip"/><accelerometer site="ball"/></sensor>
</mujoco>"""


@pytest.mark.slow
def test_every_accepted_field_matches_native_mujoco():
    model, generator = load_model(MULTI_FEATURE_MJCF), np.random.default_rng(0)

    def is_accepted(name):
        try:
            return bool(WarpEngine(model, (name,)))
        except mosopi.InputError:
            return False

    reads = tuple(filter(is_accepted, sorted(set(DATA_FIELDS) - UNCOMPUTED_FIELDS)))
    assert {"xmat", "site_xmat", "sensordata", "cfrc_ext", "cinert"} < set(reads)
    state = {"qvel": generator.normal(size=8), "eq_active": [1], "userdata": [1, 2]}
    state_vector = model.pack_state(state | {"mocap_pos": [0.4, 0.1, 0.3]})
    inputs = {
        name: np.float32(generator.normal(size=model.get_field_shape(name)))
        for name in INPUT_FIELDS
    }
    inputs["xfrc_applied"][0] = 0
    for substep_count in (0, 3):
        physics_state, fields, failed = WarpEngine(model, reads).simulate(
            substep_count, state_vector[None], inputs, {}
        )
        expected = NativeEngine(model, reads).simulate(
            substep_count, jnp.stack([state_vector, 0 * state_vector]), inputs, {}
        )
        assert not failed
        fields |= {"qpos": model.unpack_state(physics_state[0])["qpos"]}
        expected_fields = expected[1] | {"qpos": model.unpack_state(expected[0][0])["qpos"]}
        is_close = jax.tree.map(
            lambda a, b: np.allclose(a, b, rtol=2e-3, atol=2e-3), fields, expected_fields
        )
        assert [name for name, close in is_close.items() if not close] == []


def test_engine_names_unsupported_feature_of_model():
    model = load_model(MULTI_FEATURE_MJCF.replace("<option>", '<option solver="PGS">'))
    with pytest.raises(mosopi.InputError, match=r"Warp cannot run this model .*PGS"):
        WarpEngine(model, ())


@pytest.mark.parametrize(
    ("platform", "engine"), [("cpu", "native"), ("gpu", "warp"), ("tpu", "mjx")]
)
def test_default_engine_follows_the_platform(platform, engine, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    assert choose_engine(None) == engine


def test_default_engine_is_mjx_on_a_gpu_without_warp(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    assert choose_engine(None) == "mjx"
