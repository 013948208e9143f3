"""Wall-clock time from a cold start to a target return, against SBX or Stable-Baselines3.

Run it on an idle machine. Every policy is evaluated by the same code in Gymnasium, with the clock
paused. A baseline's remaining seeds are skipped once most of its seeds have timed out.
"""

import math
import statistics

import harness
import trainers

# environment: target return, preset
TARGETS = {
    "Hopper-v5": (2500, "ppo"),
    "Walker2d-v5": (3000, "mosopi"),
    "HalfCheetah-v5": (5000, "mosopi"),
    "Ant-v5": (3000, "mosopi"),
    "Humanoid-v5": (2000, "mosopi"),
}
LIBRARIES = {"sbx": ("SBX PPO", "SBX SAC", "SBX CrossQ"), "sb3": ("SB3 PPO", "SB3 SAC")}
PRESET_TIMEOUT_SECONDS = 600
MAX_EPISODE_COUNT = 5


def evaluate_policy(policy, env_name, target_return):
    """Return the mean episode return, stopping early if it is at most half of the target."""
    returns = []
    for seed in range(MAX_EPISODE_COUNT):
        returns.append(harness.compute_gymnasium_return(policy, env_name, seed))
        if statistics.fmean(returns) <= target_return / 2:
            break
    return statistics.fmean(returns)


def train_to_target(clock, name, env_name, seed, timeout):
    """Return a row whose curve holds [seconds, steps, return] for each evaluation."""
    target_return, _ = TARGETS[env_name]
    curve, next_evaluation_time = [], 0
    for steps, get_policy in trainers.create_trainer(name, env_name, seed):
        if (now := clock()) >= min(next_evaluation_time, timeout):
            with clock.pause():
                mean_return = round(evaluate_policy(get_policy(), env_name, target_return))
            curve.append([round(now, 1), steps, mean_return])
            reached, next_evaluation_time = mean_return >= target_return, now + max(1, 0.07 * now)
            if reached or now >= timeout:
                return {"seconds": round(now, 1), "reached": reached, "curve": curve}


def get_median(rows):
    """Return the median time to the target, which is infinite unless most runs reached it."""
    times = [row["seconds"] if row["reached"] else math.inf for row in rows]
    return statistics.median(times or [math.inf])


def get_median_lower_bound(rows):
    """Return the median with each timeout counted as a time to the target."""
    return statistics.median(row["seconds"] for row in rows)


def is_complete(rows, seed, timeout):
    """Return whether `seed` has reached the target, or has run for at least `timeout`."""
    return any(row["reached"] or row["seconds"] >= timeout for row in rows if row["seed"] == seed)


def measure_environment(results, env_name, args):
    _, preset = TARGETS[env_name]
    baselines = LIBRARIES[args.library]

    def read_runs(name):
        return results.read_current(env=env_name, name=name)

    def measure_run(name, seed, timeout):
        if not is_complete(read_runs(name), seed, timeout):
            row = harness.run_in_subprocess(train_to_target, name, env_name, seed, timeout)
            results.record({"env": env_name, "name": name, "seed": seed}, row)

    for seed in harness.list_seeds(args):
        measure_run(preset, seed, PRESET_TIMEOUT_SECONDS)
    for name in baselines:
        # A baseline that is slower than another cannot change the speed-up.
        other_medians = [get_median(read_runs(other)) for other in baselines if other != name]
        preset_median = get_median_lower_bound(read_runs(preset))
        timeout = min(args.timeout_factor * preset_median, *other_medians)
        for seed in harness.list_seeds(args):
            if sum(row["seconds"] >= timeout for row in read_runs(name)) <= args.seeds / 2:
                measure_run(name, seed, timeout)


def format_median_seconds(rows):
    lower_bound = get_median_lower_bound(rows)
    return f"{'>' * (get_median(rows) > lower_bound)}{lower_bound:.0f}"


