"""The native engine is a pure function, under any batching and after physics_state failures."""

import functools
import os
import re
import subprocess
import sys
import textwrap

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import get_cpu_environment

from mosopi_jax.envs import make
from mosopi_jax.envs.physics.engines.native import NativeEngine

KEY = jax.random.key(0)


def run_episode(env, key, step_count=20):
    def step(state, key):
        action = jax.random.uniform(key, env.action_space.shape, minval=-0.4, maxval=0.4)
        return env.step(state, action, key)

    return jax.lax.scan(step, env.reset(key)[0], jax.random.split(key, step_count))


def run_script(script, working_directory, **variables):
    process = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        cwd=working_directory,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout + process.stderr


@pytest.mark.parametrize(
    "name", ["Hopper-v5+mass=0.5..2", pytest.param("Humanoid-v5", marks=pytest.mark.slow)]
)
def test_simulation_is_independent_of_batch_order_and_earlier_calls(name):
    env, keys = make(name, engine="native"), jax.random.split(KEY, (2, 3))
    run = jax.jit(jax.vmap(jax.vmap(lambda key: run_episode(env, key))))
    expected = run(keys)
    permuted = run(keys[::-1, ::-1])
    chex.assert_trees_all_equal(
        expected, jax.tree.map(lambda x: np.asarray(x)[::-1, ::-1], permuted)
    )
    assert len(np.unique(expected[1].reward[..., -1])) == 6


def test_accelerator_callback_matches_cpu_callback(monkeypatch):
    env, keys = make("Reacher-v5", engine="native"), jax.random.split(KEY, 5)
    engine, states = env._engine, jax.jit(jax.vmap(env.reset))(keys)[0]
    inputs = states.physics_state, {"ctrl": np.full((5, 2), 0.3, "float32")}, {}
    expected = jax.vmap(functools.partial(engine.simulate, 2))(*inputs)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    simulate = jax.jit(
        jax.vmap(functools.partial(NativeEngine(engine.model, engine.reads).simulate, 2))
    )
    assert re.search(r"xla_ffi_python_\w+_callback", simulate.lower(*inputs).as_text())
    chex.assert_trees_all_equal(simulate(*inputs), expected)


@pytest.mark.parametrize("name", ["Hopper-v5", "Ant-v5"])
def test_simulation_failure_is_flagged_without_side_effects(name, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    env, keys = make(name, engine="native"), jax.random.split(KEY, 3)
    states, _ = jax.jit(jax.vmap(env.reset))(keys)
    step, actions = jax.jit(jax.vmap(env.step)), np.zeros((3, *env.action_space.shape), "float32")
    expected = step(states, actions, keys)

    unstable_state = np.array(states.physics_state)
    # This velocity is within MuJoCo's range, but the resulting acceleration is not.
    unstable_state[1, 0, env._model.state_slices["qvel"]] = 1e9
    bad_actions = actions.copy()
    bad_actions[0] = np.nan
    _, outcome = step(
        eqx.tree_at(lambda state: state.physics_state, states, unstable_state), bad_actions, keys
    )
    np.testing.assert_array_equal(outcome.broken, [True, True, False])
    np.testing.assert_array_equal(outcome.observation[2], expected[1].observation[2])

    chex.assert_trees_all_equal(step(states, actions, keys), expected)
    assert not expected[1].broken.any()
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["Hopper-v5", "Ant-v5", "InvertedDoublePendulum-v5"])
def test_reset_has_no_callback_when_observation_needs_no_derived_field(name):
    env = make(name, engine="native")
    assert "callback" not in jax.jit(env.reset).lower(KEY).as_text()
    state, action = jax.eval_shape(env.reset, KEY)[0], jnp.zeros(env.action_space.shape)
    assert "callback" in jax.jit(env.step).lower(state, action, KEY).as_text()


@pytest.mark.slow
def test_devices_step_concurrently_without_output_or_extra_imports(tmp_path):
    script = """
        import os, sys
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import jax, numpy as np
        from mosopi_jax import envs

        def get_imports():
            return {"mujoco", "mujoco.mjx", "gymnasium", "brax"} & sys.modules.keys()

        envs.list_environments()
        assert not get_imports(), get_imports()
        env = envs.make("HalfCheetah-v5")  # MuJoCo has a warning about this model

        @jax.vmap
        def run(key):
            def step(carry):
                return carry[0] + 1, env.step(carry[1], jax.numpy.ones(6), key)[0]

            return jax.lax.while_loop(lambda c: c[0] < 50, step, (0, env.reset(key)[0]))[1]

        keys, spec = jax.random.split(jax.random.key(0), 8), jax.P("device")
        mesh = jax.sharding.Mesh(jax.devices(), "device")
        sharded = jax.shard_map(run, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        one_device, two_devices = jax.jit(run)(keys), jax.jit(sharded)(keys)
        np.testing.assert_array_equal(one_device.physics_state, two_devices.physics_state)
        assert get_imports() == {"mujoco"}, get_imports()
        if hasattr(os, "sched_setaffinity"):
            with env._engine._simulator_pool.acquire((8,), create=None) as simulator:
                assert simulator.batch.nthread == 1
        envs.make("HalfCheetah-v5", engine="mjx")._engine
    """
    assert run_script(script, tmp_path, **get_cpu_environment(2)) == ""
    assert not list(tmp_path.iterdir())
