"""Recurrent policies and critics."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import assert_trees_close, make_small_algorithm

import mosopi_jax as mosopi
from mosopi_jax import Box, Discrete, Outcome
from mosopi_jax.data.experience import Experience, Transition
from mosopi_jax.data.sequences import sample_with_memory
from mosopi_jax.models.memory import Memory
from mosopi_jax.models.networks import GRU, MLP

KEY = jax.random.key(0)
SMALL_GRU = GRU(8, MLP((8,)), (16,))


class RecallEnv(mosopi.Environment):
    """The first observation is a cue, which the sixth action must match. Chance returns 0.5."""

    discrete: bool = eqx.field(static=True, default=False)

    @property
    def action_space(self):
        return Discrete(2) if self.discrete else Box(-1, 1)

    def reset(self, key):
        cue = jax.random.rademacher(key, (), float)
        return (cue, jnp.zeros(())), jnp.array([cue, 0.0])

    def step(self, state, action, key):
        cue, time = state[0], state[1] + 1
        reward = (time == 6) & ((action.sum() > 0) == (cue > 0))
        return (cue, time), Outcome(jnp.array([0.0, time == 5]), reward, terminated=time == 6)


def update_state_in_numpy(memory, x, state):
    memory = jax.device_get(memory)
    xr, xz, xn = np.split(x @ memory.input_gates.weight, 3)
    hr, hz, hn = np.split(state @ memory.state_gates.weight, 3)
    reset, keep = 1 / (1 + np.exp(-xr - hr)), 1 / (1 + np.exp(-xz - hz - 1))
    return keep * state + (1 - keep) * np.tanh(xn + reset * hn)


@jax.jit
def sample_steps(memory, experience, key):
    def read_steps(sequences):
        return sequences.sample_transitions(key)

    return sample_with_memory(read_steps, memory, experience, 24, 0, key)


@pytest.mark.parametrize("seed", range(5))
def test_replayed_states_follow_burn_in_and_restart_at_episode_ends(seed):
    rng, shape, start_index = np.random.default_rng(seed), (10, 2), seed
    memory = Memory(jax.tree_util.Partial(jnp.asarray), 2, 3, "policy", KEY)
    observations, stored_states = rng.normal(size=(*shape, 2)), rng.normal(size=(*shape, 3))
    done, identifiers = rng.random(shape) < 0.25, np.arange(20.0).reshape(shape)
    buffer = Transition(
        *(observations, identifiers, identifiers, identifiers, identifiers, observations),
        *(done, done, np.ones(shape, bool), {"policy": stored_states}),
    )
    buffer = jax.tree.map(lambda leaf: np.roll(leaf, start_index, 0), buffer)
    experience = Experience(buffer, start_index, 9, memory.encoder, 1.0, (24, 24))
    experience = dataclasses.replace(experience, sequence_length=4, burn_in=3)
    steps = jax.device_get(sample_steps(memory, experience, jax.random.key(seed)))
    for first in range(0, 24, 4):
        start, env = divmod(int(steps.action[first]), 2)
        assert steps.valid[first : first + 4].tolist() == [start + i < 9 for i in range(4)]
        state = None
        for time in range(max(start - 3, 0), min(start + 4, 9)):
            state = stored_states[time, env] if state is None or done[time - 1, env] else state
            state = update_state_in_numpy(memory, observations[time, env], state)
            if time >= start:
                next_state = steps.next_observation.states["policy"][first + time - start]
                np.testing.assert_allclose(next_state, state, atol=1e-5)


def make_recall_algorithm(preset, env, **overrides):
    settings = {"gamma": 0.9, "sequence_length": 8, "burn_in": 4, "num_envs": 8}
    networks = {"policy__network": SMALL_GRU, "critic__network": SMALL_GRU}
    algo = make_small_algorithm(preset, env, **settings)
    overrides = {path.replace("__", "."): value for path, value in (networks | overrides).items()}
    return mosopi.configure(algo, overrides)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "discrete", "overrides", "expected_return"),
    [
        ("ppo", False, {}, 1),
        ("moppo", False, {"greedy": "kl_penalty", "greedy__pathwise": True}, 1),
        ("moppo", False, {"greedy": "trust_region", "evaluation__estimator": "retrace"}, 1),
        ("ppo", True, {"critic__network": MLP(), "rollout_length": 16}, 1),
        ("ppo", True, {"policy__network": MLP()}, 0.5),
    ],
)
def test_only_a_recurrent_policy_recalls_the_cue(preset, discrete, overrides, expected_return):
    env = RecallEnv(discrete)
    algo = make_recall_algorithm(preset, env, **overrides)
    [run] = mosopi.sweep(algo, env, steps=6000, eval_episodes=400, progress=False).runs
    assert run.eval_return == pytest.approx(expected_return, abs=0.08)


@pytest.mark.slow
def test_moppo_recalls_the_cue_with_default_sizes():
    env, networks = RecallEnv(discrete=True), {"policy.network": "gru", "critic.network": "gru"}
    algo = mosopi.configure(mosopi.presets.moppo(env), networks)
    assert mosopi.sweep(algo, env, steps=12_800, progress=False).runs[0].eval_return == 1


@pytest.mark.slow
def test_recurrent_sweep_resumes_exactly_and_exports_its_state(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    env = RecallEnv()
    algo, options = make_recall_algorithm("moppo", env), {"seeds": 2, "horizon": 8000}
    expected = mosopi.sweep(algo, env, steps=8000, progress=False, **options)
    mosopi.sweep(algo, env, steps=640, out=tmp_path, progress=False, **options)
    resumed = mosopi.resume(tmp_path, steps=8000, env=env, progress=False)
    assert_trees_close([run.policy for run in resumed.runs], [run.policy for run in expected.runs])

    mosopi.export(tmp_path, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    policy, observations = mosopi.load_policy(tmp_path), np.zeros((6, 2, 2), "float32")
    observations[0, :, 0], observations[5, :, 1] = [-1, 1], 1
    state, onnx_state = policy.initial_state, np.zeros((2, 8), "float32")
    for observation in observations:
        action, state = policy(observation, state)
        inputs = {"observation": observation, "hidden_state": onnx_state}
        onnx_action, onnx_state = session.run(["action", "next_hidden_state"], inputs)
        np.testing.assert_allclose(onnx_action, action, atol=1e-4)
    assert np.sign(action).tolist() == [[-1], [1]]
    with pytest.raises(mosopi.InputError, match=r"policy\.initial_state"):
        policy(observations[0])
    with pytest.raises(mosopi.InputError, match=r"shape \(2, 8\)"):
        policy(observations[0], np.zeros(3))


@pytest.mark.parametrize(
    ("preset", "overrides", "reason"),
    [
        ("acktr", {}, "Kronecker step has factors for dense layers only"),
        ("dqn", {}, "argmax of Q cannot be recurrent"),
        ("ppo", {"rollout_length": 24}, r"multiple of sequence_length \(16\); got 24"),
        ("moppo", {"source.windows": 8}, "of at least sequence_length"),
        ("ppo", {"policy.network.encoder": "gru"}, "must be a feed-forward network"),
    ],
)
def test_unusable_recurrent_configuration_is_rejected(preset, overrides, reason):
    algo = mosopi.presets.PRESETS[preset](RecallEnv(discrete=True))
    with pytest.raises(mosopi.InputError, match=reason):
        mosopi.configure(algo, {"policy.network": "gru"} | overrides)
