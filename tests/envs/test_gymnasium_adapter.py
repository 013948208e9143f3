"""Gymnasium environments behind `VectorEnvironment`, compared with plain Gymnasium."""

import re
import sys

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium_probes import CheckedEnv, MaskedCueEnv, make_checked_env
from hypothesis import given
from hypothesis import strategies as st

import mosopi_jax as mosopi
from mosopi_jax import Box, Discrete, InputError, MultiDiscrete, Tensor, make
from mosopi_jax.config.trust import require_trust
from mosopi_jax.envs import adapt, check_shapes
from mosopi_jax.envs.adapters.gymnasium import pool
from mosopi_jax.envs.adapters.gymnasium.spaces import (
    ActionConverter,
    convert_observation,
    convert_observation_space,
)
from mosopi_jax.envs.registry import get_env_import_path
from mosopi_jax.envs.vector import VectorEnvironment
from mosopi_jax.runs.execution.memory import get_max_batch_size
from mosopi_jax.spaces import get_normalised_shape
from mosopi_jax.training.initialisation import init_networks

KEYS = jax.random.split(jax.random.key(0), 3)
ACTIONS = np.zeros(3, "int32")
reset_envs = jax.jit(VectorEnvironment.reset, static_argnums=2)
step_envs = jax.jit(VectorEnvironment.step)


def make_variant(**members):
    return type("CustomEnv", (CheckedEnv,), members)


class SeedRecorder(gymnasium.Wrapper):
    def __init__(self, env, seeds):
        super().__init__(env)
        self.seeds = seeds

    def reset(self, *, seed=None, options=None):
        self.seeds += [] if seed is None else [seed]
        return super().reset(seed=seed)


@pytest.mark.parametrize(
    "is_accelerator", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["cpu", "gpu"]
)
def test_transitions_equal_those_of_plain_gymnasium(is_accelerator, trace_for_accelerator):
    if is_accelerator:
        trace_for_accelerator()
    seeds, rng = [], np.random.default_rng(0)
    env = make(lambda: SeedRecorder(gymnasium.make("CartPole-v1"), seeds), episode_length=16)
    vector_env = VectorEnvironment(env)
    state = jax.block_until_ready(reset_envs(vector_env, KEYS, 0))
    assert len(set(seeds[1:])) == 3
    references = [gymnasium.make("CartPole-v1", max_episode_steps=16) for _ in range(3)]
    observations = [x.reset(seed=seed)[0] for x, seed in zip(references, seeds[1:], strict=True)]
    endings = set()
    for actions in rng.integers(2, size=(100, 3), dtype="int32"):
        np.testing.assert_array_equal(state.episode.observation, observations)
        state, step = step_envs(vector_env, state, actions, KEYS, KEYS)
        result = jax.device_get(step.result)
        for index, reference in enumerate(references):
            observation, reward, terminated, truncated, _ = reference.step(actions[index])
            np.testing.assert_array_equal(result.observation[index], observation)
            actual = result.reward[index], result.terminated[index], result.done[index]
            assert actual == (reward, terminated, terminated or truncated)
            observations[index] = reference.reset()[0] if terminated or truncated else observation
            endings.add((terminated, truncated))
    assert endings >= {(True, False), (False, True)}


@pytest.fixture(scope="module")
def checked_env():
    """An environment, and the list of its instances."""
    instances = []

    def create():
        instances.append(CheckedEnv())
        return instances[-1]

    return make(create), instances


@pytest.fixture
def managed_env(checked_env):
    env, instances = checked_env
    instances.clear()
    with env.manage_instances() as env:
        yield VectorEnvironment(env), instances
    assert all(instance.is_closed for instance in instances)


def test_expired_state_discards_one_step_and_starts_new_episodes(managed_env):
    vector_env, instances = managed_env
    old_state = reset_envs(vector_env, KEYS, 0)
    live_state, _ = step_envs(vector_env, old_state, ACTIONS, KEYS, KEYS)
    new_state, step = step_envs(vector_env, old_state, ACTIONS, KEYS, KEYS)
    assert all(step.done) and not any(step.result.valid) and not any(step.failed)
    for state, expected_step_count in ((live_state, 2), (new_state, 1)):
        state, step = step_envs(vector_env, state, ACTIONS, KEYS, KEYS)
        assert all(step.result.valid) and state.episode.step_count[0] == expected_step_count
    assert [instance.total_step_count for instance in instances] == [2, 2, 2, 1, 1, 1]


