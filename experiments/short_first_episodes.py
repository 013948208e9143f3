"""`moppo` with and without `initial_time_limit`, on the environments that it affects most."""

import trials
from trials import Trial

TRIALS = [
    Trial("HalfCheetah-v5", "moppo", 60_000, evaluation_count=6),
    Trial(
        "HalfCheetah-v5",
        "moppo",
        60_000,
        {"initial_time_limit": 0},
        "`moppo`, full episodes",
        evaluation_count=6,
    ),
    Trial("HalfCheetah-v5", "moppo", 200_000),
    Trial("Ant-v5", "moppo", 200_000),
]

if __name__ == "__main__":
    trials.run_trials(TRIALS, trials.parse_arguments(__doc__))
    trials.write_final_returns("docs/results.md", "short_first_episodes", TRIALS)
