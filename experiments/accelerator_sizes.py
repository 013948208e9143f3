"""Final returns with the presets' accelerator batch sizes, which a CPU can also train."""

import trials
from trials import LOCOMOTION_ENVS, Trial


def build_trial(env_name, preset, label="", **overrides):
    overrides["precision"] = "highest"  # the only precision of a CPU
    return Trial(env_name, preset, None, overrides, label, evaluation_count=10, backend="gpu")


TRIALS = [
    *(build_trial(env_name, "moppo") for env_name in LOCOMOTION_ENVS[:2]),
    *(build_trial(env_name, "ppo") for env_name in LOCOMOTION_ENVS[:3]),
    build_trial("HalfCheetah-v5", "ppo", "`ppo`, not staggered", stagger=False),
]


def main():
    trials.run_trials(TRIALS, trials.parse_arguments(__doc__))
    trials.write_final_returns("docs/accelerators.md", "sizes", TRIALS)


if __name__ == "__main__":
    main()
