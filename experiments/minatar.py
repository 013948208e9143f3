"""`moppo` on MinAtar's Breakout, beside the published returns of DQN."""

import trials
from trials import Trial

TRIALS = [Trial("gymnax:Breakout-MinAtar", "moppo", 32_000, evaluation_count=4, episode_count=100)]
# By steps. Read from img/learning_curves.gif in github.com/kenjyoung/MinAtar at commit 4241f24.
PUBLISHED_DQN_RETURNS = {1_000_000: 9, 5_000_000: 10}
PUBLISHED_SEED_COUNT = 30


def main():
    trials.run_trials(TRIALS, trials.parse_arguments(__doc__))
    table = [
        [
            f"`{trial.preset}`",
            f"{trial.step_count:,}",
            trial.format_final_returns(".1f"),
            len(trial.read_rows()),
        ]
        for trial in TRIALS
    ]
    table += [
        ["DQN, published", f"{steps:,}", f"about {mean_return}", PUBLISHED_SEED_COUNT]
        for steps, mean_return in PUBLISHED_DQN_RETURNS.items()
    ]
    header = ["algorithm", "steps", "return", "seeds"]
    trials.write_table("docs/pixels.md", "minatar", header, table, TRIALS)


if __name__ == "__main__":
    main()
