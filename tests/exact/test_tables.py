import gymnasium
import numpy as np
import pytest
from exact.oracle import densify_table, load_gymnasium_mdp
from numpy.testing import assert_allclose, assert_array_equal

from mosopi_jax import exact
from mosopi_jax.errors import InputError

SWAP_TRANSITIONS = np.array([[[0.0, 1.0]], [[1.0, 0.0]]])


@pytest.mark.parametrize("name", exact.TOY_TEXT)
def test_toy_text_table_matches_gymnasium(name):
    actual, expected = densify_table(exact.load(name.lower())), load_gymnasium_mdp(name)
    assert len(actual.start) == gymnasium.make(name).observation_space.n
    for field, array in vars(expected).items():
        assert_array_equal(getattr(actual, field), array)


def test_named_garnet_matches_pinned_values():
    table = exact.load("garnet:100x5")
    assert table.successor[99, 4].tolist() == [28, 35, 33]
    assert table.probability[99, 4, 0] == 0.004787385241172171
    assert table.reward[99, 4, 0] == 0.6197720842759777


@pytest.mark.parametrize("successors", [1, 4, 10])
def test_garnet_samples_distinct_successors_uniformly(successors):
    transitions = densify_table(exact.garnet(10, 100, successors, seed=1)).transitions
    assert_allclose(transitions.sum(-1), 1)
    assert_array_equal((transitions > 0).sum(-1), successors)
    assert_allclose((transitions > 0).mean((0, 1)), successors / 10, atol=0.05)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Taxi-v3", "did you mean 'Taxi-v4'"),
        ("garnet", "STATESxACTIONS"),
        ("garnet:10x-2", "STATESxACTIONS"),
        ("garnet:0x2", "states must be at least 1 and at most 2,000; got 0"),
        ("garnet:999999999x2", "states must be at least 1 and at most 2,000"),
        ("garnet:5x101", "actions must be at least 1 and at most 100"),
    ],
)
def test_load_rejects_invalid_name(name, message):
    with pytest.raises(InputError, match=message):
        exact.load(name)


def test_from_arrays_preserves_transitions_rewards_and_start():
    rng = np.random.default_rng(0)
    transitions = rng.random((6, 2, 6)) * (rng.random((6, 2, 6)) < 0.4) + np.eye(6)[:, None]
    transitions /= transitions.sum(-1, keepdims=True)
    rewards, terminated = rng.normal(size=(6, 2, 6)), np.arange(6) == 4
    dense_mdp = densify_table(exact.from_arrays(transitions, rewards, np.eye(6)[2], terminated))
    assert_allclose(dense_mdp.transitions, transitions * ~terminated)
    assert_allclose(dense_mdp.rewards, (transitions * rewards).sum(-1))
    assert_array_equal(dense_mdp.start, np.eye(6)[2])


def test_from_arrays_renormalises_float32_probabilities():
    table = exact.from_arrays(np.full((3, 1, 3), 1 / 3, np.float32), np.ones((3, 1)))
    assert_allclose(table.probability.sum(-1), 1, rtol=1e-15)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"transitions": SWAP_TRANSITIONS * [1, 0.9]},
            r"transitions\[0, 0\] is not a .* sums to 0.9",
        ),
        ({"transitions": 2 * SWAP_TRANSITIONS - 0.5}, "contains -0.5"),
        ({"transitions": SWAP_TRANSITIONS * np.nan}, "transitions must be finite"),
        ({"transitions": SWAP_TRANSITIONS[:, 0]}, r"shape \(states, actions, states\)"),
        ({"transitions": [[1], [1, 2]]}, "array of numbers"),
        ({"rewards": [1, 2]}, r"rewards must have shape \(2, 1\) or \(2, 1, 2\)"),
        ({"start": [1, 1]}, "start is not a distribution: it sums to 2"),
        ({"terminated": [0, 0.5]}, "only True and False"),
    ],
)
def test_from_arrays_rejects_invalid_arrays(overrides, message):
    with pytest.raises(InputError, match=message):
        exact.from_arrays(
            **{"transitions": SWAP_TRANSITIONS, "rewards": np.ones((2, 1))} | overrides
        )
