"""The properties that training requires, for every type of environment."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mosopi_jax.envs import check_env, check_shapes, list_environments, make
from mosopi_jax.envs.adapters import ENV_SUITES
from mosopi_jax.envs.tasks.pendulums import InvertedPendulum

QUICK_CASES = [
    ("Hopper-v5", "native"),
    ("Taxi-v4", None),
    ("gymnax:CartPole-v1", None),
]
SLOW_CASES = [
    *(
        (name, "native")
        for name in list_environments()
        if name.endswith("-v5") and name != "Hopper-v5"
    ),
    ("InvertedPendulum-v5", "mjx"),
    ("Reacher-v5+mass=0.5..2", "native"),
    ("Reacher-v5+mass=0.5..2", "mjx"),
    ("Reacher-v5+mass=0.5..2", "warp"),
    ("playground:CartpoleBalance", "warp"),
    ("playground:CartpoleBalance", "native"),
    ("garnet:100x5", None),
    ("brax:inverted_pendulum", None),
    ("brax:inverted_pendulum:positional", None),
    ("brax:inverted_pendulum:spring", None),
    ("brax:inverted_pendulum:mjx", None),
    ("brax:ant", None),
    ("playground:CartpoleBalance", None),
    ("gymnax:Pendulum-v1", None),
    ("gymnax:Breakout-MinAtar", None),
]


def make_env_or_skip(name, engine):
    if (suite := name.partition(":")[0]) in ENV_SUITES:
        pytest.importorskip(ENV_SUITES[suite][0])
    return make(name, engine=engine)


def run_nested_episodes(env, key):
    """Scan over steps inside `vmap` over instances and over runs, as training does."""

    def run_episode(key):
        def step(state, key):
            return env.step(state, jnp.zeros(env.action_space.shape, env.action_space.dtype), key)

        initial_state, observation = env.reset(key)
        final_state, outcomes = jax.lax.scan(step, initial_state, jax.random.split(key, 3))
        return initial_state, observation, final_state, outcomes

    return jax.vmap(jax.vmap(run_episode))(jax.random.split(key, (2, 4)))


@pytest.mark.parametrize(
    ("name", "engine"),
    [*QUICK_CASES, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_CASES)],
)
def test_environment_conforms_to_protocol(name, engine):
    env = make_env_or_skip(name, engine)
    check_shapes(env)
    traces = []
    run = jax.jit(lambda env, key: traces.append(env) or run_nested_episodes(env, key))
    initial_state, observation, final_state, outcomes = result = run(env, jax.random.key(0))

    rebuilt_env = make(env.name, engine=env.engine, episode_length=env.episode_length)
    chex.assert_trees_all_equal(run(rebuilt_env, jax.random.key(0)), result)
    assert len(traces) == 1

    assert list(map(jax.typeof, jax.tree.leaves(initial_state))) == list(
        map(jax.typeof, jax.tree.leaves(final_state))
    )
    assert all(leaf.size and not leaf.weak_type for leaf in jax.tree.leaves(final_state))
    chex.assert_tree_all_finite((observation, outcomes.observation, outcomes.reward))
    assert not np.any(outcomes.broken)
    assert len(np.unique(np.reshape(observation, (8, -1)), axis=0)) > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "engine"),
    [("Hopper-v5", "mjx"), ("brax:ant", None), ("playground:CartpoleBalance", None)],
)
def test_environment_lowers_for_accelerators_with_full_precision_and_no_callback(name, engine):
    export = jax.export.export(
        jax.jit(lambda key: jax.tree.leaves(run_nested_episodes(env, key))),
        platforms=["cuda", "tpu"],
    )
    env = make_env_or_skip(name, engine)
    program = export(jax.random.key(0)).mlir_module()
    assert not re.findall(r"custom_call @\w*callback|stablehlo.send", program)
    products = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


@pytest.mark.parametrize("x64_modes", [(False, True), (True, False)])
def test_reset_lowers_in_both_precisions_in_one_process(x64_modes):
    class FreshPendulum(InvertedPendulum):  # a model that no other test has traced
        mjcf = f"{InvertedPendulum.mjcf.read_text()}<!-- {x64_modes} -->"

    env, traces = FreshPendulum(engine="native"), []
    for enabled in x64_modes:
        with jax.enable_x64(enabled):
            # A live trace keeps JAX's converted copies of NumPy constants cached.
            traces.append(jax.jit(lambda key: env.reset(key)).trace(jax.random.key(0)))
            _, observation = traces[-1].lower().out_info
            assert observation.dtype == "float32"


@pytest.mark.slow
def test_mjx_flags_nan_action_but_not_valid_actions():
    env, key = make("InvertedPendulum-v5", engine="mjx"), jax.random.key(0)
    check_env(env)
    is_broken = jax.jit(lambda action: env.step(env.reset(key)[0], action, key)[1].broken)
    assert is_broken(jnp.full(1, jnp.nan))
    assert not is_broken(jnp.ones(1))