def test_evaluation_stops_finished_instances_and_reuses_only_those(managed_env):
    vector_env, instances = managed_env
    jax.block_until_ready(reset_envs(vector_env, KEYS, 0))  # a batch that is still training
    for _ in range(2):
        state = reset_envs(vector_env, KEYS, 0)
        for _ in range(7):
            state, _ = step_envs(vector_env, state, ACTIONS, KEYS, None)
        assert state.episode.episode_return.tolist() == [5, 5, 5]
    assert [instance.total_step_count for instance in instances] == [0, 0, 0, 10, 10, 10]


def test_least_recently_used_batch_is_closed(managed_env, monkeypatch):
    monkeypatch.setattr(pool, "MAX_BATCH_COUNT", 2)
    vector_env, instances = managed_env
    first_state, _ = jax.block_until_ready([reset_envs(vector_env, KEYS, 0) for _ in range(2)])
    jax.block_until_ready(step_envs(vector_env, first_state, ACTIONS, KEYS, KEYS))
    jax.block_until_ready(reset_envs(vector_env, KEYS, 0))
    assert [instance.is_closed for instance in instances[::3]] == [False, True, False]


def test_exception_in_compiled_step_names_its_source_line(checked_env):
    env, instances = checked_env
    message = r"step failed at gymnasium_probes.py:\d+: KeyError: 'sensor'"
    with pytest.raises(InputError, match=message) as error, env.manage_instances() as env:
        state = jax.block_until_ready(reset_envs(VectorEnvironment(env), KEYS, 0))
        instances[-1].failing_step = 1
        step_envs(VectorEnvironment(env), state, ACTIONS, KEYS, KEYS)
    assert isinstance(error.value.__cause__, KeyError) and instances[-1].is_closed
    jax.effects_barrier()


def test_non_finite_reward_is_a_simulation_failure(managed_env):
    vector_env, instances = managed_env
    state = jax.block_until_ready(reset_envs(vector_env, KEYS, 0))
    instances[1].get_reward = lambda action: np.nan
    state, step = step_envs(vector_env, state, ACTIONS, KEYS, KEYS)
    assert step.failed.tolist() == [False, True, False]
    assert state.episode.step_count.tolist() == [x.step_count for x in instances] == [1, 0, 1]


def test_vmap_and_pure_methods_are_refused(checked_env):
    env, _ = checked_env
    with pytest.raises(InputError, match=r"vmap cannot map over it; use mosopi\.sweep"):
        jax.eval_shape(
            jax.vmap(lambda keys: reset_envs(VectorEnvironment(env), keys, 0)), KEYS[None]
        )
    with pytest.raises(InputError, match="no pure reset"):
        env.reset(KEYS[0])


def test_several_processes_are_refused(checked_env, monkeypatch):
    env, _ = checked_env
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(InputError, match="trains in one process; got 2"):
        get_max_batch_size(mosopi.presets.ppo(env), env, 10**9)


def test_shared_instance_is_refused():
    instance = gymnasium.make("CartPole-v1")
    with pytest.raises(InputError, match="must return a new Gymnasium environment"):
        make(lambda: instance).factory.create_vector_env(1)
    with pytest.raises(InputError, match="pass a function"):
        adapt(instance)


SHAPES = st.lists(st.integers(1, 3), min_size=1, max_size=2).map(tuple)
BOXES = st.builds(
    lambda shape, dtype: spaces.Box(1.1 if "float" in dtype else 1, 7, shape, dtype),
    SHAPES | st.just(()),
    st.sampled_from(["float32", "float64", "int64", "uint8"]),
)
DISCRETE_SPACES = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-3, 3)),
    st.builds(spaces.MultiBinary, SHAPES),
    SHAPES.map(lambda shape: spaces.MultiDiscrete(np.full(shape, 3), start=np.full(shape, -1))),
)


def nest_spaces(leaves):
    def extend(children):
        dictionaries = st.dictionaries(st.sampled_from("bac"), children, min_size=1)
        tuples = st.lists(children, min_size=1, max_size=2).map(spaces.Tuple)
        return tuples | dictionaries.map(lambda items: spaces.Dict(list(items.items())))

    return st.recursive(leaves, extend, max_leaves=4)


