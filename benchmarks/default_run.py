"""`mosopi train moppo --env Hopper-v5` from a cold start: its time and its policy's return."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import harness

ENV_NAME = "Hopper-v5"
EPISODE_COUNT = 10
COLUMNS = {
    "seconds": "seconds",
    "final_return": "final return",
    "gymnasium_return": "return in Gymnasium",
}


def measure_run(seed):
    import mosopi_jax as mosopi

    variables = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    with tempfile.TemporaryDirectory() as run_directory:
        argv = ["train", "moppo", "--env", ENV_NAME, "--seed", str(seed), "--out", run_directory]
        command = [sys.executable, "-m", "mosopi_jax", *argv]
        start_time = time.monotonic()
        subprocess.run(command, env=variables, check=True, stdout=subprocess.DEVNULL)
        seconds = time.monotonic() - start_time
        final_return = mosopi.load_metrics(run_directory)[-1]["eval_return"]
        policy = mosopi.load_policy(run_directory)
    gymnasium_return = statistics.fmean(
        harness.compute_gymnasium_return(policy, ENV_NAME, index) for index in range(EPISODE_COUNT)
    )
    return {
        "seconds": round(seconds),
        "final_return": round(final_return),
        "gymnasium_return": round(gymnasium_return),
    }


def main():
    args = harness.create_parser(__doc__).parse_args()
    results = harness.Results("default_run")
    results.measure_missing(args, [{}], measure_run)
    rows = results.read()
    cells = [*(harness.format_column(rows, key) for key in COLUMNS), len(rows)]
    harness.write_table("docs/speed.md", "default_run", [*COLUMNS.values(), "seeds"], [cells], rows)


if __name__ == "__main__":
    main()
