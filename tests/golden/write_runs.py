"""Write the golden run directories of the installed release, one archive each.

    python tests/golden/write_runs.py OUTPUT_DIRECTORY

Run it once for each released format. `expected.json`, in each archive, has the actions that the
release's policies computed.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import mosopi_jax as mosopi

SMALL_OVERRIDES = {
    "num_envs": 4,
    "rollout_length": 4,
    "policy.network.hidden": "8",
    "critic.network.hidden": "8x8",
    "greedy.batch_size": 16,
    "evaluation.batch_size": 16,
    "evaluation.blocks": 5,
}
REPLAY_OVERRIDES = SMALL_OVERRIDES | {
    "source.capacity": 64,
    "source.warmup": 16,
    "source.states": 32,
    "source.windows": 32,
}
ENSEMBLE_OVERRIDES = REPLAY_OVERRIDES | {"critic.ensemble": 2}
SWEEP_OPTIONS = {"seeds": 2, "grid": {"greedy.classify": [True, False], "gamma": [0.8, 0.9]}}
# name: preset, environment, engine, overrides, arguments of `sweep`
RUNS = {
    "replay": ("moppo", "Hopper-v5", "native", REPLAY_OVERRIDES, {}),
    "rollout": ("ppo", "InvertedPendulum-v5", "mjx", SMALL_OVERRIDES | {"stagger": True}, {}),
    "sweep": ("ampi", "FrozenLake-v1", None, ENSEMBLE_OVERRIDES, SWEEP_OPTIONS),
    "custom_task": ("mosopi", "golden_task:make+mass=0.5..2", "native", REPLAY_OVERRIDES, {}),
    "playground": ("acktr", "playground:CartpoleBalance", None, {"num_envs": 2}, {}),
    "gymnax": ("sac", "gymnax:Pendulum-v1", None, REPLAY_OVERRIDES, {}),
}


def sample_observations(space):
    generator = np.random.default_rng(0)

    def sample_leaf(leaf):
        if isinstance(leaf, mosopi.Discrete):
            return np.arange(leaf.n)
        return generator.normal(scale=0.1, size=(4, *leaf.shape)).astype("float32")

    return jax.tree.map(sample_leaf, space)


def write_run(archive, preset, env_name, engine, overrides, sweep_options):
    env = mosopi.make(env_name, engine=engine, episode_length=20)
    algo = mosopi.configure(getattr(mosopi.presets, preset)(env), overrides)
    steps = 8 * algo.steps_per_iteration
    observations = sample_observations(env.observation_space)
    with tempfile.TemporaryDirectory() as directory:
        result = mosopi.sweep(
            algo,
            env,
            steps=steps,
            horizon=2 * steps,
            eval_episodes=2,
            out=directory,
            **sweep_options,
        )
        actions = {
            name: [
                mosopi.load_policy(directory, run.run, best=best)(observations).tolist()
                for run in result.runs
            ]
            for name, best in (("latest", False), ("best", True))
        }
        expected = {"observations": jax.tree.map(np.ndarray.tolist, observations)} | actions
        Path(directory, "expected.json").write_text(json.dumps(expected))
        shutil.make_archive(archive, "xztar", directory)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))
    for name, run_arguments in RUNS.items():
        write_run(Path(sys.argv[1], name).resolve(), *run_arguments)
