"""Sampled evaluation, with a table for a critic, against the exact operators."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import mosopi_jax as mosopi
from mosopi_jax import evaluation, exact
from mosopi_jax.data.experience import Experience
from mosopi_jax.envs.table import TableEnvironment
from mosopi_jax.evaluation import LSTD, Bellman, Regression
from mosopi_jax.models.networks import MLP
from mosopi_jax.training.initialisation import init_networks
from mosopi_jax.training.rollout import collect_rollout, init_rollout_state

S, A, GAMMA, KEY = 5, 2, 0.8, jax.random.key(0)
RANDOM = np.random.default_rng(0)
TABLE = exact.garnet(S, A, successors=3, seed=1)
TABLE = dataclasses.replace(TABLE, terminated=RANDOM.random((S, A, 3)) < 0.1)
ENV = TableEnvironment(TABLE, episode_length=200)
PI = RANDOM.dirichlet([1.5] * A, S)
Q0 = RANDOM.normal(size=(S, A))


def apply_bellman_operator(q, times, policy=PI, temperature=0.0):
    for _ in range(times):
        v = (policy * q).sum(1) + temperature * stats.entropy(policy, axis=1)
        q = np.asarray(exact.lookahead(TABLE, v, GAMMA))
    return q


Q_PI = apply_bellman_operator(Q0, 100)


@functools.cache
def make_tabular_networks(critic_class):
    algo = mosopi.Algorithm(
        critic=critic_class(MLP(())),
        policy=mosopi.policies.Categorical(MLP(())),
        source=mosopi.sources.Rollout(),
    )
    policy, critic = init_networks(algo, ENV.observation_space, (), ENV.action_space, KEY)
    policy = eqx.tree_at(lambda p: p.actor.logits.weight, policy, jnp.log(PI))
    values = jnp.asarray(Q0 if critic_class.is_q_function else Q0[:, :1])
    return policy, eqx.tree_at(lambda c: c.heads.weight, critic, values[None])


def make_bellman(critic_class=mosopi.critics.Q, temperature=0.0):
    policy, critic = make_tabular_networks(critic_class)
    return Bellman(policy.actor, critic, GAMMA, temperature)


@jax.jit
def collect_transitions(policy, uniform_probability):
    algo = mosopi.Algorithm(num_envs=200, rollout_length=1000)
    state = init_rollout_state(algo, ENV, policy, jax.random.key(1))
    return collect_rollout(algo, ENV, policy, state, uniform_probability, KEY)[1]


@functools.cache
def get_experience(on_policy, sample_sizes=None):
    policy, _ = make_tabular_networks(mosopi.critics.Q)
    return Experience(
        collect_transitions(policy, float(not on_policy)),
        0,
        1000,
        policy.observation_normaliser,
        1.0,
        sample_sizes,
    )


def get_table(critic):
    return np.asarray(critic.heads.weight[0] + critic.heads.bias[0])


def compute_mean_targets(estimator, operator, data):
    targets = jax.jit(type(estimator).targets)(estimator, operator, data, KEY)
    cell = np.argmax(targets.steps.observation, -1) * A + np.asarray(targets.steps.action)
    return (np.bincount(cell, targets.returns) / np.bincount(cell)).reshape(S, A)


@jax.jit
def run_evaluation(method, operator, data):
    return method.evaluate(operator, method.init(operator.critic), data, 1.0, KEY)[:2]


def make_regression(m, **overrides):
    return Regression(m=m, blocks=60, batch_size=512, learning_rate=0.01, **overrides)


@pytest.mark.parametrize("m", [1, 2, 3])
def test_m_regressions_reach_mth_power_of_operator_off_policy(m):
    critic, _ = run_evaluation(
        make_regression(m), make_bellman(), get_experience(False, (1, 25_600))
    )
    np.testing.assert_allclose(get_table(critic), apply_bellman_operator(Q0, m), atol=0.06)
    assert abs(apply_bellman_operator(Q0, m) - apply_bellman_operator(Q0, m + 1)).max() > 0.15


def test_polyak_target_moves_by_target_rate():
    method = make_regression(1, target_rate=0.25)
    critic, (target_critic, _) = run_evaluation(
        method, make_bellman(), get_experience(False, (1, 25_600))
    )
    np.testing.assert_allclose(
        get_table(target_critic), 0.75 * Q0 + 0.25 * get_table(critic), atol=1e-5
    )


@pytest.mark.parametrize("m", [1, 3])
def test_targets_are_refreshed_m_times_on_a_rollout(m):
    method = Regression(m=m, blocks=3, batch_size=512, learning_rate=0.01)
    critic, _ = run_evaluation(method, make_bellman(), get_experience(True))
    np.testing.assert_allclose(get_table(critic), apply_bellman_operator(Q0, m), atol=0.08)


@pytest.mark.parametrize("temperature", [0.0, 0.5])
@pytest.mark.parametrize(
    ("estimator", "on_policy"),
    [
        (evaluation.NStep(3), True),
        (evaluation.Retrace(3), True),
        (evaluation.ImportanceSampling(3), False),
    ],
)
def test_n_step_returns_average_to_nth_power_of_operator(estimator, on_policy, temperature):
    actual = compute_mean_targets(
        estimator, make_bellman(temperature=temperature), get_experience(on_policy)
    )
    np.testing.assert_allclose(
        actual, apply_bellman_operator(Q0, 3, temperature=temperature), atol=0.04
    )


@pytest.mark.parametrize("combine", ["min", "mean"])
def test_c51_targets_have_the_mean_of_scalar_targets(combine):
    loss = mosopi.losses.C51(bins=41, max_value=10)
    config = mosopi.critics.Q(MLP(()), loss, ensemble=2, combine=combine)
    critic = config.build(jnp.zeros(S), ENV.action_space, KEY)
    means = np.random.default_rng(1).normal(size=(2, S, A, 1))
    logits = -((loss.support - means) ** 2).reshape(2, S, -1)
    critic = eqx.tree_at(lambda c: c.heads.weight, critic, logits)
    operator = dataclasses.replace(make_bellman(temperature=0.5), critic=critic)
    targets = jax.jit(evaluation.NStep.targets)(
        evaluation.NStep(3), operator, get_experience(True), KEY
    )
    cell = np.argmax(targets.steps.observation, -1) * A + np.asarray(targets.steps.action)
    actual = np.bincount(cell, targets.probs @ loss.support) / np.bincount(cell)
    expected = apply_bellman_operator(getattr(means[..., 0], combine)(0), 3, temperature=0.5)
    np.testing.assert_allclose(actual.reshape(S, A), expected, atol=0.04)
    np.testing.assert_allclose(targets.probs @ loss.support, targets.returns, atol=1e-3)


def test_uncorrected_returns_are_biased_off_policy():
    actual = compute_mean_targets(evaluation.NStep(3), make_bellman(), get_experience(False))
    assert abs(actual - apply_bellman_operator(Q0, 3)).max() > 0.08


@pytest.mark.parametrize("lam", [0.0, 0.6, 1.0])
def test_lambda_returns_average_the_powers_geometrically(lam):
    estimator = evaluation.TDLambda(lam) if lam < 1 else evaluation.MonteCarlo()
    powers = (
        sum((1 - lam) * lam**n * apply_bellman_operator(Q0, n + 1) for n in range(20))
        + lam**20 * Q_PI
    )
    np.testing.assert_allclose(
        compute_mean_targets(estimator, make_bellman(), get_experience(True)), powers, atol=0.05
    )


@pytest.mark.parametrize("estimator", [evaluation.OneStep(), evaluation.Retrace(3, lam=0.9)])
def test_lstd_q_and_retrace_converge_to_q_pi_off_policy(estimator):
    critic, _ = run_evaluation(LSTD(estimator, ridge=1e-5), make_bellman(), get_experience(False))
    np.testing.assert_allclose(get_table(critic), Q_PI, atol=0.03)


def test_lstd_lambda_finds_v_pi():
    method = LSTD(evaluation.TDLambda(0.7), ridge=1e-5)
    critic, _ = run_evaluation(method, make_bellman(mosopi.critics.V), get_experience(True))
    np.testing.assert_allclose(get_table(critic)[:, 0], (PI * Q_PI).sum(1), atol=0.03)


@given(st.floats(-190, 190))
def test_categorical_loss_is_minimal_when_value_equals_target(target):
    loss, flat = mosopi.losses.Categorical(), jnp.zeros(101)
    # The gradient of a cross-entropy is the prediction less the labels.
    predicted = jnp.exp(loss._compute_log_probs(flat))
    labels = predicted - jax.grad(loss.error)(flat, target)
    fitted = jnp.log(jnp.maximum(labels, 1e-30)) - jnp.log(predicted)
    assert loss.value(fitted) == pytest.approx(target, rel=1e-4, abs=1e-3)
