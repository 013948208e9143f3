"""Public constructors reject invalid arguments with an `InputError` that names them."""

import dataclasses
import json
import math
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from probes import TargetTrackingEnv

from mosopi_jax import Algorithm, Box, Discrete, InputError, Tensor, configure, exact
from mosopi_jax.envs.table import TableEnvironment
from mosopi_jax.greedy import Clip
from mosopi_jax.models.networks import MLP, Custom
from mosopi_jax.part import Part
from mosopi_jax.validation import check_range

pytestmark = pytest.mark.filterwarnings("ignore:A JAX array is being set as static")

TABLE = exact.garnet(4, 2)
POLICY, VALUES = np.full((4, 2), 0.5), np.zeros(4)
ALGO = exact.MoSoPI(gamma=0.5)


class UndeclaredFields(Part):
    count: int = 1
    scale: float = math.inf
    widths: tuple[int, ...] = ()
    deferred: "int" = 1


class UnannotatedLengthEnv(TargetTrackingEnv):
    episode_length = 200


def replace_table_arrays(**arrays):
    return dataclasses.replace(TABLE, **arrays)


INVALID_CALLS = {
    "Discrete.n must be at least 1": lambda: Discrete(0),
    "Discrete.n must be an integer; got 2.0": lambda: Discrete(2.0),
    "Discrete.n must be an integer; got True": lambda: Discrete(True),
    "Box.low must be a number or a non-empty array": lambda: Box("0", 1),
    "Box.high must be a number or a non-empty array": lambda: Box(0, [[1], [1, 2]]),
    "Box.high must be a finite number; got inf": lambda: Box(0, math.inf),
    "Box.high must be finite in float32": lambda: Box(0, 1e39),
    "Box.size must be at least 1": lambda: Box(0, 1, 0),
    "must be equal or 1; got 2, 1 and 3": lambda: Box([0, 0], 1, 3),
    "Box.low must be below Box.high": lambda: Box(1, 1 + 1e-12),
    "Tensor.shape must be a sequence of integers; got 3": lambda: Tensor(3),
    "Tensor.shape[1] must be at least 0": lambda: Tensor((2, -1)),
    "Tensor.dtype must be a boolean, integer or float dtype": lambda: Tensor((), "flaot32"),
    "TargetTrackingEnv.episode_length must be at least 1": lambda: TargetTrackingEnv(
        episode_length=0
    ),
    "episode_length must be an integer": lambda: TableEnvironment(TABLE, episode_length=1e3),
    "TargetTrackingEnv.episode_length must be an integer": lambda: (
        TargetTrackingEnv().replace_fields(episode_length=None)
    ),
    "episode_length = 200 has no effect": UnannotatedLengthEnv,
    "TargetTrackingEnv.name must be a str; got 3": lambda: TargetTrackingEnv(name=3),
    "Custom.make must be callable; got 3": lambda: Custom(make=3),
    "Custom.make must accept (inputs, key)": lambda: Custom(make=lambda inputs: None),
    "num_envs must be an integer; got True": lambda: Algorithm(num_envs=True),
    "num_envs x rollout_length": lambda: Algorithm(num_envs=np.int32(2**30)),
    "Algorithm.name must be a str": lambda: Algorithm(name=np.True_),
    "MLP.hidden must be an integer; got {8}": lambda: MLP({8}),
    "Clip.epsilon must be a number; got True": lambda: Clip(epsilon=True),
    "Clip.epsilon must be a finite number": lambda: Clip(epsilon=10**400),
    "Clip.epsilon must be above 0": lambda: Clip(epsilon=np.array([0.1, -1])),
    "UndeclaredFields.count must be an integer": lambda: UndeclaredFields(count=2.5),
    "UndeclaredFields.scale must be a number; got nan": lambda: UndeclaredFields(scale=math.nan),
    "UndeclaredFields.widths must be a tuple of integers": lambda: UndeclaredFields(widths=3),
    "UndeclaredFields.deferred must be an integer": lambda: UndeclaredFields(deferred="1"),
    "overrides must be a mapping": lambda: configure(MLP(), ["hidden"]),
    "path of an override must be a string": lambda: configure(MLP(), {1: 2}),
    "part must be an Algorithm": lambda: configure("moppo", {}),
    "hidden must have no thousands separator": lambda: configure(MLP(), {"hidden": "1,024"}),
    "make must be an import path": lambda: configure(Custom(max), {"make": "build"}),
    "rate must be a number; got '0.5'": lambda: exact.Mixture("0.5"),
    "greedy must be an instance of exact.Greedy": lambda: exact.MoSoPI(Clip()),
    "m must be a number; got None": lambda: exact.MoSoPI(m=None),
    "states must be an integer": lambda: exact.garnet("4", 2),
    "seed must be at least 0": lambda: exact.garnet(4, 2, seed=-1),
    "name must be a string": lambda: exact.load(None),
    "rewards must be an array of numbers": lambda: exact.from_arrays([[[1]]], np.array([[1j]])),
    "probability[0, 0] is not a distribution": lambda: replace_table_arrays(
        probability=TABLE.reward
    ),
    "successor must be at least 0 and below 4": lambda: replace_table_arrays(
        successor=TABLE.successor + 1
    ),
    "successor must have an integer dtype": lambda: replace_table_arrays(successor=TABLE.reward),
    "reward must have the shape of probability": lambda: replace_table_arrays(reward=POLICY),
    "reward must be a finite number": lambda: replace_table_arrays(reward=TABLE.reward + np.inf),
    "terminated must hold only True and False": lambda: replace_table_arrays(
        terminated=TABLE.reward
    ),
    "start must be a NumPy or JAX array": lambda: replace_table_arrays(start=None),
    "table must be an instance of exact.Table": lambda: exact.optimal_values("Taxi-v4", 0.9),
    "policy[0] is not a distribution": lambda: exact.evaluate(TABLE, POLICY * np.nan, 0.9),
    "gamma must be a scalar": lambda: exact.evaluate(TABLE, POLICY, np.full(3, 0.9)),
    "temperature must be at least 0": lambda: exact.evaluate(TABLE, POLICY, 0.9, -1),
    "values must have shape (4,); got (3,)": lambda: exact.lookahead(TABLE, VALUES[:3], 0.9),
    "q must be an array of real numbers": lambda: exact.greedy_policy(None),
    "algo must be an instance of exact.MoSoPI": lambda: exact.solve(TABLE, ALGO),
    "tolerance must be at least 0": lambda: exact.solve(ALGO, TABLE, -1e-6),
    "iterations must be at least 0": lambda: exact.run(ALGO, TABLE, -1),
    "key must be a single PRNG key": lambda: exact.run(ALGO, TABLE, 1, 0),
    "old must be an instance of exact.Iterate": lambda: exact.step(ALGO, TABLE, POLICY),
    "gamma must be at least 0 and below 1; got 1.5": lambda: exact.bounds.step_loss(1, 1, 1.5),
    "candidate must have shape": lambda: exact.bounds.surrogate(TABLE, POLICY, VALUES, 0.9),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_argument_raises_input_error(message):
    with pytest.raises(InputError, match=re.escape(message)):
        INVALID_CALLS[message]()


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (Tensor([2, 3]), Tensor((2, 3))),
        (Tensor(np.array([2, 3]), np.dtype("uint8")), Tensor((2, 3), "uint8")),
        (Tensor((np.int64(2),), jnp.bfloat16), Tensor((2,), "bfloat16")),
        (Tensor((), bool), Tensor((), "bool")),
        (Discrete(np.int64(3)), Discrete(3)),
        (Box(np.float32(-1), [1, 1], np.int64(2)), Box(-1, 1, 2)),
        (MLP(np.array([8, 4])), MLP((8, 4))),
        (
            TargetTrackingEnv().replace_fields(episode_length=np.int64(7)),
            TargetTrackingEnv(episode_length=7),
        ),
    ],
)
def test_numpy_and_list_arguments_convert_to_python_types(actual, expected):
    assert (actual, hash(actual)) == (expected, hash(expected))
    assert json.dumps(vars(actual)) == json.dumps(vars(expected))


