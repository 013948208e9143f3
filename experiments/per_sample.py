"""Sample efficiency: `moppo` and `mosopi` at 200k steps, against `ppo` and published returns."""

import math
import statistics

import trials
from trials import LOCOMOTION_ENVS, Trial

# Means at 200k steps on the v4 environments. SAC, CrossQ and SimbaV2 are from the result files of
# dojeon-ai/SimbaV2, XQC from danielpalenicek/xqc, and FlashSAC from Holiday-Robot/FlashSAC.
# environment: SAC's return, best return, best method
PUBLISHED_RETURNS = {
    "Hopper-v5": (2342, 3527, "XQC"),
    "Walker2d-v5": (1946, 5311, "FlashSAC"),
    "HalfCheetah-v5": (7679, 10835, "FlashSAC"),
    "Ant-v5": (2296, 5732, "SimbaV2"),
    "Humanoid-v5": (994, 9640, "FlashSAC"),
}
STEPS = {"moppo": 200_000, "mosopi": 200_000, "ppo": 1_000_000}
TRIALS = {
    (env_name, preset): Trial(env_name, preset, steps)
    for preset, steps in STEPS.items()
    for env_name in LOCOMOTION_ENVS
}


def main():
    trials.run_trials(TRIALS.values(), trials.parse_arguments(__doc__))
    summary, details = [], []
    for env_name, (sac_return, best_return, best_method) in PUBLISHED_RETURNS.items():
        env_trials = {preset: TRIALS[env_name, preset] for preset in STEPS}
        means = {
            preset: statistics.fmean(trial.read_final_returns() or [math.nan])
            for preset, trial in env_trials.items()
        }
        returns = [f"{value:,.0f}" for value in (*means.values(), sac_return)]
        summary.append([env_name, *returns, f"{best_return:,} ({best_method})"])
        seed_count = trials.format_seed_count(env_trials.values())
        details.append([*summary[-1], f"{means['mosopi'] / best_return:.0%}", seed_count])
    header = ["environment", "`moppo`, 200k", "`mosopi`, 200k", "`ppo`, 1M"]
    header += ["published SAC, 200k", "best published, 200k"]
    trials.write_table("README.md", "per_sample", header, summary, TRIALS.values())
    header += ["`mosopi` / best", "seeds"]
    trials.write_table("docs/results.md", "per_sample", header, details, TRIALS.values())
    trials.plot_curves(TRIALS.values(), "per_sample")


if __name__ == "__main__":
    main()
