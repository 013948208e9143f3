"""The GPU benchmarks, in order of importance. Repeat the command until no job is left.

Each result is stored in accelerator.jsonl as soon as its job ends, and is not measured again. The
jobs of a group compile concurrently, and are then timed one at a time.
"""

import argparse
import dataclasses
import functools
import os
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import accelerator_jobs as jobs
import brax_race
import harness
import psutil
from harness import select_size

RACE_ENVS = (
    "playground:CheetahRun",
    "playground:WalkerWalk",
    "playground:HumanoidWalk",
    "brax:ant:positional",
)
ROBOT_ENVS = {"Go1": "playground:Go1JoystickFlatTerrain", "G1": "playground:G1JoystickFlatTerrain"}
_LOOPS_IN_GRAPHS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CONDITIONAL,WHILE",
    "xla_gpu_graph_min_graph_size": 1,
    "xla_disable_hlo_passes": "dynamic-slice-annotator",  # annotated slices cannot join a graph
}
# name: command-line flags, XLA options
VARIANTS = {
    "defaults": ("", {}),
    "4,096 environments": ("--num-envs 4096 --rollout-length 2", {}),
    "batch 8,192": ("--greedy.batch-size 8192 --evaluation.batch-size 8192", {}),
    "half the updates": ("--source.windows 8192 --source.states 61440", {}),
    "width 256": ("--critic.network.hidden 256x256 --policy.network.hidden 256x256", {}),
    "float32 products": ("--precision highest", {}),
    "autotuned Triton": ("", {"xla_gpu_autotune_level": 4, "xla_gpu_enable_triton_gemm": True}),
    "loops in graphs": ("", _LOOPS_IN_GRAPHS),
}
_LABEL_NAMES = ("item", "engine", "env", "name", "seed", "runs", "num_envs", "cache")


@dataclasses.dataclass
class Group:
    """Concurrent jobs, as pairs of labels and (function, *arguments)."""

    jobs: list[tuple[dict, tuple]]
    estimated_seconds: float
    caches: tuple[str, ...] = ("cold",)


def get_env_name():
    return select_size("Hopper-v5", "InvertedPendulum-v5")


def list_main_groups(args):
    """The README's command on each engine, with cold and warm caches."""
    argv = ["moppo", "--env", get_env_name(), "--seed", str(args.seed), "--engine"]
    for engine in select_size(("warp", "native", "mjx"), ("warp",)):
        job = {"engine": engine, "seed": args.seed}, (jobs.run_train_command, [*argv, engine])
        # One job per group, so that the start-up time is what a user sees.
        yield Group([job], 300 if engine == "mjx" else 120, ("cold", "warm"))


def _list_race_groups(args, env_names, baselines, timeout):
    trainers = {args.preset: brax_race.train_preset}
    trainers |= dict.fromkeys(baselines, brax_race.train_baseline)
    for env_name in env_names:
        group_jobs = [
            (
                {"env": env_name, "name": name, "seed": args.seed},
                (train, env_name, name, args.seed, timeout),
            )
            for name, train in trainers.items()
        ]
        yield Group(group_jobs, len(group_jobs) * timeout, tuple(args.caches))


def list_race_groups(args):
    """Seconds to 90% of the higher final return of Brax's PPO and SAC."""
    env_names = select_size(args.env, args.env[:1])
    yield from _list_race_groups(args, env_names, brax_race.BASELINES, args.timeout or 150)


def list_variant_groups(args):
    """The README's command with other sizes, precision and XLA options, on a tuning seed."""
    argv, group_jobs = ["moppo", "--env", get_env_name(), "--engine", "warp"], []
    for name in select_size(VARIANTS, ["float32 products"]):
        flags, xla_options = VARIANTS[name]
        call = jobs.run_train_command, argv + flags.split(), xla_options
        group_jobs.append(({"name": name}, call))
    yield Group(group_jobs, 90 + 25 * len(group_jobs))


def list_robot_groups(args):
    """Go1 and G1 against Brax's PPO, on the tasks' default configurations."""
    env_names = [ROBOT_ENVS[robot] for robot in args.robot or select_size(ROBOT_ENVS, ())]
    yield from _list_race_groups(args, env_names, ["Brax PPO"], args.timeout or 240)


def list_check_groups(args):
    """The quick tests, and a checkpoint resumed on a CPU."""
    resume_job = {"name": "resume on a CPU"}, (jobs.resume_on_cpu, get_env_name())
    yield Group([({"name": "tests"}, (jobs.run_tests,)), resume_job], 400)


def list_sweep_groups(args):
    """Steps per second of 1 and of 32 runs of moppo, with 128 environments each."""
    overrides = {"num_envs": select_size(128, 2), "source.warmup": 0}
    call = jobs.measure_throughput, "moppo", get_env_name(), overrides
    yield Group([({"runs": count}, (*call, count)) for count in (1, select_size(32, 2))], 120)


