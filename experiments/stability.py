"""The spread of final returns over seeds, and each as a fraction of its run's best evaluation."""

import per_sample
import trials
from trials import LOCOMOTION_ENVS, Trial, harness

TRIALS = [
    *per_sample.TRIALS.values(),
    *(Trial(env_name, "moppo", 1_000_000) for env_name in LOCOMOTION_ENVS[:2]),
]


def format_final_fractions(trial):
    fractions = [
        row["final_return"] / max(mean_return for _, mean_return in row["curve"])
        for row in trial.read_rows()
        if row["final_return"] is not None
    ]
    return harness.format_median(fractions, ".0%") if fractions else ""


def main():
    trials.run_trials(TRIALS, trials.parse_arguments(__doc__))
    table = [
        [
            f"`{trial.preset}`",
            trial.env_name,
            f"{trial.steps:,}",
            trial.format_final_returns(),
            format_final_fractions(trial),
            len(trial.read_rows()),
        ]
        for trial in TRIALS
    ]
    header = ["preset", "environment", "steps", "final return", "final / best", "seeds"]
    trials.write_table("docs/results.md", "stability", header, table, TRIALS)


if __name__ == "__main__":
    main()
