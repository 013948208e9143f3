"""Reading transitions from arrays and files, and their layout in the replay buffer."""

import json
import pathlib
import types

import gymnasium
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from probes import assert_trees_close

import mosopi_jax as mosopi
from mosopi_jax import Box, Discrete, MultiDiscrete, Tensor

STEPS = 6


def describe_env(observation_space, action_space):
    return types.SimpleNamespace(observation_space=observation_space, action_space=action_space)


ENV = describe_env(Tensor((2,)), Box(-1, 3))


def make_arrays(**changes):
    """Return a terminated episode of two steps, a truncated one of three, and one more step."""
    observations = np.array([[0, 0], [0, 1], [1, 0], [1, 1], [1, 2], [2, 0]], float)
    arrays = {
        "observations": observations,
        "actions": np.linspace(-1, 3, STEPS)[:, None],
        "rewards": np.arange(STEPS, dtype=float),
        "next_observations": observations + np.array([0, 1]),
        "terminals": np.arange(STEPS) == 1,
        "timeouts": np.arange(STEPS) == 4,
    }
    return {key: value for key, value in (arrays | changes).items() if value is not None}


def replace_value(key, index, value):
    array = make_arrays()[key].astype(float)
    array[index] = value
    return {key: array}


def test_file_keeps_values_and_episode_ends(tmp_path):
    arrays = make_arrays()
    np.savez(tmp_path / "data.npz", **arrays, **{"metadata/policy": {"unread": "object"}})
    dataset = mosopi.load_dataset(tmp_path / "data.npz", ENV)
    for key in ("observations", "actions", "rewards", "next_observations", "terminals"):
        np.testing.assert_allclose(getattr(dataset, key), arrays[key], atol=1e-6)
    assert dataset.timeouts.tolist() == [0, 0, 0, 0, 1, 1]
    with np.load(tmp_path / "data.npz") as file:
        for source in (file, dataset):
            assert_trees_close(mosopi.load_dataset(source, ENV), dataset)


@pytest.mark.parametrize(
    "changes",
    [
        {"observations": None, "Obs": make_arrays()["observations"].tolist()},
        {"terminals": None, "terminated": [0.0, 1, 0, 0, 0, 0]},
        {"terminals": None, "dones": [0, 1, 0, 0, 1, 0]},
        {"timeouts": None, "done": [0, 1, 0, 0, 1, 0]},
        {"timeouts": None},  # the observations jump at the truncation
        {"timeouts": [0, 1, 0, 0, 1, 0]},  # a termination takes precedence
        {"actions": np.linspace(-1, 3, STEPS), "rewards": np.arange(STEPS, dtype=">i8")[:, None]},
        replace_value("actions", -1, 3 + 1e-6),
    ],
)
def test_other_spellings_give_the_same_dataset(changes):
    expected = mosopi.load_dataset(make_arrays(), ENV)
    assert_trees_close(mosopi.load_dataset(make_arrays(**changes), ENV), expected)


def test_dones_alone_are_terminations_with_a_warning():
    arrays = make_arrays(terminals=None, timeouts=None, dones=[0, 1, 0, 0, 1, 0])
    with pytest.warns(UserWarning, match="every done is read as a termination"):
        assert mosopi.load_dataset(arrays, ENV).terminals.tolist() == [0, 1, 0, 0, 1, 0]


