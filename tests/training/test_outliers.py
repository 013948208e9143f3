"""Rare outliers in rewards and observations do not stall learning, and sparse rewards survive."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from probes import make_small_algorithm

import mosopi_jax as mosopi

NORMALISATION = mosopi.Normalisation()
seed_values = st.integers(0, 1000)
outlier_values = st.sampled_from([-1e3, 1e3, 1e4, -1e9])


@jax.jit
def fit_normaliser(batches):
    def update(normaliser, batch):
        return normaliser.update_statistics(batch, jnp.ones(batch.shape, bool)), None

    normaliser = NORMALISATION.init_observation_normaliser(mosopi.Tensor(()))
    return jax.lax.scan(update, normaliser, batches)[0]


@jax.jit
def compute_scale_and_limit(batches, terminated=False):
    def update(statistics, rewards):
        return statistics.update_statistics(
            rewards, jnp.full(rewards.shape, terminated), 0.99
        ), None

    statistics = jax.lax.scan(update, NORMALISATION.init_return_statistics(16), batches)[0]
    return NORMALISATION.compute_reward_scale(statistics), NORMALISATION.get_max_abs_reward(
        statistics
    )


def sample_batches(seed):
    return np.random.default_rng(seed).normal(size=(200, 16, 16)).astype("float32")


def insert_every(batches, period, value, start=0):
    batches = batches.copy()
    batches.ravel()[start::period] = value
    return batches


@given(seed_values, outlier_values, st.integers(0, 4999))
def test_observation_scale_ignores_rare_outliers(seed, value, start):
    batches = insert_every(sample_batches(seed), 5000, value, start)
    standardised = fit_normaliser(batches)(np.array([-1.0, 1.0]))
    np.testing.assert_allclose(standardised, [-1, 1], atol=0.15)


def test_observation_scale_follows_a_shifted_distribution():
    batches = sample_batches(0)
    batches[100:] = 1000 * batches[100:] + 5000
    moments = fit_normaliser(batches).features.moments
    np.testing.assert_allclose(moments.mean, batches.mean(), rtol=0.01)
    np.testing.assert_allclose(moments.variance, batches.var(), rtol=0.01)


@given(seed_values, outlier_values, st.integers(0, 4999), st.booleans())
def test_reward_scale_ignores_rare_outliers(seed, value, start, terminated):
    batches = sample_batches(seed) - 1
    expected_scale, _ = compute_scale_and_limit(batches, terminated)
    scale, limit = compute_scale_and_limit(insert_every(batches, 5000, value, start), terminated)
    assert 0.25 < scale / expected_scale < 1.1  # unclipped, one outlier gives 0.007 or less
    assert limit < 150  # the discounted returns are about -100


@pytest.mark.parametrize(
    ("noise_std", "period"), [(0, 10), (0, 1000), (0, 40_000), (1, 100), (1, 1000)]
)
def test_sparse_rewards_are_not_clipped(noise_std, period):
    batches = insert_every(noise_std * sample_batches(0), period, 1e3, start=period - 1)
    scale, limit = compute_scale_and_limit(batches, True)
    assert limit >= 1e3
    assert 5 < scale * 1e3 < 25.01  # the largest return is 5 times `return_size`


class OutlierEnv(mosopi.Environment):
    """One-step regression of the action on the observation, with optional rare events."""

    reward_outlier: float = 0.0
    observation_outlier: float = 0.0
    goal_bonus: float = 0.0

    action_space = mosopi.Box(-1, 1, 2)

    def reset(self, key):
        target_key, outlier_key = jax.random.split(key)
        target = jax.random.uniform(target_key, (2,), minval=-0.8, maxval=0.8)
        return target, target + self.observation_outlier * jax.random.bernoulli(outlier_key, 2e-4)

    def step(self, target, action, key):
        reward = self.reward_outlier * jax.random.bernoulli(key, 2e-4)
        reward += self.goal_bonus * (abs(action - 0.6) < 0.045).all()  # 1 in 500 at random
        return target, mosopi.Outcome(target, reward - jnp.square(action - target).sum(), True)


TARGETS = np.random.default_rng(0).uniform(-0.8, 0.8, (200, 2))


def train_and_act(preset, env, seed):
    overrides = {"source__capacity": 20_000, "source__warmup": 4096} if preset == "moppo" else {}
    rates = {"greedy__learning_rate": 2e-3, "evaluation__learning_rate": 2e-3}
    algo = make_small_algorithm(preset, env, **overrides, **rates)
    return mosopi.train(algo, env, jax.random.key(seed), 50_000)[0].policy(TARGETS)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["moppo", "ppo"])
@pytest.mark.parametrize(
    "outlier", [{"reward_outlier": -1e3}, {"reward_outlier": 1e6}, {"observation_outlier": 1e4}]
)
def test_rare_outliers_do_not_stall_learning(preset, outlier):
    def compute_error(env):
        actions = np.array([train_and_act(preset, env, seed) for seed in range(3)])
        return np.square(actions - TARGETS).sum(-1).mean()

    # A constant action has an error of 0.43.
    assert compute_error(OutlierEnv(**outlier)) < 2 * compute_error(OutlierEnv()) + 0.002 < 0.05


@pytest.mark.slow
def test_rare_bonus_is_learnt_against_a_dense_reward():
    env = OutlierEnv(goal_bonus=1e3)
    sizes = {"source.windows": 512, "source.states": 2560, "critic.network.hidden": "64x64"}
    algo = mosopi.configure(mosopi.presets.moppo(env), sizes)
    for seed in range(3):
        state, _ = mosopi.train(algo, env, jax.random.key(seed), 20_000)
        assert (
            abs(state.policy(TARGETS) - 0.6).mean() < 0.2
        )  # 0.6 for a policy that follows the dense reward
