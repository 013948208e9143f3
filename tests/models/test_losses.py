import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import mosopi_jax as mosopi

HL_GAUSS, C51 = mosopi.losses.HlGauss(bins=21, max_value=5), mosopi.losses.C51(bins=11, max_value=5)
compute_gradient, project = jax.jit(jax.grad(HL_GAUSS.error)), jax.jit(C51.project)


@given(st.floats(-100, 100))
def test_hl_gauss_labels_are_a_truncated_normal_histogram(target):
    # The gradient of a cross-entropy is the prediction minus the labels.
    labels = 1 / 21 - compute_gradient(jnp.zeros(21), target)
    masses = np.diff(stats.norm(np.clip(target, -5, 5), 0.375).cdf(np.linspace(-5.25, 5.25, 22)))
    np.testing.assert_allclose(labels, masses / masses.sum(), atol=1e-5)


@given(st.integers(0, 1000), st.floats(-8, 8), st.floats(0, 1))
def test_c51_projection_splits_each_atom_between_its_neighbours(seed, offset, discount):
    probs, expected = np.random.default_rng(seed).dirichlet(np.ones(11)), np.zeros(12)
    for probability, atom in zip(probs, range(-5, 6), strict=True):
        index, remainder = divmod(np.clip(offset + discount * atom, -5, 5) + 5, 1)
        expected[int(index) : int(index) + 2] += probability * np.array([1 - remainder, remainder])
    np.testing.assert_allclose(project(probs, offset, discount), expected[:11], atol=1e-5)


@pytest.mark.parametrize("reward", [1e-3, 1e4])
def test_rewards_are_scaled_to_the_support(reward):
    algo = mosopi.configure(mosopi.Algorithm(), {"critic.loss": mosopi.losses.C51(max_value=2)})
    statistics = algo.normalisation.init_return_statistics(1).update_statistics(
        jnp.full((50, 1), reward), jnp.zeros((50, 1), bool), 0.5
    )
    assert algo.compute_reward_scale(statistics) * reward / (1 - 0.5) == pytest.approx(2, rel=1e-5)
