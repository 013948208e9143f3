"""`configure`, and the parsing of the values that it takes."""

import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from probes import TargetTrackingEnv

import mosopi_jax as mosopi
from mosopi_jax.config.overrides import flatten_overrides
from mosopi_jax.config.parsing import parse_int

MOPPO = mosopi.presets.moppo(TargetTrackingEnv())


@pytest.mark.parametrize("text", ["100000", "100_000", "1e5", "1E5", "100k", "0.1M", " 100K ", 1e5])
def test_parse_int_accepts_separators_exponents_and_suffixes(text):
    assert parse_int(text, "steps") == 100_000


@given(st.integers(0, 10**20))
def test_parse_int_is_exact_for_large_integers(number):
    assert parse_int(f"{number:_}", "steps") == number
    assert parse_int(f"{number}k", "steps") == 1000 * number


@given(st.floats(0, 1, exclude_max=True))
def test_configure_round_trips_float_repr(gamma):
    assert mosopi.configure(MOPPO, {"gamma": repr(gamma)}).gamma == gamma


def test_configure_parses_paths_and_values_in_any_spelling():
    overrides = {
        "Greedy": "Trust-Region",
        "greedy.KL": "2e-2",
        "critic": {"network": {"hidden": "32x16", "Activation": "TANH", "normalise": "No"}},
        "num-envs": "1k",
    }
    algo = mosopi.configure(MOPPO, overrides)
    assert algo.greedy == mosopi.greedy.TrustRegion(kl=0.02)
    assert algo.critic.network == mosopi.networks.MLP((32, 16), "tanh", False)
    assert algo.num_envs == 1000


def test_new_component_inherits_only_fields_of_common_base_class():
    original = mosopi.configure(MOPPO, {"greedy.epochs": 7, "policy": "categorical"})
    replaced_step = mosopi.configure(original, {"greedy": "hard"}).greedy
    assert (replaced_step.epochs, replaced_step.epsilon) == (7, 0)
    assert mosopi.configure(original, {"greedy": "clip"}) == original


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"gama": 1}, "did you mean 'gamma'"),
        ({"epsilon": 1}, "did you mean 'greedy.epsilon'"),
        ({"greedy.epsilom": 1}, "did you mean 'greedy.epsilon'"),
        ({"gredy.epsilon": 1}, "did you mean 'greedy.epsilon'"),
        ({"greedy": "clipp"}, "did you mean 'clip'"),
        ({"greedy": "mixture", "greedy.epsilon": 1}, "unknown field of mixture 'greedy.epsilon'"),
        ({"xyzzy": 1}, "unknown field 'xyzzy'; see `mosopi train --help`$"),
        ({"greedy.xyzzy_xyzzy_xyzzy": 1}, "see `mosopi train --help`$"),
        ({"gamma": 1}, "gamma must be at least 0 and below 1; got 1"),
        ({"gamma": "nan"}, "gamma must be a finite number"),
        ({"gamma": True}, "gamma must be a finite number"),
        ({"gamma": "0,9"}, "comma is ambiguous"),
        ({"gamma.x": 1}, "gamma is a value"),
        ({"greedy.epsilon": -1}, "greedy.epsilon must be above 0"),
        ({"evaluation.m": 2.5}, "evaluation.m must be an integer"),
        ({"num_envs": "1e99"}, "num_envs must be a finite number"),
        ({"policy.network.hidden": "8,0"}, "policy.network.hidden must be at least 1"),
        ({"greedy.pathwise": "maybe"}, "true or false"),
        ({"policy.network": "custom"}, "policy.network.make has no default"),
        ({"greedy": "json:dumps"}, "must be a subclass of Greedy"),
        ({"greedy": mosopi.Temperature()}, "must be a subclass of Greedy"),
        ({"greedy.epsilon": 0.1, "greedy": {"Epsilon": 0.2}}, "given twice"),
    ],
)
def test_configure_rejects_invalid_override(overrides, message):
    with pytest.raises(mosopi.InputError, match=message):
        mosopi.configure(MOPPO, overrides)


def test_component_constructor_validates_range_and_type():
    with pytest.raises(mosopi.InputError, match=r"Clip\.epsilon must be above 0"):
        mosopi.greedy.Clip(epsilon=0.0)
    with pytest.raises(mosopi.InputError, match="must be an integer"):
        mosopi.Algorithm(num_envs=1e3)


def test_component_instance_inherits_same_fields_as_component_name():
    algo = mosopi.presets.moppo(TargetTrackingEnv())
    by_name = mosopi.configure(algo, {"greedy": "mixture", "greedy.rate": 0.5})
    assert mosopi.configure(algo, {"greedy": mosopi.greedy.Mixture(rate=0.5)}) == by_name
    assert by_name.greedy.weight_decay == algo.greedy.weight_decay > 0
    explicit_step = mosopi.configure(
        algo, {"greedy": mosopi.greedy.Mixture(weight_decay=0.0)}
    ).greedy
    assert (explicit_step.weight_decay, explicit_step.learning_rate) == (
        0,
        algo.greedy.learning_rate,
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mosopi.greedy.Clip(epsilon="abc"), "Clip.epsilon must be a number"),
        (lambda: mosopi.greedy.Clip(epochs=None), "Clip.epochs must be an integer"),
        (lambda: mosopi.greedy.Clip(pathwise="no"), "Clip.pathwise must be a bool"),
        (lambda: mosopi.networks.MLP("64"), "MLP.hidden must be an integer"),
        (lambda: mosopi.Algorithm(greedy="clip"), "must be an instance of Greedy"),
        (lambda: mosopi.Algorithm(num_envs=10**9), "num_envs x rollout_length must be below"),
        (
            lambda: flatten_overrides(
                functools.reduce(lambda inner, _: {"a": inner}, range(2000), 1)
            ),
            "deep",
        ),
    ],
)
def test_invalid_argument_raises_input_error(build, message):
    with pytest.raises(mosopi.InputError, match=message):
        build()
