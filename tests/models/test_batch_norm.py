import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mosopi_jax as mosopi
from mosopi_jax.models.batch_norm import BatchNormDense
from mosopi_jax.models.layers import Dense
from mosopi_jax.models.network_state import BATCH_AXIS, enable_training
from mosopi_jax.optimisation.optimisers import Optimiser

KEY = jax.random.key(0)


def map_batch(layer, inputs):
    return jax.vmap(layer, axis_name=BATCH_AXIS)(inputs)


@jax.jit
def compare_with_batch_norm(layer, inputs, cotangent):
    def apply_batch_norm(inputs):
        x = inputs @ layer.dense.weight
        batch_std = jnp.sqrt(x.var(0) + 1e-3)
        correction = jax.lax.stop_gradient(batch_std) / jnp.sqrt(layer.variance.average + 1e-3)
        return (x - x.mean(0)) / batch_std * correction * (1 + layer.gain)

    outputs, vjp = jax.vjp(lambda x: map_batch(enable_training(layer), x), inputs)
    expected_gradient = jax.vjp(apply_batch_norm, inputs)[1](cotangent)
    return (outputs, map_batch(layer, inputs)), (vjp(cotangent), expected_gradient)


@pytest.mark.parametrize("seed", range(4))
def test_training_has_outputs_of_inference_and_gradient_of_batch_norm(seed):
    rng = np.random.default_rng(seed)
    layer = BatchNormDense(Dense(3, 4, KEY))
    layer = jax.tree.map(lambda leaf: rng.uniform(0.2, 2, leaf.shape).astype("float32"), layer)
    for pair in compare_with_batch_norm(layer, rng.normal(size=(8, 3)), rng.normal(size=(8, 4))):
        np.testing.assert_allclose(*pair, atol=1e-4)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_moving_averages_of_each_member_ignore_optimiser_decay_and_clipping(monkeypatch, backend):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    config = mosopi.critics.V(mosopi.networks.MLP((4,), "tanh", batch_norm=True), ensemble=2)
    critic = config.build(np.zeros(3), mosopi.Box(-1, 1), KEY)
    inputs = np.random.default_rng(0).normal(2, 3, (16, 3)).astype("float32")
    optimiser = Optimiser("adam", 0.5, weight_decay=1.0, max_grad_norm=1e-3)

    def compute_loss(critic, inputs):
        return map_batch(lambda x: critic.compute_loss(x, None, 7.0), inputs)

    @jax.jit
    def take_step(critic):
        state = optimiser.init_state(critic)
        return optimiser.run_epoch(compute_loss, critic, state, inputs, 16, None)[0]

    [before], [after] = critic.torsos.layers, take_step(critic).torsos.layers
    x = inputs @ np.asarray(before.dense.weight)
    np.testing.assert_allclose(after.mean.average, 0.1 * x.mean(1), atol=1e-5)
    np.testing.assert_allclose(after.variance.average, 0.9 + 0.1 * (x**2).mean(1), rtol=1e-5)
    assert abs(after.gain).min() > 0.1
