import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import ConstantRewardEnv, TargetTrackingEnv, assert_trees_close, make_small_algorithm

import mosopi_jax as mosopi
from mosopi_jax.numerics.trees import index_tree, is_finite
from mosopi_jax.training.initialisation import init_networks

KEY = jax.random.key(0)
STEPS = 6400
parametrize_presets = pytest.mark.parametrize("preset", ["moppo", "ppo"])


def train_and_evaluate(preset, env, **overrides):
    algo = make_small_algorithm(preset, env, **overrides)
    state, metrics = mosopi.train(algo, env, KEY, steps=STEPS)
    return state, metrics, jax.device_get(mosopi.evaluate(algo, env, state, KEY))


@functools.cache
def get_cached_run(preset):
    return train_and_evaluate(preset, TargetTrackingEnv())


@parametrize_presets
@pytest.mark.parametrize("reward_scale", [1e-3, 1.0, 1e4])
def test_rewards_of_any_scale_are_learnt_beside_a_constant_feature(preset, reward_scale):
    _, _, scores = train_and_evaluate(preset, TargetTrackingEnv(reward_scale))
    assert scores["eval_return"] / reward_scale > 4.9  # of 5; the best constant action returns 3.9
    assert (
        1.5 < scores["value_estimate"] / reward_scale < 2.05
    )  # 2, less what the policy's noise costs


@parametrize_presets
def test_truncation_bootstraps_and_simultaneous_termination_does_not(preset):
    _, _, truncated_scores = train_and_evaluate(preset, ConstantRewardEnv(), gamma=0.9)
    assert truncated_scores["eval_return"] == 5
    assert truncated_scores["value_estimate"] == pytest.approx(10, rel=0.03)
    _, _, terminated_scores = train_and_evaluate(
        preset, ConstantRewardEnv(termination_step=5.0), gamma=0.9
    )
    assert terminated_scores["value_estimate"] == pytest.approx((1 - 0.9**5) / 0.1, rel=0.03)


@parametrize_presets
def test_simulation_failures_are_reset_counted_and_excluded_from_data(preset):
    state, metrics, _ = train_and_evaluate(preset, TargetTrackingEnv(failure_probability=0.1))
    assert metrics["blow_ups"].sum() == pytest.approx(0.12 * STEPS, rel=0.15)  # resets fail too
    # Only a failed reset may hold NaN, until the next step discards it.
    episodes = state.rollout_state.envs.episode
    valid_states = jnp.where(episodes.valid[:, None], episodes.state, 0)
    assert is_finite(eqx.tree_at(lambda s: s.rollout_state.envs.episode.state, state, valid_states))
    assert state.observation_normaliser.features.moments.count == STEPS - metrics["blow_ups"].sum()
    scores = mosopi.evaluate(
        make_small_algorithm(preset, TargetTrackingEnv()), TargetTrackingEnv(), state, KEY
    )
    assert scores["eval_return"] > 4.9
    # Counted as steps of no reward, the failures would bring this down to 1.8 or less.
    assert scores["value_estimate"] == pytest.approx(
        get_cached_run(preset)[2]["value_estimate"], abs=0.1
    )


def test_episodes_start_independently_and_replay_holds_raw_observations():
    buffer = jax.device_get(get_cached_run("moppo")[0].replay_buffer)
    goal, age, constant = np.moveaxis(buffer.observation, -1, 0)
    assert len(set(goal[age == 0])) == (age == 0).sum() > 50
    assert (constant == np.float32(12345.678)).all()
    np.testing.assert_array_equal(buffer.next_observation[..., 1], age + 1)
    np.testing.assert_array_equal(buffer.done, age == 4)
    assert not buffer.terminated.any()


