"""Running, recording and tabulating measurements, for `benchmarks/` and `experiments/`.

This module imports only the standard library, because start-up times include imports.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import functools
import importlib.metadata
import json
import multiprocessing
import os
import platform
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESULTS_DIRECTORY = ROOT / "benchmarks" / "results"
FIGURES_DIRECTORY = ROOT / "docs" / "figures"
FIRST_SEED = 10  # presets are tuned on seeds 0 to 9
SMOKE_TEST_VARIABLE = "MOSOPI_SMOKE_TEST"
_LIBRARIES = ("jax", "mujoco", "warp-lang", "brax", "sbx-rl", "stable-baselines3", "rejax")


# Command line


def create_parser(description, *, seeds=True):
    """Create a parser with the options that `Results.measure_missing` reads."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if seeds:
        parser.add_argument(
            "--seeds", type=int, default=3, metavar="COUNT", help="number of seeds (default: 3)"
        )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--report", action="store_true", help="only rewrite the tables")
    mode.add_argument("--restart", action="store_true", help="first delete the stored results")
    return parser


def list_seeds(args):
    return range(FIRST_SEED, FIRST_SEED + args.seeds)


def select_size(full, smoke_test):
    """Return `smoke_test`, a size that a CPU can finish, during a smoke test, and else `full`."""
    return smoke_test if SMOKE_TEST_VARIABLE in os.environ else full


# Running


class Clock:
    """Seconds since construction, excluding pauses. It stays valid in a subprocess."""

    def __init__(self, barrier=None, lock=None):
        self.start_time, self.barrier, self.lock = time.monotonic(), barrier, lock

    def __call__(self):
        return time.monotonic() - self.start_time

    @contextlib.contextmanager
    def pause(self):
        pause_time = time.monotonic()
        yield
        self.start_time += time.monotonic() - pause_time

    def wait_at_barrier(self):
        if self.barrier:
            self.barrier.wait()
            self.barrier = None

    @contextlib.contextmanager
    def acquire_timing_lock(self):
        """Pause until all concurrent jobs have compiled and no other is being timed."""
        with contextlib.ExitStack() as stack:
            with self.pause():
                self.wait_at_barrier()
                stack.enter_context(self.lock or contextlib.nullcontext())
            yield


def run_in_subprocess(function, *arguments, clock=None, cache_directory=None):
    """Return the row `function(clock, *arguments)`, with the device and its peak memory.

    The clock starts before the interpreter. Compiled programs and Warp kernels are cached in
    `cache_directory`; without one, the start is cold.
    """
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        job = function, clock or Clock(), *arguments
        return pool.submit(_run_job, temporary_directory, cache_directory, *job).result()


