"""Seconds from launching `mosopi train moppo` to its first update, with cold and warm caches.

Each warm start changes the seed, `--gamma` and `--steps`, and should compile nothing.
"""

import contextlib
import gc
import tempfile

import harness

WARM_START_COUNT = 3


def time_first_update(clock, argv):
    gc.set_threshold(100_000)  # as `run_cli` does before its imports
    import jax

    from mosopi_jax import cli
    from mosopi_jax.runs.execution.batch import RunBatch

    train_until, events, row = RunBatch.train_until, [], {}
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

    def train_until_first_update(batch, stop):
        train_until(batch, batch.iteration + 1)
        metric_sums, _ = batch.pop_metric_sums()
        if metric_sums["critic_loss"].count.any():
            row["seconds"] = round(clock(), 1)
            for executable in batch._compile_ahead():  # so that all of them are cached
                executable.result()
            raise KeyboardInterrupt

    RunBatch.train_until = train_until_first_update
    with tempfile.TemporaryDirectory() as run_directory, contextlib.redirect_stdout(None):
        cli.main(["train", "moppo", *argv, "--out", run_directory])
    return row | {"compilations": events.count("/jax/compilation_cache/cache_misses")}


def measure_starts(env, engine, seed):
    starts = []
    with tempfile.TemporaryDirectory() as directory:
        for index in range(1 + WARM_START_COUNT):
            argv = [f"--env={env}", f"--seed={seed + index}", f"--steps={200 + index}k"]
            argv += [f"--gamma={0.99 - index / 100}", *([f"--engine={engine}"] if engine else [])]
            row = harness.run_in_subprocess(time_first_update, argv, cache_directory=directory)
            starts.append(row)
    cold_start, *warm_starts = starts
    return {
        "cold_seconds": cold_start["seconds"],
        "warm_seconds": [start["seconds"] for start in warm_starts],
        "warm_compilations": sum(start["compilations"] for start in warm_starts),
        "device": cold_start["device"],
    }


def main():
    parser = harness.create_parser(__doc__)
    parser.add_argument("--env", nargs="+", default=["Hopper-v5", "playground:CheetahRun"])
    parser.add_argument("--engine", help="default: the environment's own")
    args = parser.parse_args()
    results = harness.Results("startup")
    cases = [{"env": env_name, "engine": args.engine} for env_name in args.env]
    results.measure_missing(args, cases, measure_starts)
    table = [
        [
            f"{env_name} on `{engine}`" if engine else env_name,
            harness.format_column(rows, "cold_seconds", ".1f"),
            harness.format_median([x for row in rows for x in row["warm_seconds"]], ".1f"),
            sum(row["warm_compilations"] for row in rows),
            len(rows),
        ]
        for (env_name, engine), rows in harness.group_rows(results.read(), "env", "engine").items()
    ]
    header = ["environment", "cold, s", "warm, s", "compilations when warm", "seeds"]
    harness.write_table("docs/speed.md", "startup", header, table, results.read())


if __name__ == "__main__":
    main()
