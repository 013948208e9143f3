"""The time to write a checkpoint, and peak memory against the length of a run."""

import tempfile
import time
from pathlib import Path

import harness

ENV_NAME = "Hopper-v5"
CHECKPOINT_COUNT = 4
RUN_LENGTHS = (30_000, 300_000)
# Few gradient steps, so that the long run is fast.
SMALL_LEARNER = {"evaluation.blocks": 5, "source.windows": 256, "source.states": 1024}


def time_checkpoints(clock, seed):
    """Time blocking saves of `moppo` with a full replay buffer. The first imports Orbax."""
    import mosopi_jax as mosopi
    from mosopi_jax.runs.execution.batch import RunBatch
    from mosopi_jax.runs.storage.checkpoints import CheckpointStore

    env = mosopi.make(ENV_NAME)
    algo = mosopi.presets.moppo(env)
    batch = RunBatch([algo], [seed], env, mosopi.presets.default_steps(algo))
    batch.init_state()
    batch.train_until(algo.iterations(algo.source.capacity))
    durations = []
    with tempfile.TemporaryDirectory() as run_directory:
        store = CheckpointStore(Path(run_directory), 0)
        for step in range(CHECKPOINT_COUNT):
            start_time = time.monotonic()
            snapshot = batch.take_snapshot()
            store.save(step, {}, state=snapshot, policies=[snapshot.state.policy] * 2)
            store.wait_until_saved()
            durations.append(round(time.monotonic() - start_time, 2))
    return {
        "first_save_seconds": durations[0],
        "later_save_range": [min(durations[1:]), max(durations[1:])],
    }


def train_small_learner(clock, seed, steps):
    import mosopi_jax as mosopi

    env = mosopi.make(ENV_NAME)
    algo = mosopi.configure(mosopi.presets.moppo(env), SMALL_LEARNER)
    options = {"checkpoint_every": 10_000, "eval_every": 15_000, "progress": False}
    with tempfile.TemporaryDirectory() as run_directory:
        mosopi.sweep(algo, env, steps=steps, seed=seed, out=run_directory, **options)
    return {}


def measure_overheads(seed):
    row = harness.run_in_subprocess(time_checkpoints, seed)
    del row["peak_mb"]
    for steps in RUN_LENGTHS:
        run_row = harness.run_in_subprocess(train_small_learner, seed, steps)
        row[f"peak_mb_{steps}"] = run_row["peak_mb"]
    return row


def main():
    args = harness.create_parser(__doc__).parse_args()
    results = harness.Results("overheads")
    results.measure_missing(args, [{}], measure_overheads)
    rows = results.read()
    cells = [
        harness.format_column(rows, "first_save_seconds", ".1f"),
        harness.format_range([bound for row in rows for bound in row["later_save_range"]], ".1f"),
        *(harness.format_column(rows, f"peak_mb_{steps}") for steps in RUN_LENGTHS),
        len(rows),
    ]
    memory_titles = [f"peak MB, {steps:,} steps" for steps in RUN_LENGTHS]
    header = ["first checkpoint, s", "later checkpoints, s", *memory_titles, "seeds"]
    harness.write_table("docs/speed.md", "overheads", header, [cells], rows)


if __name__ == "__main__":
    main()
