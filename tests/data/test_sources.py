import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import mosopi_jax as mosopi
from mosopi_jax.data.experience import Transition

TIME, ENVS, ROWS, N = 3, 2, 9, 4
REPLAY = mosopi.sources.Replay(capacity=ROWS * ENVS, windows=400)
RAW = mosopi.Normalisation(observations=False).init_observation_normaliser(mosopi.Tensor(()))


@jax.jit
def add_and_sample(buffer, rollout, iteration):
    buffer, experience = REPLAY.add(buffer, rollout, iteration, RAW, 1.0)
    sequences = experience.sample_sequences(N, jax.random.key(iteration))
    return buffer, sequences.steps, sequences.continuation_mask


@given(st.integers(1, 8), st.integers(0, 1000))
def test_sequences_stop_at_episode_ends_failures_and_buffer_boundaries(count, seed):
    generator = np.random.default_rng(seed)
    total = count * TIME
    label = 1.0 + np.arange(total * ENVS, dtype="float32").reshape(total, ENVS)
    valid = generator.random(label.shape) > 0.1
    done = (generator.random(label.shape) < 0.2) | ~valid
    history = Transition(label, label, label, label, label, label, done, done, valid)
    rollouts = [
        jax.tree.map(lambda x, i=i: x[i : i + TIME], history) for i in range(0, total, TIME)
    ]
    buffer = REPLAY.init(rollouts[0])
    for iteration, rollout in enumerate(rollouts):
        buffer, steps, continuation_mask = add_and_sample(buffer, rollout, jnp.int32(iteration))

    sampled, continuation_mask = np.asarray(steps.reward), np.asarray(continuation_mask)
    assert set(sampled[0]) == set(label[-ROWS:].ravel())
    for sequence, mask in zip(sampled.T, continuation_mask.T, strict=True):
        row, env = divmod(int(sequence[0]) - 1, ENVS)
        end = row
        while end < min(row + N, total) - 1 and not done[end, env] and valid[end + 1, env]:
            end += 1
        length = 1 + np.cumprod(mask).sum()
        assert list(sequence[:length]) == list(label[row : end + 1, env])


def test_recency_bias_has_the_distribution_of_a_maximum():
    replay = mosopi.sources.Replay(capacity=100, states=20_000, newest_of=3)
    labels = np.arange(100, dtype="float32").reshape(50, 2)
    rollout = Transition(*[labels] * 6, *[labels >= 0] * 3)
    _, experience = replay.add(replay.init(rollout), rollout, 0, RAW, 1.0)
    sampled = experience.sample_transitions(jax.random.key(0)).reward
    for threshold in (30, 60, 90):
        np.testing.assert_allclose((sampled < threshold).mean(), (threshold / 100) ** 3, atol=0.01)