def test_constructors_accept_tracers():
    def build(x):
        table = replace_table_arrays(reward=x * TABLE.reward)
        algo = exact.MoSoPI(exact.Mixture(x), gamma=x)
        return Clip(epsilon=x).epsilon, exact.init(algo, table).values

    epsilon, initial_values = jax.eval_shape(jax.vmap(build), np.full(3, 0.5))
    assert (epsilon.shape, initial_values.shape) == ((3,), (3, 4))


def test_table_accepts_a_batch_axis():
    assert replace_table_arrays(reward=np.stack([TABLE.reward] * 5)).n_states == 4


SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-3, 9),
    st.just(10**30),
    st.floats(),
    st.sampled_from(["", "1", "int8"]),
)
ARGUMENTS = SCALARS | st.lists(SCALARS, max_size=2) | SCALARS.map(np.array)


@given(st.lists(ARGUMENTS, min_size=3, max_size=3))
def test_constructors_return_or_raise_input_error(arguments):
    constructors = [
        *(Discrete, Tensor, MLP, Custom, exact.Hard, exact.MoSoPI, TableEnvironment),
        lambda value: Tensor((), value),
        lambda value: Box(value, 10),
        lambda value: Box(0, 1, value),
        lambda value: TargetTrackingEnv(episode_length=value),
        lambda value: Clip(epsilon=value),
        lambda value: Clip(epochs=value),
        lambda value: exact.MoSoPI(m=value),
        lambda value: exact.garnet(value, 2),
    ]
    for argument in arguments:
        for constructor in constructors:
            try:
                instance = constructor(argument)
            except InputError:
                continue
            is_space = isinstance(instance, Box | Discrete | Tensor)
            hash(instance if is_space else jax.tree.structure(instance))


@given(st.floats() | st.integers(), st.integers(-2, 2))
def test_check_range_agrees_with_comparison(value, limit):
    if limit < value < math.inf:
        check_range(value, "x", above=limit)
    else:
        with pytest.raises(InputError, match=f"x must be .*; got {re.escape(str(value))}"):
            check_range(value, "x", above=limit)


def test_parsing_module_does_not_import_jax():
    code = "import sys, mosopi_jax.config.parsing; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
