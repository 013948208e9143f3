import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import mosopi_jax as mosopi
from mosopi_jax.models.distributions import Normal


@jax.jit
def sample_noise(exploration, uniform_probability):
    """Return the noise and log mu of 40,000 steps, under a policy whose mean keeps changing."""

    def sample_step(carry, key):
        mean_key, *keys = jax.random.split(key, 3)
        policy = Normal(jax.random.uniform(mean_key, (1,)), jnp.zeros(1))
        action, log_prob, state = exploration.sample_action(
            policy, *carry, uniform_probability, keys
        )
        return (policy.get_noise(action), state), (policy.get_noise(action)[0], log_prob)

    keys = jax.random.split(jax.random.key(0), 40_000)
    return jax.lax.scan(sample_step, (jnp.zeros(1), exploration.init_state()), keys)[1]


def list_durations(noise):
    run_indices = np.cumsum(abs(np.diff(noise)) > 1e-5)
    return np.array([len(list(run)) for _, run in itertools.groupby(run_indices)])


def test_repeated_noise_has_zeta_durations_and_the_policy_marginal():
    noise, log_probs = sample_noise(mosopi.exploration.Repeated(2.0, 8), 0.0)
    frequencies = np.bincount(list_durations(noise), minlength=9)[1:] / len(list_durations(noise))
    np.testing.assert_allclose(frequencies, stats.zipfian(2, 8).pmf(range(1, 9)), atol=0.01)
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.03)
    np.testing.assert_allclose(log_probs, stats.norm.logpdf(noise), atol=1e-4)


def test_repeated_noise_does_not_hold_warmup_actions():
    noise, _ = sample_noise(mosopi.exploration.Repeated(2.0, 8), 1.0)
    assert list_durations(noise).mean() < 1.001
