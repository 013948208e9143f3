"""Final returns of the presets with their default hyperparameters.

small      every preset, on InvertedPendulum-v5 and a Garnet
baselines  trpo, acktr and sac, on locomotion
suites     moppo and ppo, on gymnax, Playground and Brax
"""

import trials
from trials import Trial

REPLAY_PRESETS = ("moppo", "mosopi", "motrpo", "moacktr", "mocpi", "mosac")
ON_POLICY_PRESETS = ("ppo", "trpo", "acktr", "cpi", "a2c")
SUITE_ENVS = (
    "gymnax:CartPole-v1",
    "gymnax:Pendulum-v1",
    "playground:CartpoleBalance",
    "brax:inverted_pendulum",
)
# table: {environment: {preset: steps}}
TABLES = {
    "small": {
        "InvertedPendulum-v5": dict.fromkeys(REPLAY_PRESETS, 30_000)
        | dict.fromkeys(ON_POLICY_PRESETS, 200_000)
        | {"sac": 10_000},
        "garnet:100x5": dict.fromkeys((*REPLAY_PRESETS, "dqn", "ampi"), 30_000)
        | dict.fromkeys(ON_POLICY_PRESETS, 300_000)
        | {"sac": 10_000},
    },
    "baselines": {
        "Hopper-v5": {"trpo": 1_000_000, "acktr": 1_000_000},
        "HalfCheetah-v5": {"sac": 100_000},
    },
    "suites": {env_name: {"moppo": 40_000, "ppo": 1_000_000} for env_name in SUITE_ENVS},
}


def build_trials(table_name):
    episode_count = 100 if table_name == "suites" else 20
    return [
        Trial(env_name, preset, steps, evaluation_count=1, episode_count=episode_count)
        for env_name, steps_by_preset in TABLES[table_name].items()
        for preset, steps in steps_by_preset.items()
    ]


def write_small_table(table_trials):
    """Write one line per preset, with one column per environment."""
    env_names, table = TABLES["small"], []
    for preset in dict.fromkeys(trial.preset for trial in table_trials):
        group = [trial for trial in table_trials if trial.preset == preset]
        cells = {trial.env_name: trial.format_final_returns() for trial in group}
        returns = [cells.get(env_name, "") for env_name in env_names]
        table.append([f"`{preset}`", *returns, trials.format_seed_count(group)])
    header = ["preset", *env_names, "seeds"]
    trials.write_table("docs/results.md", "small", header, table, table_trials)


def main():
    args = trials.parse_arguments(__doc__, TABLES)
    for table_name in args.tables:
        table_trials = build_trials(table_name)
        trials.run_trials(table_trials, args)
        if table_name == "small":
            write_small_table(table_trials)
        elif table_name == "baselines":
            trials.write_final_returns("docs/results.md", "baselines", table_trials)
        else:
            trials.write_final_returns("docs/environments.md", "presets", table_trials)


if __name__ == "__main__":
    main()
