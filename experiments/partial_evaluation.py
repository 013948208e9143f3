"""Ablations of `moppo`: the number of regressions, the return estimator and the greedy step."""

import trials
from trials import Trial

ENV_NAMES = ("Hopper-v5", "HalfCheetah-v5")
STEP_COUNT = 60_000


def build_overrides(m, estimator, **fields):
    return {"evaluation.m": m, "evaluation.estimator": {"kind": estimator} | fields}


# study: {label: (preset, overrides)}
STUDIES = {
    "regressions": {f"m = {m}": ("moppo", build_overrides(m, "one_step")) for m in (1, 2, 5, 25)},
    "estimators": {
        "5 regressions": ("moppo", build_overrides(5, "one_step")),
        "5-step returns": ("moppo", build_overrides(1, "n_step", n=5)),
        "5-step Retrace": ("moppo", build_overrides(1, "retrace", n=5)),
        "5 regressions on 5-step returns": ("moppo", build_overrides(5, "n_step", n=5)),
    },
    "greedy_steps": {name: (name, {}) for name in ("moppo", "motrpo", "moacktr", "mocpi", "mosac")},
}


def build_trials(study):
    """Return the trials of `study` by label, with one trial per environment."""
    return {
        label: [
            Trial(env_name, preset, STEP_COUNT, overrides, label, evaluation_count=6)
            for env_name in ENV_NAMES
        ]
        for label, (preset, overrides) in STUDIES[study].items()
    }


def main():
    args = trials.parse_arguments(__doc__, STUDIES)
    for study in args.tables:
        groups = build_trials(study)
        study_trials = [trial for group in groups.values() for trial in group]
        trials.run_trials(study_trials, args)
        table = [
            [label, *map(Trial.format_final_returns, group), trials.format_seed_count(group)]
            for label, group in groups.items()
        ]
        header = ["configuration", *ENV_NAMES, "seeds"]
        trials.write_table("docs/results.md", study, header, table, study_trials)
        trials.plot_curves(study_trials, study)


if __name__ == "__main__":
    main()