def test_steps_without_a_known_next_observation_are_dropped():
    dataset = mosopi.load_dataset(make_arrays(next_observations=None), ENV)
    assert dataset.rewards.tolist() == [0, 1, 2, 3]
    assert dataset.terminals.tolist() == [0, 1, 0, 0]
    assert dataset.timeouts.tolist() == [0, 0, 0, 1]
    assert dataset.next_observations[[0, 2, 3]].tolist() == [[0, 1], [1, 1], [1, 2]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": None}, "rewards is missing; the keys are actions, next_obs"),
        ({"terminals": None}, "terminals is missing"),
        ({"next_observations": None, "timeouts": None}, "next_observations and timeouts are both"),
        ({"obs": np.zeros((STEPS, 2))}, "obs and observations both mean observations"),
        ({"observations": np.zeros((STEPS, 3))}, r"observations .* \(steps, 2\); got \(6, 3\)"),
        ({"rewards": np.zeros((STEPS, 2))}, r"rewards must have shape \(steps,\); got \(6, 2\)"),
        ({"rewards": 1.0}, "rewards must have shape"),
        ({"rewards": np.zeros(5)}, "rewards has 5 steps, and observations has 6"),
        ({"observations": np.zeros((0, 2))}, "observations has no steps"),
        ({"observations": [[0, 0], [0]]}, "observations is not an array of numbers"),
        ({"rewards": np.array(["1"] * STEPS)}, "rewards must be an array of numbers"),
        (replace_value("next_observations", (3, 1), np.nan), r"next_observations\[3, 1\] is nan"),
        (replace_value("rewards", 2, 1e300), r"finite in float32.*rewards\[2\] is 1e\+300"),
        (replace_value("actions", 4, 3.1), r"from -1.0 to 3.0.*actions\[4, 0\] is 3.09"),
        (replace_value("terminals", 0, 0.99), r"terminals must be 0 or 1; terminals\[0\] is 0.99"),
        ({"log_probs": np.full(STEPS, -np.inf)}, r"log_probs\[0\] is -inf"),
    ],
)
def test_invalid_arrays_are_refused_by_name(changes, message, compiled):
    with pytest.raises(mosopi.InputError, match=message):
        mosopi.load_dataset(make_arrays(**changes), ENV)
    assert not compiled


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, None),
        ({"actions": [[1, 4]]}, r"from \[0, 5\] to \[1, 7\].*actions\[0, 1\] is 4"),
        ({"actions": [[0.5, 5]]}, "actions must be integers"),
        ({"observations/arm/cell": [3]}, "observations/arm/cell must be from 0 to 2"),
        ({"observations/image": np.full((1, 2, 2), 256)}, "integers that fit in uint8"),
        ({"next_observations/image": None}, "next_observations/image is missing"),
    ],
)
def test_nested_and_discrete_spaces_are_checked(changes, message):
    space = {"image": Tensor((2, 2), "uint8"), "arm": {"cell": Discrete(3)}}
    env = describe_env(space, MultiDiscrete([2, 3], start=[0, 5]))
    arrays = {"actions": [[1, 7]], "rewards": [0], "terminals": [1]}
    for key in ("observations", "next_observations"):
        arrays |= {f"{key}/image": np.full((1, 2, 2), 255.0), f"{key}/arm/cell": [2]}
    if message:
        with pytest.raises(mosopi.InputError, match=message):
            mosopi.load_dataset(arrays | changes, env)
    else:
        assert mosopi.load_dataset(arrays, env).observations["image"].dtype == np.uint8


class TouchWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def test_object_array_is_refused_without_unpickling(tmp_path):
    rewards = np.array([TouchWhenUnpickled(tmp_path / "marker")] * STEPS)
    np.savez(tmp_path / "data.npz", **make_arrays(rewards=rewards))
    with pytest.raises(mosopi.InputError, match=r"data\.npz: rewards .* never unpickled"):
        mosopi.load_dataset(tmp_path / "data.npz", ENV)
    assert not (tmp_path / "marker").exists()