@given(nest_spaces(BOXES) | nest_spaces(DISCRETE_SPACES))
def test_extreme_actions_are_the_bounds_of_the_gymnasium_space(gymnasium_space):
    converter = ActionConverter(gymnasium_space)
    space = converter.space
    if isinstance(space, Box):
        extremes = np.array([space.low, space.high], "float32")
    else:
        counts = np.array(getattr(space, "nvec", space.size))
        extremes = space.from_unit(np.stack([0 * counts, counts - 1]))
    assert extremes.shape[1:] == get_normalised_shape(space)
    batched_space = gymnasium.vector.utils.batch_space(gymnasium_space, 2)
    batch = gymnasium.vector.utils.iterate(batched_space, converter.convert_actions(extremes, (2,)))
    gymnasium_space.seed(0)
    for actions in (list(batch), list(map(converter.convert_actions, extremes))):
        assert all(map(gymnasium_space.contains, map(wrap_scalar_boxes, actions)))
        leaves = map(jax.tree.leaves, (actions[0], gymnasium_space.sample(), actions[1]))
        for low, sample, high in zip(*leaves, strict=True):
            assert np.all(low <= sample) and np.all(sample <= high)


def wrap_scalar_boxes(action):
    """`Box.contains` warns about a NumPy scalar."""
    return jax.tree.map(np.asarray, action)


@given(nest_spaces(BOXES | DISCRETE_SPACES))
def test_converted_observation_keeps_its_nesting_and_values(gymnasium_space):
    space = convert_observation_space(gymnasium_space)
    gymnasium_space.seed(0)
    observation = gymnasium_space.sample()

    def check_leaf(leaf_space, actual, expected):
        assert (actual.shape, actual.dtype.name) == (leaf_space.shape, leaf_space.dtype)
        np.testing.assert_allclose(np.ravel(actual).astype(float), np.ravel(expected), rtol=1e-6)

    jax.tree.map(check_leaf, space, convert_observation(space, observation), observation)


@pytest.mark.parametrize(
    "gymnasium_space", [spaces.Discrete(3, start=-2), spaces.MultiDiscrete([2, 3], start=[4, -1])]
)
def test_one_hot_encoding_equals_gymnasium_flatten(gymnasium_space):
    gymnasium_space.seed(0)
    values = np.array([gymnasium_space.sample() for _ in range(10)])
    expected = [spaces.flatten(gymnasium_space, value) for value in values]
    encode = jax.jit(convert_observation_space(gymnasium_space).encode_one_hot)
    np.testing.assert_array_equal(encode(values), expected)


def test_make_reads_spaces_and_limits_from_the_registry():
    taxi, blackjack = make("Gymnasium:taxi"), make("gymnasium:Blackjack-v1")
    assert (taxi.name, taxi.episode_length) == ("gymnasium:Taxi-v4", 200)
    assert taxi.observation_space == {
        "observation": Discrete(500),
        "action_mask": Tensor([6], bool),
    }
    assert blackjack.observation_space == (Discrete(32), Discrete(11), Discrete(2))
    assert blackjack.episode_length == 27_000
    lake = make("gymnasium:FrozenLake-v1", map_name="8x8", max_episode_steps=300)
    assert (lake.observation_space, lake.episode_length) == (Discrete(64), 300)
    assert lake.make_arguments == {"map_name": "8x8", "max_episode_steps": 300}
    check_shapes(make("gymnasium:Pendulum-v1", episode_length=1000))


def test_policy_takes_a_tuple_without_the_privileged_keys():
    space = spaces.Dict(cards=spaces.Tuple([spaces.Discrete(3)] * 2), privileged=spaces.Box(0, 1))
    env = make(make_variant(observation_space=space, observe=lambda self: space.sample()))
    assert env.privileged == ("privileged",)
    algo = mosopi.presets.ppo(env)

    def compute_actions(cards):
        spaces = env.observation_space, env.privileged, env.action_space
        return init_networks(algo, *spaces, KEYS[0])[0]({"cards": (cards, cards)})

    assert jax.eval_shape(compute_actions, ACTIONS).shape == (3,)


