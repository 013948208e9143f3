"""The deduplicated replay buffer returns what the plain layout returns."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import assert_trees_close

import mosopi_jax as mosopi
from mosopi_jax.data.experience import Transition
from mosopi_jax.data.sources import DeduplicatedBuffer
from mosopi_jax.numerics.trees import index_tree

TIME, ENVS, ROWS, SLOTS = 3, 2, 12, 16
IMAGE_SHAPE = (8, 8, 4)


@functools.partial(jax.jit, static_argnums=0)
def add_and_read_newest_first(replay, buffer, rollout, iteration):
    buffer, experience = replay.add(buffer, rollout, iteration, None, 1.0)
    time_offset = experience.row_count - 1 - np.arange(ROWS)[:, None]
    steps = experience.get_raw_transitions(time_offset, np.arange(ENVS))
    return buffer, experience.row_count, steps


def generate_history(row_count, end_probability, generator):
    """Return random steps, and where each starts an episode. Some restarts have no `done`."""
    shape = row_count, ENVS
    is_start = generator.random(shape) < end_probability
    is_start[0] = True

    def generate_pair(leaf_shape, dtype):
        current, following = generator.integers(1, 256, (2, *shape, *leaf_shape)).astype(dtype)
        current[~is_start] = np.roll(following, 1, axis=0)[~is_start]
        return current, following

    images, speeds = generate_pair(IMAGE_SHAPE, "uint8"), generate_pair((), "float32")
    current, following = ({"image": images[i], "speed": speeds[i]} for i in range(2))
    label = generator.random(shape, "float32")
    done = np.roll(is_start, -1, axis=0) & (generator.random(shape) < 0.8)
    terminated = done & (generator.random(shape) < 0.5)
    steps = Transition(current, label, label, label, label, following, terminated, done, label < 2)
    return steps, is_start


@settings(max_examples=12)
@given(st.sampled_from([0.0, 0.15, 0.5, 1.0]), st.booleans(), st.integers(0, 1000))
def test_steps_equal_those_of_plain_layout(end_probability, is_near_wraparound, seed):
    history, is_start = generate_history(7 * TIME, end_probability, np.random.default_rng(seed))
    replays = [mosopi.sources.Replay(ROWS * ENVS, deduplicate=flag) for flag in (True, False)]
    buffer, plain_buffer = (replay.init(index_tree(history, slice(TIME))) for replay in replays)
    assert buffer.ring.observations["image"].shape == (SLOTS, ENVS, *IMAGE_SHAPE)
    if is_near_wraparound:
        position = buffer.ring.newest_position + 2**30 - 20
        buffer = DeduplicatedBuffer(
            buffer.steps, dataclasses.replace(buffer.ring, newest_position=position)
        )
    for iteration, end in enumerate(range(TIME, 8 * TIME, TIME)):
        arguments = index_tree(history, slice(end - TIME, end)), iteration
        buffer, row_count, steps = add_and_read_newest_first(replays[0], buffer, *arguments)
        plain_buffer, _, expected = add_and_read_newest_first(replays[1], plain_buffer, *arguments)

        # The newest k steps have k + 1 observations, and one more for each episode after the first.
        assert row_count == max(
            k
            for k in range(1, min(end, ROWS) + 1)
            if k + 1 + is_start[end - k + 1 : end].sum(0).max() <= SLOTS
        )
        assert steps.next_observation["image"].dtype == np.uint8
        assert_trees_close(*index_tree(jax.device_get((steps, expected)), slice(int(row_count))))


@pytest.mark.parametrize(
    ("shape", "is_deduplicated"),
    [((400,), False), ((3, 3), False), ((84, 84), True), ((4, 84, 84), True), ((10, 10, 4), True)],
)
def test_only_images_are_deduplicated(shape, is_deduplicated):
    observation, label = np.zeros((TIME, ENVS, *shape), "uint8"), np.zeros((TIME, ENVS))
    rollout = Transition(observation, *[label] * 4, observation, *[label > 0] * 3)
    buffer = jax.eval_shape(mosopi.sources.Replay().init, rollout)
    assert isinstance(buffer, DeduplicatedBuffer) == is_deduplicated
