"""`mosopi eval`: evaluate the policies of a run directory on new episodes."""

import argparse
import dataclasses
import json
import math
import sys
import warnings
from typing import TYPE_CHECKING, Any

from mosopi_jax.cli import jax_setup, shared_arguments
from mosopi_jax.errors import InputError

if TYPE_CHECKING:
    from mosopi_jax.training.scoring import EvaluationResult


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared_arguments.add_directory_argument(parser)
    parser.add_argument(
        "--episodes", default=20, metavar="N", help="episodes per run (default: 20)"
    )
    parser.add_argument("--seed", default=0, metavar="S", help="evaluation seed (default: 0)")
    parser.add_argument(
        "--engine",
        metavar="NAME",
        help="native, warp or mjx; for Gymnasium, sync or async (default: the one of training)",
    )
    shared_arguments.add_best_argument(parser)
    parser.add_argument(
        "--json",
        action="store_true",
        help='JSON output: one line per run, with "run" and "mean_return"',
    )
    shared_arguments.add_env_argument(parser)
    shared_arguments.add_trust_argument(parser)


def run_eval(args: argparse.Namespace) -> None:
    """Evaluate each run that has a checkpoint, all with the same key, and print a line for each."""
    import jax
    import numpy as np

    from mosopi_jax.numerics.trees import index_tree
    from mosopi_jax.runs.precision import explain_precision
    from mosopi_jax.runs.specification.config import parse_episode_count
    from mosopi_jax.runs.specification.grid import parse_seed
    from mosopi_jax.runs.storage.directory import RunDirectory
    from mosopi_jax.runs.storage.policies import load_policy_checkpoint
    from mosopi_jax.training.scoring import evaluate_policy

    jax_setup.enable_compilation_cache()
    warnings.showwarning = lambda message, *_: print(message, file=sys.stderr)  # type: ignore
    episode_count = parse_episode_count(args.episodes, "--episodes")
    seed = parse_seed(args.seed)
    directory = RunDirectory(args.directory)
    config = directory.read_sweep_config(args.trust_code)
    config = dataclasses.replace(config, engine=args.engine or config.engine)
    with explain_precision(directory):
        env = config.make_environment(args.env, args.trust_code, args.env_args)
        config.spaces.check_policy_fits(env)
    key = jax.random.key(np.uint32(seed))

    reports: list[dict[str, Any]] = []
    for batch_index, run_indices in enumerate(config.batches):
        if not (checkpoint := load_policy_checkpoint(directory, config, batch_index)):
            print(f"no checkpoint yet of run {', '.join(map(str, run_indices))}", file=sys.stderr)
            continue
        policies = checkpoint.best if args.best else checkpoint.latest
        for row_index, run_index in enumerate(run_indices):
            policy = index_tree(policies, row_index)
            with env.manage_instances() as managed_env:
                result = evaluate_policy(policy, managed_env, key, episode_count)
            reports.append(
                {
                    "run": run_index,
                    **_summarise_returns(jax.device_get(result)),
                    "episodes": episode_count,
                    "diverged": bool(checkpoint.diverged[row_index]),
                    **vars(config.runs[run_index]),
                    **_summarise_env_metrics(result),
                }
            )
    if not reports:
        raise InputError(f"{directory.path} has no checkpoint yet")
    for report in sorted(reports, key=lambda report: report["run"]):
        print(json.dumps(report) if args.json else _format_report(report))


def _summarise_returns(result: "EvaluationResult") -> dict[str, Any]:
    """Return the statistics of the episodes that did not end in a simulation failure."""
    import numpy as np

    returns = np.asarray(result.episode_return[~result.failed], float)
    return {
        "mean_return": returns.mean() if returns.size else None,
        "std_return": returns.std() if returns.size else None,
        "eval_failures": int(result.failed.sum()),
    }


def _summarise_env_metrics(result: "EvaluationResult") -> dict[str, float | None]:
    """Return each `eval/NAME`, with None where no episode has a value."""
    means = result.compute_env_metrics()
    return {name: float(mean) if math.isfinite(mean) else None for name, mean in means.items()}


def _format_report(report: dict[str, Any]) -> str:
    from mosopi_jax.runs.progress import format_number, format_overrides
    from mosopi_jax.training.metrics import EVAL_PREFIX

    configuration = f"seed {report['seed']} {format_overrides(report['overrides'])}".strip()
    label = f"run {report['run']} ({configuration})"
    if report["mean_return"] is None:
        return f"{label}: all {report['episodes']} episodes ended in a simulation failure"
    mean, std = format_number(report["mean_return"]), format_number(report["std_return"])
    line = f"{label}: return {mean}, standard deviation {std}, {report['episodes']} episodes"
    if report["eval_failures"]:
        line += f", of which {report['eval_failures']} failed and are left out"
    if report["diverged"]:
        line += "; from before it diverged"
    metric_lines = [
        f"  {name}: {value:.4g}"
        for name, value in report.items()
        if name.startswith(EVAL_PREFIX) and value is not None
    ]
    return "\n".join([line, *metric_lines])