def run_concurrently(jobs, cache_directories):
    """Yield a future of `run_in_subprocess(*job)` for each job. Their clocks share a lock."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    with (
        multiprocessing.Manager() as manager,
        concurrent.futures.ThreadPoolExecutor(len(jobs)) as pool,
    ):
        barrier, lock = manager.Barrier(len(jobs)), manager.Lock()
        yield from [
            pool.submit(run_in_subprocess, *job, clock=Clock(barrier, lock), cache_directory=path)
            for job, path in zip(jobs, cache_directories, strict=True)
        ]


def _run_job(temporary_directory, cache_directory, function, clock, *arguments):
    tempfile.tempdir = temporary_directory  # each `learn` of Stable-Baselines3 adds a directory
    os.environ |= {
        "JAX_ENABLE_COMPILATION_CACHE": str(cache_directory is not None),
        "JAX_COMPILATION_CACHE_DIR": str(Path(cache_directory or temporary_directory, "jax")),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "WARP_CACHE_PATH": str(Path(cache_directory or temporary_directory, "warp")),
    }
    try:
        row = function(clock, *arguments)
    finally:
        clock.wait_at_barrier()  # a failed job must not block the others
    import jax

    device = jax.devices()[0]
    host_peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak_bytes = (device.memory_stats() or {}).get("peak_bytes_in_use", host_peak_bytes)
    return row | {"peak_mb": round(peak_bytes / 1e6), "device": device.device_kind}


def compute_gymnasium_return(policy, env_name, seed):
    """Return the undiscounted return of one episode in Gymnasium."""
    import gymnasium

    env = gymnasium.make(env_name)
    (observation, _), episode_return, done = env.reset(seed=seed), 0.0, False
    while not done:
        observation, reward, terminated, truncated, _ = env.step(policy(observation))
        episode_return += float(reward)
        done = terminated or truncated
    return episode_return


# Recording


def count_cores():
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()


def _describe_machine():
    """Include the CPU family, because a virtual machine may report no model number."""
    path = Path("/proc/cpuinfo")
    cpu_info = path.read_text() if path.exists() else ""
    fields = dict(re.findall(r"(?m)^(model name|cpu family)\s*: (.*)", cpu_info))
    family = f" (family {fields['cpu family']})" if "cpu family" in fields else ""
    return f"{count_cores()} cores of {fields.get('model name', platform.machine())}{family}"


def _describe_revision():
    command = ["git", "-C", ROOT, "rev-parse", "--short", "HEAD"]
    try:
        commit = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return f"version {importlib.metadata.version('mosopi-jax')}"
    return f"commit {commit.strip()}"


@functools.cache
def get_setup():
    """Return the machine and versions that every row records. $MACHINE overrides the name."""
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    machine = os.environ.get("MACHINE") or _describe_machine()
    return {"machine": machine, "revision": _describe_revision(), "versions": versions}


def _is_current(row):
    """Return whether `row` was measured on this machine with this version of JAX."""
    setup = get_setup()
    return (row["machine"], row["versions"]["jax"]) == (setup["machine"], setup["versions"]["jax"])


def _matches(row, labels):
    return labels.items() <= row.items()


class Results:
    """The latest rows of a benchmark, as JSON lines. Labels, such as `seed`, identify a row.

    Args:
        name: Stem of the file.
        group_by: Labels that define a group of comparable rows; by default all rows are one group.
            A new row deletes those of its group from another machine or version of JAX.
        directory: Directory of the file.
    """

    def __init__(self, name, group_by=(), directory=RESULTS_DIRECTORY):
        self.path, self.group_by = Path(directory, f"{name}.jsonl"), group_by

    def read(self, **labels):
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        return [row for row in map(json.loads, lines) if _matches(row, labels)]

    def read_current(self, **labels):
        return list(filter(_is_current, self.read(**labels)))

    def delete(self, **labels):
        self._rewrite(lambda row: _matches(row, labels), [])

    def record(self, labels, values):
        """Store a row in place of the one with the same `labels`."""
        scalars = {name: value for name, value in values.items() if "curve" not in name}
        print(labels | scalars, file=sys.stderr)
        group = {name: labels.get(name) for name in self.group_by}

        def is_superseded(row):
            is_in_group = all(row.get(name) == value for name, value in group.items())
            return _matches(row, labels) or (is_in_group and not _is_current(row))

        self._rewrite(is_superseded, [labels | values | get_setup()])

    def measure_missing(self, args, cases, measure):
        """Record `measure(**labels)` for each case and seed that has no current row."""
        if args.report:
            return
        for case in cases if args.restart else []:
            self.delete(**case)
        seed_labels = [{"seed": seed} for seed in list_seeds(args)] if "seeds" in args else [{}]
        for labels in (case | seed_label for seed_label in seed_labels for case in cases):
            if not self.read_current(**labels):
                self.record(labels, measure(**labels))

    def _rewrite(self, should_delete, new_rows):
        import filelock

        self.path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(Path(tempfile.gettempdir(), f"mosopi-{self.path.name}.lock")):
            rows = [row for row in self.read() if not should_delete(row)] + new_rows
            lines = [json.dumps(row, separators=(",", ":")) + "\n" for row in rows]
            temporary_path = self.path.with_suffix(".tmp")
            temporary_path.write_text("".join(lines))
            temporary_path.replace(self.path)


# Tabulating


def group_rows(rows, *names):
    """Return lists of `rows` by their tuple of values under `names`, in order of appearance."""
    groups = collections.defaultdict(list)
    for row in rows:
        groups[tuple(row[name] for name in names)].append(row)
    return groups


def format_range(values, spec=",.0f"):
    """Format the minimum and maximum of `values`, or one number if they look the same."""
    return " to ".join(dict.fromkeys(format(bound(values), spec) for bound in (min, max)))


def format_median(values, spec=",.0f"):
    """Format `values` as "median (min to max)", omitting a range of zero width."""
    median, value_range = format(statistics.median(values), spec), format_range(values, spec)
    return median if median == value_range else f"{median} ({value_range})"


def format_column(rows, name, spec=",.0f"):
    return format_median([row[name] for row in rows], spec)


def format_caption(rows):
    """State the revisions, JAX versions and machines of `rows`."""
    versions_by_origin = collections.defaultdict(set)
    for row in rows:
        device = row.get("device", "cpu")
        hardware = row["machine"] if device == "cpu" else device
        versions_by_origin[row["revision"], hardware].add(row["versions"]["jax"])
    setups = [
        f"{revision} with JAX {' and '.join(sorted(versions))}, on {hardware}"
        for (revision, hardware), versions in versions_by_origin.items()
    ]
    return f"Measured {'in part ' * (len(setups) > 1)}at {'; in part at '.join(setups)}."


def format_table(header, table):
    lines = [header, ["---"] * len(header), *table]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def write_table(page, marker, header, table, rows):
    """Print a table, and write it between `<!-- marker -->` and `<!-- end -->` in `page`.

    Args:
        page: Path of a Markdown file, relative to the repository.
        marker: Name in the opening comment.
        header: Column titles.
        table: A list of cells for each line.
        rows: The stored rows behind the table, which determine its caption.
    """
    text = f"{format_table(header, table)}\n\n{format_caption(rows)}" if rows else "Not measured."
    print(text, end="\n\n")
    path, pattern = ROOT / page, rf"(?s)(?<=<!-- {marker} -->\n).*?(?=<!-- end -->)"
    content, match_count = re.subn(pattern, lambda _: f"\n{text}\n\n", path.read_text(), count=1)
    if not match_count:
        raise ValueError(f"{page} has no <!-- {marker} --> followed by <!-- end -->")
    path.write_text(content)
