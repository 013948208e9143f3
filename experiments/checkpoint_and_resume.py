"""A preemptible training script: when restarted, it resumes from its latest checkpoint.

python experiments/checkpoint_and_resume.py [RUN_DIRECTORY] [STEPS]
"""

import sys
from pathlib import Path

import mosopi_jax as mosopi


def main(run_directory="runs/frozen-lake", steps=200_000):
    if Path(run_directory, "config.json").exists():
        result = mosopi.resume(run_directory, steps=steps)
    else:
        env = mosopi.make("FrozenLake-v1")
        algo = mosopi.presets.ppo(env)
        result = mosopi.sweep(algo, env, steps=steps, out=run_directory, checkpoint_every=50_000)

    policy = mosopi.load_policy(run_directory)
    print("action in state 0:", policy(0))
    return result


if __name__ == "__main__":
    main(*sys.argv[1:])
