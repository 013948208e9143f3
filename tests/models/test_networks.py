import jax
import numpy as np
import pytest

import mosopi_jax as mosopi
from mosopi_jax.optimisation.optimisers import Optimiser

KEY = jax.random.key(0)


def test_residual_torso_matches_numpy_and_keeps_the_input_magnitude():
    state, action = np.array([1.0, -2.0], "float32"), np.array([0.5], "float32")
    torso = mosopi.networks.Residual(width=8, depth=2).build((state, action), KEY)

    def normalise(x):
        return x / np.sqrt(np.mean(x**2) + 1e-2)

    x = np.array([*state, 3, *action]) @ torso.embedding.weight
    for expand, contract in torso.blocks:
        x = x + np.maximum(normalise(x) @ expand.weight, 0) @ contract.weight
    np.testing.assert_allclose(torso((state, action)), normalise(x), atol=1e-5)
    assert abs(torso((2 * state, 2 * action)) - torso((state, action))).max() > 0.1


@pytest.mark.parametrize("cls", [mosopi.networks.MLP, mosopi.networks.Residual])
def test_update_restores_unit_norms_in_torsos_only(cls):
    config = mosopi.critics.Q(cls(weight_norm=True), ensemble=2)
    critic, optimiser = config.build(np.zeros(3), mosopi.Box(-1, 1), KEY), Optimiser("sgd", 1.0)
    gradient = jax.tree.map(np.ones_like, critic)
    updated, _ = optimiser.apply_gradient(critic, optimiser.init_state(critic), gradient)
    for before, after in zip(*map(jax.tree.leaves, (critic.torsos, updated.torsos)), strict=True):
        expected = before - 1
        if expected.ndim == 3:
            expected /= np.linalg.norm(expected, axis=1, keepdims=True)
        np.testing.assert_allclose(after, expected, atol=1e-5)
    np.testing.assert_allclose(updated.heads.weight, critic.heads.weight - 1)