def format_seconds(rows):
    """Format "median (min to max)", where ">" marks a lower bound."""
    times = sorted(row["seconds"] for row in rows if row["reached"])
    if not times or len(rows) == 1:
        return format_median_seconds(rows)
    longest = f"{'>' * (len(times) < len(rows))}{max(row['seconds'] for row in rows):.0f}"
    return f"{format_median_seconds(rows)} ({times[0]:.0f} to {longest})"


def format_speedup(preset_rows, baseline_rows):
    baseline_seconds = get_median_lower_bound(baseline_rows)
    if math.isinf(get_median(preset_rows)):
        return "target not reached"
    speedup = baseline_seconds / get_median(preset_rows)
    is_lower_bound = get_median(baseline_rows) > baseline_seconds
    return f">{math.floor(10 * speedup) / 10}" if is_lower_bound else f"{speedup:.1f}"


def write_tables(results, library):
    baselines, details, summary = LIBRARIES[library], [], []
    for env_name, (target_return, preset) in TARGETS.items():
        runs = [results.read(env=env_name, name=name) for name in (preset, *baselines)]
        if not all(runs):
            continue
        preset_runs, fastest_runs = runs[0], min(runs[1:], key=get_median_lower_bound)
        labels = [env_name, f"{target_return:,}", f"`{preset}`"]
        speedup = format_speedup(preset_runs, fastest_runs)
        seed_counts = ", ".join(str(len(rows)) for rows in runs)
        seconds = map(format_seconds, runs) if library == "sbx" else []
        details.append([*labels, *seconds, speedup, seed_counts])
        summary.append([*labels, *map(format_median_seconds, (preset_runs, fastest_runs)), speedup])

    header, rows = ["environment", "target return", "preset"], results.read()
    time_columns = ["mosopi-jax", *baselines] if library == "sbx" else []
    details_header = [*header, *time_columns, "speed-up", "seeds"]
    harness.write_table("docs/speed.md", f"race_{library}", details_header, details, rows)
    if library == "sbx":
        summary_header = [*header, "mosopi-jax, seconds", "SBX, seconds", "speed-up"]
        harness.write_table("README.md", "race", summary_header, summary, rows)


def plot_curves(results):
    """A run that reached its target is extended to the end of its environment's longest run."""
    import mosopi_jax as mosopi

    records = []
    for env_name in TARGETS:
        rows = results.read(env=env_name)
        end_time = max((row["seconds"] for row in rows), default=0)
        for row in sorted(rows, key=lambda row: row["name"] in trainers.BASELINES):
            label = row["name"] if row["name"] in trainers.BASELINES else "mosopi-jax"
            extension = [[end_time, *row["curve"][-1][1:]]] if row["reached"] else []
            records += [
                {"env": env_name, "label": label, "seed": row["seed"]}
                | {"seconds": seconds, "eval_return": mean_return}
                for seconds, _, mean_return in row["curve"] + extension
            ]
    mosopi.plot(records, harness.FIGURES_DIRECTORY / "race.png", x="seconds")


def main():
    parser = harness.create_parser(__doc__)
    parser.add_argument("library", nargs="?", choices=LIBRARIES, default="sbx")
    parser.add_argument("--env", nargs="+", choices=TARGETS, default=TARGETS, metavar="ENV")
    parser.add_argument(
        "--timeout-factor",
        type=float,
        default=6,
        metavar="X",
        help="a baseline's timeout, as a multiple of the preset's median (default: 6)",
    )
    args = parser.parse_args()
    results = harness.Results(f"race_{args.library}", group_by=["env"])
    if not args.report:
        trainers.check_installed(LIBRARIES[args.library])
        for env_name in args.env:
            if args.restart:
                results.delete(env=env_name)
            measure_environment(results, env_name, args)
    write_tables(results, args.library)
    if args.library == "sbx":
        plot_curves(results)


if __name__ == "__main__":
    main()
