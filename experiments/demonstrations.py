"""The steps that `moppo` takes to a return of 2,500 on Hopper, with and without demonstrations.

The dataset is 20,000 steps of a trained deterministic policy, which are recorded in Gymnasium.
"""

import collections
import math
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
from trials import harness

import mosopi_jax as mosopi

ENV_NAME = "Hopper-v5"
TARGET_RETURN = 2500
DEMONSTRATOR_RETURN = 3000
DATASET_STEPS = 20_000
MAX_STEPS = 100_000
EVALUATION_INTERVAL = 2560
RESULTS = harness.Results("demonstrations", directory=Path(__file__).parent / "results")


def train_until_return(target_return, **options):
    """Train `moppo` until the mean of five episodes reaches `target_return`."""
    env = mosopi.make(ENV_NAME)
    [run] = mosopi.sweep(
        mosopi.presets.moppo(env, "cpu"),
        env,
        steps=MAX_STEPS,
        eval_every=EVALUATION_INTERVAL,
        eval_episodes=5,
        callback=lambda row: row.get("eval_return", 0) >= target_return,
        progress=False,
        **options,
    ).runs
    return run


def record_transitions(policy):
    """Return `DATASET_STEPS` steps of `policy`, as arrays by key."""
    env, columns = gymnasium.make(ENV_NAME), collections.defaultdict(list)
    keys = "observations", "actions", "next_observations", "rewards", "terminals", "timeouts"
    observation, _ = env.reset(seed=0)
    for _ in range(DATASET_STEPS):
        action = policy(observation)
        next_observation, reward, terminated, truncated, _ = env.step(action)
        step = observation, action, next_observation, reward, terminated, truncated
        for key, value in zip(keys, step, strict=True):
            columns[key].append(value)
        observation = env.reset()[0] if terminated or truncated else next_observation
    return columns


def measure_seed(dataset_path, seed):
    if dataset_path and not dataset_path.exists():
        demonstrator = train_until_return(DEMONSTRATOR_RETURN, seed=0)
        np.savez(dataset_path, **record_transitions(demonstrator.policy))
    run = train_until_return(TARGET_RETURN, seed=seed, dataset=dataset_path)
    curve = [
        [row["step"], round(row["eval_return"])] for row in run.metrics if "eval_return" in row
    ]
    steps = next((step for step, mean_return in curve if mean_return >= TARGET_RETURN), None)
    return {"steps_to_target": steps, "curve": curve}


def format_line(has_dataset):
    rows = RESULTS.read(has_dataset=has_dataset)
    steps = [row["steps_to_target"] or math.inf for row in rows]
    summary = harness.format_median(steps) if rows else "not measured"
    label = f"{DATASET_STEPS:,} steps" if has_dataset else "none"
    return [label, summary.replace("inf", f"over {MAX_STEPS:,}"), len(rows)]


if __name__ == "__main__":
    parser = harness.create_parser(__doc__)
    parser.add_argument("--dataset", type=Path, help="where to keep the demonstrations, as .npz")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        path = args.dataset or Path(directory, "hopper.npz")
        RESULTS.measure_missing(
            args,
            [{"has_dataset": True}, {"has_dataset": False}],
            lambda has_dataset, seed: measure_seed(path if has_dataset else None, seed),
        )
    header = ["dataset", f"steps to a return of {TARGET_RETURN:,}", "seeds"]
    table = [format_line(False), format_line(True)]
    harness.write_table("docs/datasets.md", "demonstrations", header, table, RESULTS.read())