def test_training_and_policy_use_the_same_asymmetric_bounds():
    state = get_cached_run("moppo")[0]
    action = 0.8 + 1.2 * state.replay_buffer.normalised_action[..., 0]
    np.testing.assert_allclose(
        state.replay_buffer.reward,
        1 - (action - state.replay_buffer.observation[..., 0]) ** 2,
        atol=1e-5,
    )
    goals = np.array([[0.1, 0, 12345.678], [1.5, 0, 12345.678]])
    np.testing.assert_allclose(state.policy(goals), goals[:, :1], atol=0.15)
    np.testing.assert_allclose(state.policy(goals[0].tolist()), state.policy(goals)[0], atol=1e-6)
    extreme = get_cached_run("ppo")[0].policy(np.array([[-1e9, 0, 0], [1e9, 0, 0]]))
    assert ((np.float32(-0.4) <= extreme) & (extreme <= 2)).all()
    with pytest.raises(mosopi.InputError, match=r"shape \(3,\); got \(4,\)"):
        state.policy(np.zeros(4))


@pytest.mark.slow
def test_statistics_are_frozen_within_an_iteration():
    env = TargetTrackingEnv()
    algo = make_small_algorithm("moppo", env, exploration="on_policy")
    before = get_cached_run("moppo")[0]
    before = dataclasses.replace(
        before, observation_normaliser=jax.tree.map(jnp.ones_like, before.observation_normaliser)
    )
    after, _ = mosopi.step(algo, env, before)
    new = index_tree(
        after.replay_buffer,
        (
            after.replay_buffer.behaviour_log_prob != before.replay_buffer.behaviour_log_prob
        ).nonzero(),
    )
    assert len(new.behaviour_log_prob) == algo.steps_per_iteration
    under_old_statistics = jax.vmap(before.policy.distribution)(new.observation)
    np.testing.assert_allclose(
        under_old_statistics.log_prob(new.action), new.behaviour_log_prob, atol=1e-3
    )
    assert after.observation_normaliser.features.moments.count == 1 + algo.steps_per_iteration


@pytest.mark.slow
def test_init_and_step_match_train():
    env = TargetTrackingEnv()
    algo = make_small_algorithm("ppo", env)
    state = jax.jit(mosopi.init, static_argnames="steps")(algo, env, KEY, steps=STEPS)
    for _ in range(2):
        state, _ = jax.jit(mosopi.step)(algo, env, state)
    _, metrics = mosopi.train(algo, env, KEY, steps=64, state=state)
    assert_trees_close(metrics, index_tree(get_cached_run("ppo")[1], slice(2, 4)), 1e-3)


@pytest.mark.slow
def test_train_vmaps_over_keys_and_hyperparameters(double_precision):
    env = TargetTrackingEnv()
    algos = [
        make_small_algorithm("moppo", env),
        make_small_algorithm("moppo", env, evaluation__m=2, gamma=0.7),
    ]
    stacked = jax.tree.map(lambda *leaves: jnp.array(leaves), *algos)
    keys = jax.random.split(KEY)
    _, metrics = jax.vmap(lambda algo, key: mosopi.train(algo, env, key, STEPS))(stacked, keys)
    for run, algo in enumerate(algos):
        _, expected = mosopi.train(algo, env, keys[run], steps=STEPS)
        assert_trees_close(index_tree(metrics, run), expected, 1e-6)


def test_training_is_deterministic_given_the_seed():
    assert_trees_close(train_and_evaluate("moppo", TargetTrackingEnv()), get_cached_run("moppo"))
    other, _ = mosopi.train(
        make_small_algorithm("moppo", TargetTrackingEnv()),
        TargetTrackingEnv(),
        jax.random.key(1),
        steps=STEPS,
    )
    assert not np.array_equal(
        other.replay_buffer.action, get_cached_run("moppo")[0].replay_buffer.action
    )


@pytest.mark.slow
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("preset", ["moppo", "sac"])
def test_replay_buffer_is_updated_in_place(preset, mapped):
    env = TargetTrackingEnv()
    overrides = {"source.capacity": 2**22, "source.warmup": 0, "critic.network.hidden": "8"}
    small_sizes = {"source.states": 64, "policy.network.hidden": "8"}
    algo = mosopi.configure(mosopi.presets.PRESETS[preset](env), overrides | small_sizes)
    maybe_vmap = jax.vmap if mapped else lambda function: function
    init_state = maybe_vmap(lambda key: mosopi.init(algo, env, key, steps=STEPS))
    state = jax.eval_shape(init_state, jax.random.split(KEY) if mapped else KEY)
    continue_training = jax.jit(
        maybe_vmap(lambda s: mosopi.train(algo, env, KEY, 320, s)[0]), donate_argnums=0
    )
    memory = continue_training.lower(state).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**22 < memory.alias_size_in_bytes / 40  # the least field


