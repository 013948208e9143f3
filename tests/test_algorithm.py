import jax
import numpy as np
import pytest
from probes import DelayedRewardEnv, TargetTrackingEnv

import mosopi_jax as mosopi
from mosopi_jax import presets
from mosopi_jax.config.overrides import get_leaf_values, get_type_name, serialise_config


@pytest.mark.parametrize("env", [TargetTrackingEnv(), DelayedRewardEnv(discrete=True)])
def test_moppo_is_clip_on_sampled_actions_with_several_regressions(env):
    algo = presets.moppo(env)
    assert type(algo.greedy) is mosopi.greedy.Clip
    assert not algo.greedy.pathwise
    assert type(algo.evaluation) is mosopi.evaluation.Regression
    assert algo.evaluation.m >= 2
    assert algo.evaluation.target_rate == 1
    assert type(algo.critic) is mosopi.critics.Q
    assert type(algo.source) is mosopi.sources.Replay


@pytest.mark.parametrize(
    ("name", "step", "has_q"),
    [
        ("ppo", "clip", False),
        ("trpo", "trust_region", False),
        ("acktr", "kronecker", False),
        ("cpi", "mixture", False),
        ("a2c", "gradient", False),
        ("sac", "entropy", True),
        ("dqn", "hard", True),
        ("ampi", "hard", True),
        ("motrpo", "trust_region", True),
        ("moacktr", "kronecker", True),
        ("mocpi", "mixture", True),
        ("mosac", "entropy", True),
        ("mosopi", "kl_penalty", True),
    ],
)
def test_presets_match_their_names_and_round_trip_through_json(name, step, has_q):
    env = DelayedRewardEnv(discrete=step == "hard")
    algo = presets.PRESETS[name](env)
    assert get_type_name(type(algo.greedy)) == step
    assert algo.critic.is_q_function == has_q != algo.source.on_policy
    assert algo.name == name
    if name.startswith("mo") and name != "mosopi":
        assert algo.evaluation == presets.moppo(env).evaluation
    assert mosopi.configure(mosopi.Algorithm(), serialise_config(algo)) == algo


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"critic": "v"}, "V critic cannot learn from replay"),
        ({"critic": "v", "source": "rollout", "greedy.pathwise": True}, "needs a Q critic"),
        ({"policy": "categorical", "greedy.pathwise": True}, "through discrete actions"),
        ({"greedy": "hard"}, "needs discrete actions"),
        ({"evaluation.estimator": "monte_carlo"}, "cannot come from replay"),
        ({"evaluation.estimator": "td_lambda"}, "cannot come from replay"),
        ({"evaluation": "lstd", "critic.loss": "categorical"}, "linear system"),
        ({"greedy": "kronecker", "policy.network": "convolution"}, "dense layers only"),
        ({"critic.loss": "c51", "evaluation.estimator": "retrace"}, "one bootstrap state"),
        ({"exploration": "repeated", "evaluation.estimator": "retrace"}, "no density"),
        ({"exploration": "repeated", "critic": "v", "source": "rollout"}, "no density"),
        ({"evaluation.m": 26}, r"at most evaluation.blocks \(25\); got 26"),
    ],
)
def test_incompatible_components_raise_with_the_reason(overrides, reason):
    with pytest.raises(mosopi.InputError, match=reason):
        mosopi.configure(mosopi.Algorithm(), overrides)


@pytest.mark.parametrize(
    ("env_name", "n_step", "initial_time_limit"),
    [
        ("Hopper-v5", 5, 625),  # 8 ms a step
        ("Humanoid-v5", 3, 333),  # 15 ms
        ("HalfCheetah-v5", 2, 100),  # 50 ms
        ("Reacher-v5", 2, 0),  # episodes of 1 s
    ],
)
def test_n_step_and_time_limit_follow_control_timestep(env_name, n_step, initial_time_limit):
    algo = presets.moppo(mosopi.make(env_name))
    assert (algo.evaluation.estimator.n, algo.initial_time_limit) == (n_step, initial_time_limit)


@pytest.mark.parametrize(
    ("action_size", "timestep", "gamma"),
    [(12, 0.02, 0.97), (7, 1 / 60, 0.97), (6, 0.02, 0.99), (17, 0.015, 0.99), (21, 0.025, 0.99)],
)
def test_robots_have_a_lower_discount_and_wider_networks(action_size, timestep, gamma):
    class Robot(TargetTrackingEnv):
        action_space = mosopi.Box(-np.ones(action_size), np.ones(action_size))
        control_timestep = timestep

    ppo = presets.ppo(Robot(), "gpu")
    assert presets.moppo(Robot()).gamma == ppo.gamma == gamma
    assert ppo.policy.network.hidden == ((512, 256, 128) if gamma == 0.97 else (64, 64))


def test_init_rejects_policy_for_other_action_type():
    with pytest.raises(mosopi.InputError, match="actions are discrete"):
        mosopi.init(
            presets.moppo(TargetTrackingEnv()),
            DelayedRewardEnv(discrete=True),
            jax.random.key(0),
            steps=100,
        )


def test_leaves_are_floats_and_m():
    leaves = get_leaf_values(presets.moppo(TargetTrackingEnv()))
    assert [path for path, leaf in leaves.items() if not isinstance(leaf, float)] == [
        "evaluation.m"
    ]
    assert jax.tree.leaves(presets.moppo(TargetTrackingEnv())) == list(leaves.values())


@pytest.mark.parametrize("backend", ["gpu", "TPU"])
def test_preset_uses_accelerator_sizes_when_backend_is_given(backend):
    env = TargetTrackingEnv()
    algo, cpu_algo = presets.mosopi(env, backend), presets.mosopi(env, "cpu")
    assert algo.greedy.batch_size == algo.evaluation.batch_size == 16 * cpu_algo.greedy.batch_size
    assert (algo.stagger, cpu_algo.stagger) == (True, False)
    with pytest.raises(mosopi.InputError, match="unknown backend 'npu'"):
        presets.moppo(env, "npu")


@pytest.mark.parametrize(
    ("preset", "overrides", "expected"),
    [
        ("sac", {}, 1),
        ("moppo", {}, 25 * 4 / 256),
        ("ppo", {}, 10 * 8 / 2048),
        ("ppo", {"evaluation.batch_size": 10**6}, 10 / 2048),
        ("ppo", {"evaluation": "lstd"}, None),
    ],
)
def test_update_to_data_ratio_counts_critic_gradient_steps(preset, overrides, expected):
    algo = mosopi.configure(presets.PRESETS[preset](TargetTrackingEnv()), overrides)
    assert algo.update_to_data_ratio == expected
