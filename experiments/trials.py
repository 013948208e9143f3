"""Training trials that have no current result, and reading their results.

Each seed of a trial is a row of results/curves.jsonl, which applies only while the preset resolves
to the same algorithm. Concurrent copies of a script, one per core, share the work.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import math
import sys
import tempfile
from pathlib import Path

import filelock
import jax
import numpy as np

import mosopi_jax as mosopi
from mosopi_jax import exact
from mosopi_jax.config.overrides import iterate_fields, serialise_config
from mosopi_jax.training.scoring import evaluate_policy

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import harness

RESULTS = harness.Results("curves", group_by=["key"], directory=Path(__file__).parent / "results")
LOCOMOTION_ENVS = ("Hopper-v5", "Walker2d-v5", "HalfCheetah-v5", "Ant-v5", "Humanoid-v5")
CURVE_EPISODE_COUNT = 5

make_env = functools.cache(mosopi.make)


def get_non_default_fields(algo):
    """Return the fields of `algo` that differ from their declared defaults, by path."""
    values, default_prefixes = {}, ()
    for path, field, value in iterate_fields(algo):
        if path.startswith(default_prefixes):
            continue
        config, default = serialise_config(value), field.default
        if field.default_factory is not dataclasses.MISSING:
            default = field.default_factory()
        if default is not dataclasses.MISSING and config == serialise_config(default):
            default_prefixes += (f"{path}.",)
        else:
            values[path] = config["kind"] if isinstance(config, dict) else config
    return values


@dataclasses.dataclass
class Trial:
    """One configuration on one environment.

    Args:
        env_name: Argument of `mosopi.make`.
        preset: Name of the preset.
        steps: Environment steps per run; None for the preset's default.
        overrides: Argument of `mosopi.configure`.
        label: Name of its curve; by default the preset's.
        evaluation_count: Number of evenly spaced points on the learning curve.
        episode_count: Number of episodes that evaluate the final policy.
        backend: The backend whose batch sizes the preset uses.
    """

    env_name: str
    preset: str
    steps: int | None
    overrides: dict = dataclasses.field(default_factory=dict)
    label: str = ""
    evaluation_count: int = 20
    episode_count: int = 20
    backend: str = "cpu"

    @functools.cached_property
    def algo(self):
        build_preset = mosopi.presets.PRESETS[self.preset]
        return mosopi.configure(build_preset(make_env(self.env_name), self.backend), self.overrides)

    @property
    def step_count(self):
        return self.steps or mosopi.presets.default_steps(self.algo)

    @functools.cached_property
    def key(self):
        """A hash that omits fields at their defaults, so that a new field does not change it."""
        identity = [self.env_name, self.step_count, self.evaluation_count, self.episode_count]
        identity.append(get_non_default_fields(self.algo))
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]

    @property
    def is_tabular(self):
        return self.env_name.startswith("garnet")

    def read_rows(self):
        return sorted(RESULTS.read(key=self.key), key=lambda row: row["seed"])

    def read_final_returns(self):
        """Return the final return of each seed, which is -inf after a divergence."""
        returns = [row["final_return"] for row in self.read_rows()]
        return [-math.inf if value is None else value for value in returns]

    def format_final_returns(self, spec=None):
        if not (returns := self.read_final_returns()):
            return "not measured"
        spec = spec or (".1%" if self.is_tabular else ",.0f")
        return harness.format_median(returns, spec).replace("-inf", "diverged")

    def measure_seed(self, seed):
        [run] = mosopi.sweep(
            self.algo,
            make_env(self.env_name),
            steps=self.step_count,
            seed=seed,
            eval_every=self.step_count // self.evaluation_count,
            eval_episodes=CURVE_EPISODE_COUNT,
            progress=False,
        ).runs
        evaluations = [row for row in run.metrics if "eval_return" in row]
        return {
            "env": self.env_name,
            "preset": self.preset,
            "overrides": self.overrides,
            "steps": self.step_count,
            "final_return": None if run.diverged else self._compute_return(run.policy, seed),
            "curve": [[row["step"], round(row["eval_return"], 1)] for row in evaluations],
            "device": jax.devices()[0].device_kind,
        }

    def _compute_return(self, policy, seed):
        """On a Garnet it is exact, and scaled from 0 (uniform policy) to 1 (optimal policy)."""
        env, gamma = make_env(self.env_name), self.algo.gamma
        if not self.is_tabular:
            result = evaluate_policy(policy, env, jax.random.key(seed), self.episode_count)
            return round(float(result.compute_mean(result.episode_return)), 1)
        mdp = env.table
        learned_policy = np.eye(mdp.n_actions)[policy(np.arange(mdp.n_states))]
        optimal_policy = exact.greedy_policy(exact.optimal_q(mdp, gamma))
        learned, uniform, optimal = (
            float(exact.expected_return(mdp, probabilities, gamma))
            for probabilities in (learned_policy, exact.uniform(mdp), optimal_policy)
        )
        return round((learned - uniform) / (optimal - uniform), 4)


def parse_arguments(description, table_names=()):
    """Parse the command line. A script with `table_names` takes a selection, as `args.tables`."""
    parser = harness.create_parser(description)
    parser.add_argument("--env", nargs="+", help="train only on these environments")
    parser.add_argument("--preset", nargs="+", help="train only these presets")
    if table_names:
        parser.add_argument("tables", nargs="*", choices=table_names, help="default: all")
    args = parser.parse_args()
    if table_names:
        args.tables = args.tables or list(table_names)
    return args


def run_trials(trials, args):
    """Train the seeds that have no result from this machine and version of JAX."""
    selected_trials = [
        trial
        for trial in trials
        if trial.env_name in (args.env or [trial.env_name])
        and trial.preset in (args.preset or [trial.preset])
        and not args.report
    ]
    for trial in selected_trials if args.restart else []:
        RESULTS.delete(key=trial.key)
    for trial in selected_trials:
        for seed in harness.list_seeds(args):
            lock = filelock.FileLock(Path(tempfile.gettempdir(), f"mosopi-{trial.key}-{seed}.lock"))
            with contextlib.suppress(filelock.Timeout), lock.acquire(blocking=False):
                if not RESULTS.read_current(key=trial.key, seed=seed):
                    RESULTS.record({"key": trial.key, "seed": seed}, trial.measure_seed(seed))


def format_seed_count(trials):
    return harness.format_range([len(trial.read_rows()) for trial in trials])


def write_table(page, marker, header, table, trials):
    rows = [row for trial in trials for row in trial.read_rows()]
    harness.write_table(page, marker, header, table, rows)


def write_final_returns(page, marker, trials):
    """Write a table with one line per trial."""
    table = [
        [
            trial.env_name,
            trial.label or f"`{trial.preset}`",
            f"{trial.step_count:,}",
            trial.format_final_returns(),
            len(trial.read_rows()),
        ]
        for trial in trials
    ]
    header = ["environment", "preset", "steps", "final return", "seeds"]
    write_table(page, marker, header, table, trials)


def plot_curves(trials, name):
    records = [
        {"env": trial.env_name, "label": trial.label or trial.preset, "seed": row["seed"]}
        | {"step": step, "eval_return": mean_return, "diverged": row["final_return"] is None}
        for trial in trials
        for row in trial.read_rows()
        for step, mean_return in row["curve"]
    ]
    if records:
        mosopi.plot(records, harness.FIGURES_DIRECTORY / f"{name}.png")
