import re

import gymnasium
import jax
import numpy as np
import pytest
from probes import make_small_algorithm

import mosopi_jax as mosopi
from mosopi_jax.numerics.trees import is_finite


def lower_training(preset, engine):
    env = mosopi.make("InvertedPendulum-v5", engine=engine)
    return mosopi.train.lower(preset(env), env, jax.random.key(0), steps=10_000).as_text()


@pytest.mark.parametrize(
    "preset", [pytest.param(mosopi.presets.moppo, marks=pytest.mark.slow), mosopi.presets.ppo]
)
def test_training_program_has_no_host_callback_on_mjx(preset):
    assert "callback" not in lower_training(preset, "mjx")
    assert "callback" in lower_training(preset, "native")


@pytest.mark.slow
def test_loaded_policy_scores_the_same_in_gymnasium(tmp_path):
    env = mosopi.make("Hopper-v5", engine="native")
    options = {"steps": 20_000, "eval_episodes": 20, "progress": False}
    result = mosopi.sweep(mosopi.presets.ppo(env), env, out=tmp_path, **options)
    policy, reference_env, returns = mosopi.load_policy(tmp_path), gymnasium.make("Hopper-v5"), []
    for seed in range(20):
        (observation, _), episode_return, done = reference_env.reset(seed=seed), 0.0, False
        while not done:
            observation, reward, terminated, truncated, _ = reference_env.step(policy(observation))
            episode_return, done = episode_return + reward, terminated or truncated
        returns.append(episode_return)
    assert np.mean(returns) > 150  # random actions return about 20
    assert result.runs[0].eval_return == pytest.approx(np.mean(returns), rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "steps"), [("moppo", 20_000), ("ppo", 100_000)])
def test_fused_program_solves_pendulum_on_mjx(preset, steps):
    env, key = mosopi.make("InvertedPendulum-v5", engine="mjx"), jax.random.key(10)
    algo = mosopi.presets.PRESETS[preset](env)
    state, _ = mosopi.train(algo, env, key, steps=steps)
    assert mosopi.evaluate(algo, env, state, key)["eval_return"] >= 950


@pytest.mark.slow
@pytest.mark.parametrize(("name", "engine"), [("Hopper-v5", "mjx"), ("brax:ant", None)])
def test_moppo_with_4096_environments_lowers_for_cuda_and_tpu(name, engine):
    env = mosopi.make(name, engine=engine)
    algo = mosopi.configure(mosopi.presets.moppo(env, "gpu"), {"num_envs": 4096})
    assert algo.greedy.batch_size > mosopi.presets.moppo(env).greedy.batch_size
    train = jax.jit(lambda key: jax.tree.leaves(mosopi.train(algo, env, key, steps=10**6)))
    program = jax.export.export(train, platforms=["cuda", "tpu"])(jax.random.key(0)).mlir_module()
    assert "tensor<4096x" in program
    assert not re.findall(r"custom_call @\w*callback|stablehlo.send", program)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["native", "mjx", "warp"])
@pytest.mark.parametrize(
    "name", [name for name in mosopi.envs.list_environments() if name.endswith("-v5")]
)
def test_every_gymnasium_task_trains(name, engine):
    env = mosopi.make(name, engine=engine, episode_length=10)
    state, metrics = mosopi.train(
        make_small_algorithm("moppo", env), env, jax.random.key(0), steps=128
    )
    assert is_finite((state, metrics))
    assert metrics["episodes"].sum() >= 12
    assert not metrics["blow_ups"].any()
    assert (metrics["kl"][1:] > 0).all()