def list_scaling_groups(args):
    """Steps per second and XLA's peak memory of ppo, from 64 to 32,768 environments."""
    call = jobs.measure_throughput, "ppo", get_env_name()
    overrides = [{"num_envs": count} for count in select_size((64, 512, 4096, 32_768), (4, 8))]
    yield Group([(override, (*call, override)) for override in overrides], 120)


ITEMS = {
    "main": list_main_groups,
    "race": list_race_groups,
    "variants": list_variant_groups,
    "robots": list_robot_groups,
    "checks": list_check_groups,
    "sweep": list_sweep_groups,
    "scaling": list_scaling_groups,
}


def list_pending_groups(results, args):
    """Yield each group without the jobs that have a result for its last cache state."""
    for item in args.items or ITEMS:
        for group in ITEMS[item](args):
            pending_jobs = [
                ({"item": item} | labels, call)
                for labels, call in group.jobs
                if not results.read(item=item, cache=group.caches[-1], **labels)
            ]
            if pending_jobs:
                yield dataclasses.replace(group, jobs=pending_jobs)


def record_result(results, labels, job_count, future):
    if error := future.exception():
        print(f"failed: {labels}", *traceback.format_exception(error, limit=-3), file=sys.stderr)
    else:
        results.record(labels, future.result() | {"concurrent_jobs": job_count})


def run_group(results, group, deadline):
    job_labels, calls = zip(*group.jobs, strict=True)
    with tempfile.TemporaryDirectory() as root:
        cache_directories = [Path(root, str(index)) for index in range(len(calls))]
        for cache in group.caches:
            if time.monotonic() > deadline:
                return
            futures = harness.run_concurrently(calls, cache_directories)
            submitted_futures = []
            for labels, future in zip(job_labels, futures, strict=True):
                future.add_done_callback(
                    functools.partial(record_result, results, labels | {"cache": cache}, len(calls))
                )
                submitted_futures.append(future)
            if any(future.exception() for future in submitted_futures):
                return  # a failed job leaves its cache incomplete


def kill_jobs():
    for process in psutil.Process().children(recursive=True):
        process.kill()


def plot_scaling(rows, path):
    from matplotlib.figure import Figure

    figure = Figure((6.4, 2.6), layout="constrained")
    figure.suptitle(f"ppo on {get_env_name()}, {rows[0]['device']}", fontsize="medium")
    labels = {"steps_per_second": "steps per second", "peak_mb": "XLA's peak memory, MB"}
    for axes, (key, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        axes.loglog([row["num_envs"] for row in rows], [row[key] for row in rows], "o-")
        axes.set(xlabel="environments", ylabel=label)
    figure.savefig(path, dpi=200)


def parse_arguments():
    item_help = "\n".join(f"  {name:9} {function.__doc__}" for name, function in ITEMS.items())
    parser = argparse.ArgumentParser(
        description=f"{__doc__}\n{item_help}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("items", nargs="*", choices=[*ITEMS, []], metavar="ITEM", help="default: all")
    add("--seconds", type=float, default=520, help="timeout of this command (default: 520)")
    add("--seed", type=int, default=harness.FIRST_SEED)
    add("--preset", default="mosopi", help="the preset to compare with Brax")
    add("--env", nargs="+", default=RACE_ENVS, choices=RACE_ENVS, metavar="ENV", help="of `race`")
    add("--robot", nargs="+", choices=ROBOT_ENVS, help="of `robots` (default: both)")
    add("--timeout", type=float, help="seconds per trainer (default: race 150, robots 240)")
    add("--caches", nargs="+", default=["cold"], choices=["cold", "warm"], help="of `race`")
    add("--results", type=Path, default=harness.RESULTS_DIRECTORY, help="output directory")
    add("--smoke-test", action="store_true", help="run at sizes that a CPU can finish")
    args = parser.parse_args()
    if args.caches[0] != "cold":
        parser.error("--caches must begin with cold, which fills the caches")
    if args.smoke_test and args.results == harness.RESULTS_DIRECTORY:
        parser.error("--smoke-test needs --results, to keep its rows apart from real measurements")
    return args


def main():
    args = parse_arguments()
    # Each job is its own group, so calls on different hosts add to the same file.
    results = harness.Results("accelerator", group_by=_LABEL_NAMES, directory=args.results)
    if args.smoke_test:
        os.environ[harness.SMOKE_TEST_VARIABLE] = "1"
    deadline = time.monotonic() + args.seconds
    timer = threading.Timer(args.seconds, kill_jobs)
    timer.daemon = True
    timer.start()
    for index, group in enumerate(list(list_pending_groups(results, args))):
        if index and time.monotonic() + select_size(group.estimated_seconds, 0) > deadline:
            break
        run_group(results, group, deadline)
    if rows := results.read(item="race") + results.read(item="robots"):
        brax_race.print_report(rows)
    if rows := results.read(item="scaling"):
        plot_scaling(sorted(rows, key=lambda row: row["num_envs"]), args.results / "scaling.png")
    if pending_count := sum(len(group.jobs) for group in list_pending_groups(results, args)):
        sys.exit(f"{pending_count} jobs are left; repeat the command")
    print("No job is left.")


if __name__ == "__main__":
    main()