def test_make_names_only_an_importable_function():
    env = make(make_checked_env, failing_step=9)
    assert env.name.endswith("gymnasium_probes.py:make_checked_env")
    assert env.factory.create().failing_step == 9
    assert make(lambda: CheckedEnv()).name == adapt(lambda: CheckedEnv()).name == ""


def test_module_of_an_id_is_imported_and_needs_trust(tmp_path, monkeypatch):
    code = "import gymnasium\ngymnasium.register('a/B-v0', 'gymnasium_probes:CheckedEnv')"
    (tmp_path / "registering_module.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    name = "gymnasium:registering_module:a/B-v0"
    with pytest.raises(InputError, match="not yet trusted"):
        require_trust([get_env_import_path(name)], trust_code=False)
    assert make(name).name == name
    require_trust([get_env_import_path(name)], trust_code=False)
    del gymnasium.registry["a/B-v0"], sys.modules["registering_module"]


@pytest.mark.parametrize(
    "members",
    [
        {"get_info": lambda self: {"action_mask": (np.array([0, 1]), np.array([0, 0, 1]))}},
        {"action_masks": lambda self: [False, True, False, False, True]},
    ],
)
def test_action_mask_moves_into_the_observation(members):
    action_space = spaces.MultiDiscrete([2, 3], start=[1, 1])
    get_reward = lambda self, action: np.testing.assert_array_equal(action, [2, 3]) or 0  # noqa: E731
    env = make(make_variant(action_space=action_space, get_reward=get_reward, **members))
    assert env.action_space == MultiDiscrete((2, 3), (1, 1))
    observations, _ = env.factory.create_vector_env(1).reset()
    assert observations["action_mask"].tolist() == [[0, 1, 0, 0, 1]]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"observation_space": spaces.Dict(a=spaces.Text(3))}, "observation_space['a'] must be"),
        ({"observation_space": spaces.Box(0, 1, (2,))}, "observation has shape (1,), but its"),
        ({"observation_space": MaskedCueEnv.observation_space}, "a dictionary with keys"),
        ({"observation_space": spaces.Tuple([spaces.Discrete(2)] * 2)}, "a tuple of length 2"),
        ({"action_space": spaces.Box(-np.inf, np.inf)}, "must have finite bounds"),
        ({"action_space": spaces.Tuple([spaces.Box(0, 1), spaces.Discrete(2)])}, "cannot mix"),
        ({"reset": lambda self, seed: np.ones(1)}, "reset must return (observation, info)"),
        ({"step": lambda self, action: (np.ones(1), 0, False, {})}, "got (ndarray, int, bool, d"),
        ({"get_reward": lambda self, action: 1 / 0}, "step failed at test_gymnasium_adapter.py:"),
        ({"get_info": lambda self: {"action_mask": [1]}}, "action_mask must have 2 elements"),
    ],
)
def test_make_reports_invalid_environment(members, message):
    with pytest.raises(InputError, match=re.escape(message)):
        make(make_variant(**members))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("acrobot-v1", {}, "Gymnasium's own is 'gymnasium:Acrobot-v1'"),
        ("gymnasium:CartPol-v1", {}, "did you mean 'CartPole-v1'"),
        ("gymnasium:nowhere:A-v0", {}, "importing nowhere failed: ModuleNotFoundError"),
        ("gymnasium:FrozenLake-v1", {"is_slipery": False}, "did you mean 'is_slippery'"),
        ("gymnasium:Pendulum-v1", {"g": "strong"}, "the argument g must be a number"),
        ("gymnasium:Pendulum-v1", {"max_episode_steps": 0}, "max_episode_steps must be at least"),
        ("gymnasium:Pendulum-v1", {"engine": "mjx"}, "choose from sync, async"),
        (lambda: gymnasium.make_vec("CartPole-v1"), {}, "not vectorised"),
        (lambda: gymnasium.make("Pendulum-v1"), {"episode_length": 201}, "at most 200"),
    ],
)
def test_make_reports_invalid_argument(name, options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        check_shapes(make(name, **options))


@pytest.mark.slow
def test_check_env_reports_observation_outside_its_space():
    mosopi.check_env(make(MaskedCueEnv))
    members = {
        "observation_space": spaces.Discrete(3, start=1),
        "observe": lambda x: x.step_count + 1,
    }
    with pytest.raises(InputError, match=re.escape("outside Discrete(n=3, start=1) at step 3")):
        mosopi.check_env(make(make_variant(**members)))