class PrivilegedObservationEnv(TargetTrackingEnv):
    """The goal is there for the critic alone; the policy sees noise."""

    privileged = ("goal",)

    def reset(self, key):
        state, _ = super().reset(key)
        return state, {
            "goal": state[:1],
            "board": jnp.eye(4, dtype=bool)[..., None],
            "age": state[1],
        }

    def step(self, state, action, key):
        after, outcome = super().step(state, action, key)
        observation = self.reset(key)[1] | {"age": after[1]}
        return after, mosopi.Outcome(observation, outcome.reward)


def build_torso(inputs, key):
    return eqx.nn.MLP(inputs, 16, 16, 1, final_activation=jax.nn.tanh, key=key)


@pytest.mark.slow
def test_privileged_keys_reach_only_the_critic_with_any_torso():
    env = PrivilegedObservationEnv()
    algo = make_small_algorithm(
        "moppo", env, greedy__learning_rate=1e-3, evaluation__learning_rate=2e-3
    )
    algo = mosopi.configure(algo, {"critic.network": mosopi.networks.Custom(build_torso)})
    assert isinstance(algo.policy.network, mosopi.networks.Convolution)
    state, _ = mosopi.train(algo, env, KEY, steps=STEPS)
    _, low = env.reset(KEY)
    low, high = low | {"goal": jnp.array([0.1])}, low | {"goal": jnp.array([1.5])}
    assert state.policy(low) == state.policy(high) == pytest.approx(0.8, abs=0.2)
    actions = jnp.array([[-0.6], [0.6]])
    assert (
        state.learner.critic.compute_q_values(state.observation_normaliser(low), actions).argmax()
        == 0
    )
    assert (
        state.learner.critic.compute_q_values(state.observation_normaliser(high), actions).argmax()
        == 1
    )


@parametrize_presets
def test_realised_value_bootstraps_only_after_truncation(preset):
    _, _, terminated_scores = train_and_evaluate(
        preset, ConstantRewardEnv(termination_step=5.0), gamma=0.9
    )
    assert terminated_scores["value_realised"] == pytest.approx((1 - 0.9**5) / 0.1)
    _, _, truncated_scores = train_and_evaluate(preset, ConstantRewardEnv(), gamma=0.9)
    expected = (1 - 0.9**5) / 0.1 + 0.9**5 * truncated_scores["value_estimate"]
    assert truncated_scores["value_realised"] == pytest.approx(expected, rel=0.01)


def test_residual_is_in_raw_units_and_regression_lowers_it():
    _, metrics, _ = train_and_evaluate("moppo", ConstantRewardEnv(), gamma=0.9)
    before, after = (
        metrics[f"residual_{when}"][metrics["updates"] > 0] for when in ("before", "after")
    )
    assert before[0] == pytest.approx(
        1, abs=0.2
    )  # an untrained critic predicts about 0, and each reward is 1
    assert after[:3].sum() < before[:3].sum()
    assert after[-1] < 0.05


def test_clip_fraction_follows_epsilon():
    tight, loose = (
        train_and_evaluate("ppo", TargetTrackingEnv(), greedy__epsilon=x)[1] for x in (1e-4, 1e4)
    )
    assert tight["clip_fraction"].mean() > 0.8
    assert loose["clip_fraction"].max() == 0


def test_failed_episodes_are_left_out_of_an_evaluation():
    scores = mosopi.evaluate(
        make_small_algorithm("ppo", TargetTrackingEnv()),
        ConstantRewardEnv(failure_probability=0.1),
        get_cached_run("ppo")[0],
        KEY,
        200,
    )
    assert scores["eval_return"] == 5
    assert scores["eval_failures"] == pytest.approx(200 * (1 - 0.9**6), rel=0.2)


