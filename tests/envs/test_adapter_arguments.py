"""Keyword arguments of Brax's, Playground's and gymnax's tasks."""

import re

import jax
import jax.numpy as jnp
import pytest

from mosopi_jax.envs import make
from mosopi_jax.envs.adapters import ENV_SUITES, import_adapter
from mosopi_jax.errors import InputError
from mosopi_jax.spaces import Box, Discrete, Tensor

KEY = jax.random.key(0)


def test_playground_arguments_override_config():
    pytest.importorskip("mujoco_playground")
    env = make("playground:CartpoleBalance", engine="native", ctrl_dt=0.02, action_repeat=4)
    assert (env.control_timestep, env.episode_length) == (0.08, 250)
    assert make("playground:CartpoleBalance", engine="native").control_timestep == 0.01


@pytest.mark.slow
def test_playground_arguments_survive_change_of_engine():
    pytest.importorskip("mujoco_playground")
    env = make("playground:CartpoleBalance", engine="warp", ctrl_dt=0.02).to_host()
    assert (env.engine, env.control_timestep, env.make_arguments) == (
        "native",
        0.02,
        {"ctrl_dt": 0.02},
    )


def test_playground_config_merges_dotted_nested_and_indexed_keys():
    registry = pytest.importorskip("mujoco_playground").registry
    overrides = {
        "reward_config.scales.torques": 0,
        "pert_config": {"enable": True, "velocity_kick": [1.0, 2.0]},
        "command_config.a[1]": 0.5,
    }
    expected = registry.get_default_config("Go1JoystickFlatTerrain")
    expected.impl, expected.reward_config.scales.torques = "jax", 0.0
    expected.pert_config.enable, expected.pert_config.velocity_kick = True, [1.0, 2.0]
    expected.command_config.a[1] = 0.5
    config = import_adapter("playground").build_config("Go1JoystickFlatTerrain", overrides)
    assert config.to_dict() == expected.to_dict()


def test_gymnax_arguments_reach_constructor_and_params():
    pytest.importorskip("gymnax")
    env = make("gymnax:Catch-bsuite", rows=6, max_steps_in_episode=7)
    assert (env.observation_space, env.episode_length) == (Tensor((6, 5)), 7)
    assert make("gymnax:Pendulum-v1", max_torque=3).action_space == Box(-3, 3)
    assert make("gymnax:SimpleBandit-bsuite", num_actions=4).action_space == Discrete(4)


def test_brax_arguments_reach_constructor():
    env = make("brax:fast", obs_mode="dict_state", asymmetric_obs=True)
    assert env.privileged == ("privileged_state",)


@pytest.mark.slow
def test_brax_reward_weight_changes_metric():
    env = make("brax:hopper:spring", ctrl_cost_weight=2, healthy_z_range=[0.5, 9], n_frames=1)
    _, outcome = env.step(env.reset(KEY)[0], jnp.full(3, 0.5), KEY)
    assert outcome.metrics["reward_ctrl"] == -2 * 3 * 0.5**2
    assert env.control_timestep == pytest.approx(env.scene.model.opt.timestep)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("playground:Go1Getup", {"reward_config.scales.torque": 0}, "reward_config.scales.torques"),
        ("playground:Go1Getup", {"noise_config": {"levle": 0}}, "mean 'noise_config.level'?"),
        ("playground:Go1Getup", {"noise_config": 0}, "'noise_config'"),
        ("playground:Go1Getup", {"action_scale": "large"}, "action_scale"),
        ("playground:Go1Getup", {"randomize": True}, "did you mean 'randomise'?"),
        ("playground:Go1Getup", {"randomise": 0.5}, "randomise must be true or false"),
        ("playground:CheetahRun", {"randomise": True}, "no domain randomiser for CheetahRun"),
        ("playground:CheetahRun", {"impl": "warp"}, "engine selects"),
        ("playground:CartpoleBalance", {"vision": True}, "state-based"),
        ("playground:CheetahRun", {"sim_dt": 0}, "sim_dt must be above 0"),
        ("playground:CheetahRun", {"ctrl_dt": 0.001}, "ctrl_dt must be at least sim_dt"),
        ("playground:CheetahRun", {"action_repeat": 0}, "action_repeat must be at least 1"),
        ("brax:ant", {"ctrl_cost_wieght": 1}, "did you mean 'ctrl_cost_weight'?"),
        ("brax:ant", {"ctrl_cost_weight": "high"}, "ctrl_cost_weight must be"),
        ("brax:ant", {"n_frames": 0}, "n_frames must be at least 1"),
        ("brax:ant", {"backend": "spring"}, "brax:ant:spring"),
        ("gymnax:Pendulum-v1", {"max_torqe": 1}, "did you mean 'max_torque'?"),
        ("gymnax:Catch-bsuite", {"rows": 2.5}, "rows must be"),
    ],
)
def test_make_rejects_invalid_argument(name, arguments, message, tmp_path, monkeypatch):
    pytest.importorskip(ENV_SUITES[name.partition(":")[0]][0])
    monkeypatch.setenv("MENAGERIE_ROOT", str(tmp_path))  # nothing is downloaded
    with pytest.raises(InputError, match=re.escape(message)):
        make(name, **arguments)
