"""Environment names: how `make` parses, normalises and validates them."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

from mosopi_jax.envs import check_env, make, randomise
from mosopi_jax.errors import InputError

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    ("input_name", "name"),
    [
        (" hopper_V5 ", "Hopper-v5"),
        ("frozenlake-v1", "FrozenLake-v1"),
        ("Garnet:10x2", "garnet:10x2"),
        ("hopper-v5+Mass=.5..2", "Hopper-v5+mass=0.5..2.0"),
        ("Brax:Fast", "brax:fast"),
    ],
)
def test_make_normalises_name(input_name, name):
    assert make(input_name).name == name


def test_make_options_override_defaults():
    assert make("Hopper-v5").engine == ("native" if jax.default_backend() == "cpu" else "warp")
    env = make("Reacher-v5", engine="MJX", episode_length=7)
    assert (env.engine, env.episode_length) == ("mjx", 7)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Hoper-v5", {}, "did you mean 'Hopper-v5'"),
        ("CartPole-v1", {}, "did you mean 'gymnax:CartPole-v1'"),
        ("", {}, "choose from"),
        (None, {}, "name must be a string"),
        ("brax:antt", {}, "did you mean 'ant'"),
        ("brax:ant:sprung", {}, "did you mean 'spring'"),
        ("Hopper-v5", {"engine": "nativ"}, "did you mean 'native'"),
        ("FrozenLake-v1", {"engine": "mjx"}, "no choice of engine"),
        ("Hopper-v5", {"episode_length": 0}, "episode_length must be at least 1"),
        ("Hopper-v5", {"episode_length": 2.5}, "episode_length must be an integer"),
        ("Hopper-v5", {"engine": 0}, "engine must be a string"),
        ("Hopper-v5+mas=1..2", {}, "did you mean 'mass'"),
        ("Hopper-v5+mass=2", {}, "mass must be a range LOW..HIGH, as in +mass=0.8..1.2; got '2'"),
        ("Hopper-v5+mass=2..1", {}, "0 < low <= high"),
        ("Hopper-v5+mass=0..nan", {}, "0 < low <= high"),
        ("FrozenLake-v1+mass=1..2", {}, "only a MuJoCo task"),
        ("mine.py", {}, "as in mine.py:make"),
        ("nowhere.py:make", {}, "cannot load nowhere.py:make"),
        ("builtins:dict", {}, "expected an instance of Environment"),
        ("math:sqrt", {}, "math:sqrt failed: TypeError"),
    ],
)
def test_make_reports_invalid_argument(name, options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        make(name, **options)


def test_randomise_samples_independent_factors_and_records_ranges_in_name():
    env = randomise(make("Hopper-v5"), mass=(0.5, 2), friction=[1e-5, 1])
    assert make(env.name) == env != make("Hopper-v5")
    states, _ = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(0), 500))
    mass, friction = np.asarray(states.factors["mass"]), np.asarray(states.factors["friction"])
    np.testing.assert_allclose([mass.min(), mass.mean(), mass.max()], [0.5, 1.25, 2], atol=0.03)
    assert abs(np.corrcoef(np.hstack([mass, friction]).T) - np.eye(6)).max() < 0.2


def read_example(file_name):
    """Return the code block of the manual that begins with the comment `# FILE_NAME`."""
    text = (DOCS_DIRECTORY / "own-environments.md").read_text()
    return re.search(rf"```python\n(# {file_name}\n.*?)```", text, re.DOTALL)[1]


@pytest.mark.parametrize(
    ("file_name", "engine"),
    [
        ("puck.py", "native"),
        ("corridor.py", None),
        pytest.param("puck.py", "mjx", marks=pytest.mark.slow),
        pytest.param("springy.py", None, marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore:Brax System")
def test_manual_example_is_valid_and_rebuilds_from_another_directory(
    file_name, engine, tmp_path, monkeypatch
):
    assert len(read_example(file_name).splitlines()) < 40
    (tmp_path / file_name).write_text(read_example(file_name))
    monkeypatch.chdir(tmp_path)
    env = make(f"{file_name}:make", engine=engine)
    check_env(env)
    monkeypatch.chdir(tmp_path.parent)
    rebuilt_env = make(env.name, engine=env.engine, episode_length=env.episode_length)
    assert (type(rebuilt_env), rebuilt_env.name) == (
        type(env),
        f"{tmp_path.resolve() / file_name}:make",
    )