def test_key_seeds_a_continued_run_and_the_first_key_continues_it_exactly():
    algo = make_small_algorithm("ppo", TargetTrackingEnv())
    state, _ = mosopi.train(
        algo,
        TargetTrackingEnv(),
        KEY,
        steps=32,
        state=mosopi.init(algo, TargetTrackingEnv(), KEY, 64),
    )
    same, other = (
        mosopi.train(algo, TargetTrackingEnv(), jax.random.key(seed), 32, state)[0]
        for seed in (0, 1)
    )
    assert_trees_close(same.key, state.key)
    assert (same.rollout_state.envs.episode.state != other.rollout_state.envs.episode.state).any()


def test_parent_of_other_networks_is_rejected():
    algo, parent = make_small_algorithm("moppo", TargetTrackingEnv()), get_cached_run("moppo")[0]
    for path, value in {"critic.ensemble": 3, "policy.network.activation": "elu"}.items():
        with pytest.raises(mosopi.InputError, match=f"the parent's {path.split('.')[0]} does not"):
            mosopi.init.eval_shape(
                mosopi.configure(algo, {path: value}), TargetTrackingEnv(), KEY, 32, parent
            )


def test_child_inherits_the_value_of_the_temperature():
    parent, algo = (
        get_cached_run("moppo")[0],
        make_small_algorithm("moppo", TargetTrackingEnv(), temperature__initial=0.5),
    )
    expected = make_small_algorithm("moppo", TargetTrackingEnv()).temperature.get_temperature(
        parent.learner.log_temperature_ratio
    )
    child = mosopi.init(algo, TargetTrackingEnv(), KEY, 32, parent)
    assert float(
        algo.temperature.get_temperature(child.learner.log_temperature_ratio)
    ) == pytest.approx(float(expected), rel=1e-5)


def test_mapped_m_above_blocks_is_an_error():
    def get_key(m):
        algo = eqx.tree_at(
            lambda a: a.evaluation.m, make_small_algorithm("ppo", TargetTrackingEnv()), m
        )
        return mosopi.init(algo, TargetTrackingEnv(), KEY, 32).key

    get_keys = jax.jit(jax.vmap(get_key))
    assert_trees_close(get_keys(jnp.array([1, 5]))[1], get_cached_run("ppo")[0].key)
    with pytest.raises(Exception, match=r"evaluation.m must be from 1 to evaluation.blocks \(5\)"):
        jax.block_until_ready(get_keys(jnp.array([1, 6])))


@pytest.mark.parametrize(
    ("observation", "privileged"),
    [
        (np.zeros((2, 2, 3), "float32"), ()),
        ({"x": np.zeros(2, "float32"), "image": np.zeros((4, 4, 1), "float32")}, ("image",)),
    ],
)
def test_presets_take_small_arrays_and_images_that_only_the_critic_sees(observation, privileged):
    class ConstantObservationEnv(TargetTrackingEnv):
        def reset(self, key):
            return jnp.zeros(()), jax.tree.map(jnp.asarray, observation)

        def step(self, state, action, key):
            return state, mosopi.Outcome(self.reset(key)[1], 0.0)

    ConstantObservationEnv.privileged = privileged
    for preset in (mosopi.presets.ppo, mosopi.presets.moppo):
        state = mosopi.init.eval_shape(
            preset(ConstantObservationEnv()), ConstantObservationEnv(), KEY, 10**4
        )
        assert (
            state.policy.observation_normaliser.space == ConstantObservationEnv().observation_space
        )


def test_policy_acts_without_the_privileged_keys():
    space = {"state": mosopi.Tensor((2,)), "secret": mosopi.Tensor((3,))}
    policy, _ = init_networks(
        make_small_algorithm("ppo", TargetTrackingEnv()),
        space,
        ("secret",),
        TargetTrackingEnv().action_space,
        KEY,
    )
    public = {"state": np.ones((4, 2), "float32")}
    np.testing.assert_array_equal(policy(public), policy(public | {"secret": np.ones((4, 3))}))
    with pytest.raises(mosopi.InputError, match="this policy observes"):
        policy({"secret": np.ones(3)})
