"""The keyword arguments of `make`, and their spelling on the command line."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from probes import CurriculumEnv

from mosopi_jax import InputError, make
from mosopi_jax.config.parsing import parse_literal
from mosopi_jax.envs.registry import is_same_task

RECEIVED_ARGUMENTS = {}
TYPED_ENV = f"{__name__}:make_typed_env"


type Bounds = tuple[float, float]


def make_typed_env(
    weight: float = 1.0,
    count: int = 1,
    bounds: Bounds | None = None,
    mode: Literal["easy", "hard"] = "easy",
    sizes: list[int] | None = None,
    names: Sequence[str] = (),
    label: int | str = 0,
    model: Path | None = None,
    asset: str | Path = "",
    quoted: "float" = 1,
    enabled=False,
    scale=1,
    untyped=None,
):
    RECEIVED_ARGUMENTS.update(locals())
    return CurriculumEnv()


def make_open_env(size: "UndefinedType" = 2.0, **arguments):  # noqa: F821
    RECEIVED_ARGUMENTS.update(arguments, size=size)
    return CurriculumEnv()


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("weight", 2, 2.0),
        ("weight", np.float32(0.5), 0.5),
        ("count", 1e3, 1000),
        ("count", "2k", 2000),
        ("bounds", [0, math.inf], (0.0, math.inf)),
        ("bounds", None, None),
        ("mode", "hard", "hard"),
        ("sizes", np.arange(2), [0, 1]),
        ("names", ["a"], ("a",)),
        ("label", "1", "1"),
        ("model", "robot.xml", Path("robot.xml").absolute()),
        ("asset", __file__, Path(__file__)),
        ("asset", "no-such-file", "no-such-file"),
        ("quoted", 2, 2.0),
        ("enabled", "yes", True),
        ("scale", 0.5, 0.5),
        ("untyped", [[1], {"a": None}], ((1,), {"a": None})),
    ],
)
def test_function_receives_converted_argument_again_when_rebuilt(name, value, expected):
    env = make(TYPED_ENV, **{name.upper(): value})
    assert repr(RECEIVED_ARGUMENTS.pop(name)) == repr(expected)
    assert list(env.make_arguments) == [name]
    assert make(env.name, **env.make_arguments).make_arguments == env.make_arguments
    assert repr(RECEIVED_ARGUMENTS[name]) == repr(expected)


def test_function_with_variadic_keywords_receives_any_name():
    make(f"{__name__}:make_open_env", size=3, **{"reward.scale": 0})
    assert repr((RECEIVED_ARGUMENTS["size"], RECEIVED_ARGUMENTS["reward.scale"])) == "(3.0, 0)"


def test_environment_class_takes_its_fields_as_arguments():
    assert make("probes:CurriculumEnv", increment=2).increment == 2


@pytest.mark.parametrize(
    ("env_name", "arguments", "message"),
    [
        (TYPED_ENV, {"wieght": 1}, "unknown .* argument 'wieght'; did you mean 'weight'"),
        (TYPED_ENV, {"weight": "heavy"}, "weight must be a number; got 'heavy'"),
        (TYPED_ENV, {"weight": True}, "weight must be a number; got True"),
        (TYPED_ENV, {"weight": None}, "weight must be a number; got None"),
        (TYPED_ENV, {"weight": math.nan}, "weight must consist of .*; got nan"),
        (TYPED_ENV, {"count": 1.5}, "count must be an integer; got 1.5"),
        (TYPED_ENV, {"enabled": 2}, "enabled must be true or false; got 2"),
        (TYPED_ENV, {"bounds": [1]}, r"bounds must be of type Bounds \| None"),
        (TYPED_ENV, {"names": "ab"}, "names must be of type"),
        (TYPED_ENV, {"mode": "medium"}, "mode must be of type .*'easy', 'hard'"),
        (TYPED_ENV, {"untyped": print}, "untyped must consist of .* config.json"),
        ("FrozenLake-v1", {"size": 1}, "FrozenLake-v1 takes no arguments; got size"),
        ("Hopper-v5", {"randomisation_ranges": []}, "Hopper-v5 .*randomisation_ranges"),
    ],
)
def test_invalid_argument_raises_input_error(env_name, arguments, message):
    with pytest.raises(InputError, match=message):
        make(env_name, **arguments)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("ab '\"\\"),
    lambda items: st.lists(items) | st.dictionaries(st.text("ab"), items),
    max_leaves=5,
)


@given(JSON_VALUES)
def test_parse_literal_inverts_json_and_repr(value):
    assert parse_literal(json.dumps(value)) == parse_literal(repr(value)) == value


@pytest.mark.parametrize(
    "text", ["hard", "robot.xml", "/a/b c.xml", "a=b", "", "f(1)", "2027-01-07"]
)
def test_parse_literal_keeps_other_text(text):
    assert parse_literal(text) == text


@pytest.mark.parametrize(
    ("name", "other_name", "expected"),
    [
        ("Hopper-v5", "hopper-v5+mass=1..2", True),
        ("Hopper-v5", "Ant-v5", False),
        ("/old/robot.py:make", "moved.robot:make", True),
        ("robot.py:make", "robot.py:make_rough", False),
    ],
)
def test_is_same_task_ignores_randomisation_and_file_location(name, other_name, expected):
    assert is_same_task(name, other_name) == expected
