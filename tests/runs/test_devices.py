"""The sharding and the memory use of the training program, on simulated CPU devices."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from commands import get_cpu_environment

SHARDING_SCRIPT = """
import re
from probes import TargetTrackingEnv, make_small_algorithm
from mosopi_jax.runs.execution.batch import RunBatch

env = TargetTrackingEnv()
algo = make_small_algorithm("moppo", env, source__capacity=4096, stagger=True)
batch = RunBatch([algo], [0], env, 1000)
batch.init_state()
state = batch.carry.state
assert state.replay_buffer.reward.addressable_shards[0].data.shape == (1, 1024, 1)
assert state.rollout_state.envs.episode.step_count.addressable_shards[0].data.shape == (1, 1)
hlo_text = batch._train_executable.result().as_text()
assert "all-reduce" in hlo_text
assert "f32[8,32]" in hlo_text  # a quarter of a minibatch, in the critic's hidden layer
assert not re.search(r"\\[(1,)?1024,4[,\\]]", hlo_text)  # no device has the full replay buffer
"""

IN_PLACE_UPDATE_SCRIPT = """
import mosopi_jax as mosopi
from mosopi_jax.runs.execution.batch import RunBatch

env = mosopi.make("Reacher-v5")
algos = [mosopi.presets.sac(env)] * {run_count}
batch = RunBatch(algos, range({run_count}), env, 1000, in_sweep=True)
analysis = batch._train_executable.result().memory_analysis()
assert analysis.temp_size_in_bytes < analysis.argument_size_in_bytes / 4
"""


def run_script(script, device_count):
    environment = os.environ | get_cpu_environment(device_count)
    tests_directory = Path(__file__).parents[1]
    subprocess.run([sys.executable, "-c", script], cwd=tests_directory, env=environment, check=True)


@pytest.mark.slow
def test_single_run_shards_environments_replay_buffer_and_minibatches():
    run_script(SHARDING_SCRIPT, device_count=4)


@pytest.mark.slow
@pytest.mark.parametrize("run_count", [1, 2, 4])
def test_replay_buffer_is_not_copied_with_one_environment(run_count):
    run_script(IN_PLACE_UPDATE_SCRIPT.format(run_count=run_count), device_count=2)
