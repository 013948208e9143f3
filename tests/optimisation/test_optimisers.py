import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mosopi_jax as mosopi
from mosopi_jax.config.overrides import serialise_config
from mosopi_jax.numerics.trees import sample_permutation
from mosopi_jax.optimisation.optimisers import Optimiser
from mosopi_jax.optimisation.schedules import compute_schedule_factor

DATASET = np.random.default_rng(0).normal(size=(12, 3)).astype("float32")
WEIGHTS = np.array([1.0, -2.0, 3.0], "float32")


def compute_loss(weights, batch):
    return ((batch @ weights - 1) ** 2).mean()


def run_epoch(optimiser):
    state = optimiser.init_state(WEIGHTS)
    return optimiser.run_epoch(compute_loss, jnp.asarray(WEIGHTS), state, DATASET, 4, None)[0]


def make_scheduled_sgd(learning_rate):
    return optax.sgd(optax.exponential_decay(learning_rate, 1, 0.5), momentum=0.9)


@pytest.mark.parametrize(
    ("optimiser", "reference"),
    [
        (Optimiser("adam", 0.1, 0.5), optax.adamw(0.1, weight_decay=0.5)),
        (
            Optimiser("sgd", 0.1, 0, 0.3),
            optax.chain(optax.clip_by_global_norm(0.3), optax.sgd(0.1)),
        ),
        (Optimiser(make_scheduled_sgd, 0.1), make_scheduled_sgd(0.1)),
    ],
)
def test_epoch_matches_optax_on_each_minibatch(optimiser, reference):
    expected, state = WEIGHTS, reference.init(WEIGHTS)
    for batch in DATASET.reshape(3, 4, 3):
        updates, state = reference.update(jax.grad(compute_loss)(expected, batch), state, expected)
        expected = expected + updates
    np.testing.assert_allclose(run_epoch(optimiser), expected, rtol=1e-5)


def test_every_named_optimiser_traces_with_a_mapped_learning_rate():
    for name in mosopi.greedy.Clip.__dataclass_fields__["optimiser"].metadata["choices"]:
        run_with_rate = jax.vmap(
            lambda rate, name=name: run_epoch(Optimiser(name, rate, 0.1, rate))
        )
        assert jax.eval_shape(run_with_rate, np.ones(2, "float32")).shape == (2, 3)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (optax.sgd, "sgd"),
        ("RMSprop", "rmsprop"),
        ("optax:lion", "lion"),
        (make_scheduled_sgd, None),
    ],
)
def test_optimiser_round_trips_through_json(value, expected):
    algo = mosopi.configure(mosopi.Algorithm(), {"greedy.optimiser": value})
    assert algo.greedy.optimiser == (expected or value)
    assert mosopi.configure(mosopi.Algorithm(), serialise_config(algo)) == algo


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"evaluation.optimiser": "adamm"}, "did you mean 'adam"),
        (
            {"evaluation.optimiser": optax.adam(1e-3)},
            "must be a name or a function; got a GradientTransformation",
        ),
        ({"greedy.max_grad_norm": 0}, "must be above 0"),
        ({"schedule": 3}, "must be a name or a function"),
    ],
)
def test_invalid_optimiser_settings_are_rejected(overrides, message):
    with pytest.raises(mosopi.InputError, match=message):
        mosopi.configure(mosopi.Algorithm(), overrides)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("cosine", (2 + 2**0.5) / 4), ("linear", 0.75), (optax.exponential_decay(1, 0.25, 0.5), 0.5)],
)
def test_schedule_is_rescaled_to_the_final_factor(schedule, expected):
    assert compute_schedule_factor(schedule, 0.25, 0.1) == pytest.approx(0.1 + 0.9 * expected)


@pytest.mark.parametrize("count", [1, 2, 7, 2048, 2049])
def test_permutation_contains_every_index_once(count):
    assert sorted(sample_permutation(count, jax.random.key(count)).tolist()) == list(range(count))


def test_permutations_are_uniformly_distributed():
    keys = jax.random.split(jax.random.key(0), 12_000)
    orders = jax.vmap(lambda key: sample_permutation(4, key))(keys)
    _, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(counts) == 24
    assert ((counts - 500) ** 2 / 500).sum() < 49.7  # chi-squared with 23 degrees, at 0.999
