import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from mosopi_jax.models.distributions import Categorical, Normal, TanhNormal, sample_with_uniform

KEYS = jax.random.split(jax.random.key(0), 40_000)
normals = st.tuples(st.floats(-2, 2), st.floats(-2, 0))


def make_distribution_pair(cls, pair):
    return cls(*(jnp.array([x], "float32") for x in pair)), stats.norm(pair[0], np.exp(pair[1]))


@given(normals, normals)
def test_normal_matches_scipy(first, second):
    (actual, reference), (other, other_reference) = (
        make_distribution_pair(Normal, first),
        make_distribution_pair(Normal, second),
    )
    assert actual.log_prob(jnp.array([0.3])) == pytest.approx(
        reference.logpdf(0.3), rel=1e-4, abs=1e-5
    )
    assert actual.entropy() == pytest.approx(reference.entropy(), abs=1e-5)
    x = reference.ppf(np.linspace(0, 1, 200_001)[1::2])
    kl = np.mean(reference.logpdf(x) - other_reference.logpdf(x))
    assert actual.kl(other) == pytest.approx(kl, rel=1e-3, abs=1e-3)


@given(normals)
def test_tanh_normal_has_density_and_entropy_of_squashed_action(pair):
    actual, reference = make_distribution_pair(TanhNormal, pair)
    x = reference.ppf(np.linspace(0, 1, 2001)[1::2])
    log_density = reference.logpdf(x) + 2 * np.log(np.cosh(x))
    np.testing.assert_allclose(actual.log_prob(jnp.array(x[:, None])), log_density, atol=1e-3)
    assert actual.entropy() == pytest.approx(-log_density.mean(), abs=0.02)


def test_log_prob_and_gradient_are_finite_when_tanh_saturates():
    def log_prob(mean):
        return TanhNormal(mean, jnp.zeros(2)).log_prob(jnp.array([200.0, -50.0]))

    value, gradient = jax.value_and_grad(log_prob)(jnp.array([199.0, -50.0]))
    assert value == pytest.approx(-0.5 - np.log(2 * np.pi) + 500 - 4 * np.log(2))
    np.testing.assert_allclose(gradient, [1, 0])


def test_categorical_matches_scipy():
    p, q = np.array([0.7, 0.3, 0.0]), np.array([0.2, 0.3, 0.5])
    assert Categorical.from_probs(p).entropy() == pytest.approx(stats.entropy(p))
    assert Categorical.from_probs(p).kl(Categorical.from_probs(q)) == pytest.approx(
        stats.entropy(p, q)
    )


def sample_batch(behaviour, epsilon):
    return jax.vmap(lambda key: sample_with_uniform(behaviour, epsilon, *jax.random.split(key)))(
        KEYS
    )


@pytest.mark.parametrize("epsilon", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("cls", [Normal, TanhNormal])
def test_stored_density_is_that_of_the_behaviour_policy(cls, epsilon):
    behaviour = make_distribution_pair(cls, (0.3, 0.0))[0].condition_on_noise(
        jnp.array([-1.0]), 0.5
    )
    actions, log_mu = sample_batch(behaviour, epsilon)
    inside = abs(behaviour.squash(actions)[:, 0] - 0.2) < 0.5
    assert (inside / jnp.exp(log_mu)).mean() == pytest.approx(1, rel=0.03)  # the interval's length


def test_discrete_behaviour_repeats_actions_and_stores_their_probability():
    policy = Categorical.from_probs(jnp.array([0.5, 0.3, 0.2]))
    behaviour = policy.condition_on_noise(policy.get_noise(jnp.array(2)), 0.5)
    actions, log_mu = sample_batch(behaviour, 0.3)
    expected = 0.7 * np.array([0.25, 0.15, 0.6]) + 0.1
    np.testing.assert_allclose(np.bincount(actions) / len(KEYS), expected, atol=0.01)
    np.testing.assert_allclose(np.exp(log_mu), expected[actions], rtol=1e-5)


def test_correlated_noise_preserves_marginal_standard_deviation():
    policy = Normal(jnp.array([1.0]), jnp.log(jnp.array([2.0])))

    def sample_step(noise, key):
        action = policy.condition_on_noise(noise, 0.7).sample(key)
        return policy.get_noise(action), action[0]

    actions = jax.lax.scan(sample_step, jnp.zeros(1), KEYS)[1]
    assert (actions.mean(), actions.std()) == pytest.approx((1, 2), abs=0.06)
    assert np.corrcoef(actions[1:], actions[:-1])[0, 1] == pytest.approx(0.7, abs=0.02)
