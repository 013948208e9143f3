"""Environment steps per second while training, start-up time and peak memory.

Run it on an idle machine. Each measurement has its own process, and evaluates nothing.

  baselines  presets against SBX and Stable-Baselines3, on Hopper-v5
  gymnasium  ppo against SBX's, both on Gymnasium's CartPole-v1
  presets    every preset, on a small and a large environment
  mjx        moppo and ppo on the mjx engine; printed, but not part of the manual
"""

import harness
import trainers

_COMPARED_TRAINERS = ("ppo", "SBX PPO", "SB3 PPO", "sac", "SBX SAC, defaults", "moppo", "mosopi")
_CONTINUOUS_PRESETS = "moppo mosopi motrpo moacktr mocpi mosac sac ppo trpo acktr cpi a2c".split()
# table: {trainer: environments}
TABLES = {
    "baselines": dict.fromkeys(_COMPARED_TRAINERS, ("Hopper-v5",)),
    "gymnasium": dict.fromkeys(("ppo", "SBX PPO"), ("gymnasium:CartPole-v1",)),
    "presets": dict.fromkeys(_CONTINUOUS_PRESETS, ("InvertedPendulum-v5", "Humanoid-v5"))
    | dict.fromkeys(("dqn", "ampi"), ("FrozenLake-v1", "Taxi-v4")),
    "mjx": dict.fromkeys(("moppo", "ppo"), ("Hopper-v5",)),
}
COLUMNS = {
    "steps_per_second": "steps per second",
    "startup_seconds": "start-up, s",
    "peak_mb": "peak MB",
}


def measure_trainer(clock, name, env_name, seed, options, duration):
    trainer = trainers.create_trainer(name, env_name, seed, **options)
    return trainers.measure_throughput(clock, trainer, duration)


def write_table(results, table_name):
    table = []
    for name, env_names in TABLES[table_name].items():
        groups = [results.read(name=name, env=env_name) for env_name in env_names]
        if all(groups):
            cells = [harness.format_column(rows, key) for rows in groups for key in COLUMNS]
            table.append([trainers.format_name(name), *cells, min(map(len, groups))])
    prefixes = ["small: ", "large: "] if table_name == "presets" else [""]
    titles = [prefix + title for prefix in prefixes for title in COLUMNS.values()]
    header = ["algorithm", *titles, "seeds"]
    if table_name == "mjx":
        print(harness.format_table(header, table))
    else:
        harness.write_table("docs/speed.md", results.path.stem, header, table, results.read())


def main():
    parser = harness.create_parser(__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--duration", type=float, default=5, help="timed seconds (default: 5)")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="measure only these algorithms")
    args = parser.parse_args()
    cases = [
        {"name": name, "env": env_name}
        for name, env_names in TABLES[args.table].items()
        for env_name in env_names
        if name in (args.only or [name])
    ]
    if not args.report:
        trainers.check_installed(case["name"] for case in cases)

    def measure(name, env, seed):
        options = {"engine": "mjx"} if args.table == "mjx" else {}
        return harness.run_in_subprocess(measure_trainer, name, env, seed, options, args.duration)

    results = harness.Results(f"throughput_{args.table}")
    results.measure_missing(args, cases, measure)
    write_table(results, args.table)


if __name__ == "__main__":
    main()