def test_unreadable_sources_are_refused(tmp_path):
    np.savez_compressed(tmp_path / "data.npz", **make_arrays())
    data = (tmp_path / "data.npz").read_bytes()
    (tmp_path / "truncated.npz").write_bytes(data[:-40])
    (tmp_path / "corrupt.npz").write_bytes(data[:90] + bytes(20) + data[110:])
    np.save(tmp_path / "array.npy", np.zeros(3))
    for name in ("truncated.npz", "corrupt.npz", "array.npy"):
        with pytest.raises(mosopi.InputError, match=f"{name}: this is not a readable .npz"):
            mosopi.load_dataset(tmp_path / name, ENV)
    with pytest.raises(mosopi.InputError, match=r"absent\.npz: No such file"):
        mosopi.load_dataset(tmp_path / "absent.npz", ENV)
    with pytest.raises(mosopi.InputError, match="neither a run"):
        mosopi.load_dataset(tmp_path, ENV)
    with pytest.raises(mosopi.InputError, match="dataset_run needs a run directory"):
        mosopi.load_dataset(tmp_path / "data.npz", ENV, run=0)
    with pytest.raises(mosopi.InputError, match="must be a path or a dictionary"):
        mosopi.load_dataset(3, ENV)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari_dataset_equals_the_recorded_steps(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    collector = minari.DataCollector(gymnasium.make("CartPole-v1", max_episode_steps=12))
    steps = []
    for seed in range(4):
        (observation, _), done = collector.reset(seed=seed), False
        while not done:
            action = np.int64(len(steps) % 2 * seed % 2)
            next_observation, reward, terminated, truncated, _ = collector.step(action)
            steps.append((observation, action, reward, next_observation, terminated, truncated))
            observation, done = next_observation, terminated or truncated
    collector.create_dataset("cartpole/mixed-v0")
    expected = list(map(np.array, zip(*steps, strict=True)))
    assert expected[-2].any() and expected[-1].any()

    env, directory = describe_env(Tensor((4,)), Discrete(2)), tmp_path / "cartpole/mixed-v0"
    for source in ("minari:cartpole/mixed-v0", directory, directory / "data"):
        assert_trees_close(mosopi.load_dataset(source, env), expected)
    with pytest.raises(mosopi.InputError, match="minari download absent-v0"):
        mosopi.load_dataset("minari:absent-v0", env)

    # Minari would build the environment that the metadata names, to get the missing space.
    metadata = json.loads((directory / "data/metadata.json").read_text())
    del metadata["action_space"]
    (directory / "data/metadata.json").write_text(json.dumps(metadata))
    with pytest.raises(mosopi.InputError, match="has no action_space"):
        mosopi.load_dataset(directory, env)


@given(st.integers(0, 1000))
def test_rows_hold_each_step_once_and_never_join_episodes(seed):
    generator, step_count, env_count = np.random.default_rng(seed), 21, 4
    labels = np.arange(step_count, dtype=float)
    terminals, timeouts, is_jump = generator.random((3, step_count)) < 0.15
    arrays = {
        "observations": labels,
        "actions": generator.uniform(-1, 3, step_count),
        "rewards": labels,
        "next_observations": labels + 1 + is_jump / 2,
        "terminals": terminals,
        "timeouts": timeouts,
        "log_probs": np.full(step_count, np.log(1 / 4)),
    }
    dataset = mosopi.load_dataset(arrays, describe_env(Tensor(()), ENV.action_space))
    get_rows = jax.jit(type(dataset).get_rows, static_argnums=(2, 3))
    rows = jax.device_get(get_rows(dataset, np.arange(-2, 6), env_count, ENV.action_space, 0.0))
    assert sorted(rows.reward[rows.valid]) == list(labels)
    assert rows.done[-1].all()
    for row, env in np.argwhere(rows.valid):
        index = int(rows.reward[row, env])
        assert rows.terminated[row, env] == terminals[index]
        assert rows.normalised_action[row, env] == pytest.approx(
            [(arrays["actions"][index] - 1) / 2], abs=1e-6
        )
        if row < 7 and index < step_count - 1:
            assert rows.done[row, env] == (terminals | timeouts | is_jump)[index]
            assert rows.reward[row + 1, env] == index + 1
    np.testing.assert_allclose(rows.behaviour_log_prob, np.log(1 / 2), atol=1e-6)  # uniform
