"""`mosopi solve`: exact MoSoPI on a tabular MDP."""

import argparse
import dataclasses
import json
import math
import sys
import time
from typing import TYPE_CHECKING, Any

from mosopi_jax.config.imports import import_object
from mosopi_jax.errors import InputError, resolve_name

if TYPE_CHECKING:
    from mosopi_jax import exact

TOLERANCE = 1e-6
MAX_PRINTED_STATES = 64
# These two duplicate `exact.GREEDY`, so that `--help` does not import JAX.
GREEDY_NAMES = (
    "hard, mixture, safe_mixture, entropy, kl_penalty, trust_region, kronecker, clip, gradient"
)
GREEDY_FIELD_HELP = {
    "epsilon": "hard: probability of a random action; clip: clip range of the probability ratio",
    "rate": "mixture: mixture weight of the greedy policy",
    "temperature": "entropy: coefficient of the entropy bonus",
    "weight": "kl_penalty: coefficient of the KL penalty",
    "max_kl": "trust_region, kronecker: mean KL divergence of a step",
    "step_size": "gradient: step size",
    "decay": "entropy, kl_penalty, gradient: factor per iteration on temperature, weight or"
    " 1 / step size",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("env", metavar="ENV", help="FrozenLake-v1, Taxi-v4, garnet:100x5, my_file.py:make, ...")
    add("--gamma", type=float, default=0.99, metavar="G", help="discount factor (default: 0.99)")
    add("--m", type=float, default=math.inf, help="Bellman backups per iteration (default: inf)")
    add("--greedy", default="hard", metavar="NAME", help=f"{GREEDY_NAMES} (default: hard)")
    for field_name, description in GREEDY_FIELD_HELP.items():
        flag = f"--greedy.{field_name.replace('_', '-')}"
        add(flag, dest=field_name, type=float, metavar="X", help=description)
    add("--seconds", type=float, default=120, help="timeout in seconds (default: 120)")
    add("--json", action="store_true", help='print one JSON object, with "values" per state')


def _load_table(name: str) -> "exact.Table":
    from mosopi_jax import exact
    from mosopi_jax.envs.error_context import wrap_user_errors
    from mosopi_jax.envs.registry import get_env_import_path
    from mosopi_jax.envs.table import TableEnvironment

    if get_env_import_path(name) is None:
        return exact.load(name)
    # Import `name` itself, so that a randomisation suffix is an error and not silently dropped.
    make_env = import_object(name)
    with wrap_user_errors(name):
        env = make_env()
    if not isinstance(env, TableEnvironment):
        raise InputError(f"{name} must return a TableEnvironment; got {type(env).__name__}")
    return env.table


def _build_greedy_step(name: str, args: argparse.Namespace) -> "exact.Greedy":
    from mosopi_jax import exact

    default_step = exact.GREEDY[name]
    field_names = [field.name for field in dataclasses.fields(default_step)]
    overrides = {key: value for key in GREEDY_FIELD_HELP if (value := vars(args)[key]) is not None}
    for key in overrides.keys() - field_names:
        raise InputError(
            f"greedy step {name} has no field {key}; its fields: {', '.join(field_names) or 'none'}"
        )
    return dataclasses.replace(default_step, **overrides)


def _solve_with_timeout(
    algo: "exact.MoSoPI", table: "exact.Table", timeout_seconds: float
) -> "exact.Solution":
    """Solve in chunks of about a second: compiled code cannot check the clock or handle SIGINT."""
    from mosopi_jax import exact

    deadline = time.monotonic() + timeout_seconds
    iterate, chunk_iterations = exact.init(algo, table), 1
    while True:
        start_time = time.monotonic()
        max_iterations = int(iterate.iteration) + chunk_iterations
        solution = exact.solve(algo, table, TOLERANCE, max_iterations, iterate)
        iterate = solution.last
        if iterate.iteration < max_iterations or time.monotonic() > deadline:
            return solution
        if time.monotonic() - start_time < 0.5:
            chunk_iterations *= 2


def _format_report(report: dict[str, Any]) -> str:
    values, policy = report["values"], report["policy"]
    lines = [
        "{env}: greedy step {greedy}, m = {m}, gamma = {gamma}".format(**report),
        "iterations: {iterations}; values within {error_bound:.1e} of the optimum".format(**report),
        f"mean value of the initial states: {report['start_value']:.6f}",
        "",
        "state         value  action",
    ]
    for state, value in enumerate(values[:MAX_PRINTED_STATES]):
        most_likely_action = policy[state].index(max(policy[state]))
        lines.append(f"{state:5}  {value:z12.6f}  {most_likely_action:6}")
    if len(values) > MAX_PRINTED_STATES:
        lines.append(f"... and {len(values) - MAX_PRINTED_STATES} more; --json prints them all")
    return "\n".join(lines)


def run_solve(args: argparse.Namespace) -> None:
    """Solve the MDP and print the solution, then exit with status 1 if it has not converged."""
    import jax
    import numpy as np

    from mosopi_jax import exact

    if not args.seconds > 0:
        raise InputError(f"--seconds must be above 0; got {args.seconds:g}")
    greedy_name = resolve_name("greedy step", args.greedy, exact.GREEDY)
    algo = exact.MoSoPI(_build_greedy_step(greedy_name, args), args.m, args.gamma)
    table = _load_table(args.env)  # outside `enable_x64`, to get the same MDP as training does
    with jax.enable_x64():
        solution = jax.device_get(_solve_with_timeout(algo, table, args.seconds))
    if not np.isfinite(solution.error):
        raise InputError(f"the values of {args.env} overflow; scale its rewards down")
    report = {
        "env": args.env,
        "greedy": greedy_name,
        "m": "inf" if math.isinf(args.m) else int(args.m),
        "gamma": args.gamma,
        "converged": bool(solution.converged),
        "iterations": int(solution.last.iteration),
        "error_bound": float(solution.error),
        "start_value": float(np.dot(table.start, solution.last.values)),
        "values": solution.last.values.tolist(),
        "policy": solution.last.policy.tolist(),
    }
    print(json.dumps(report) if args.json else _format_report(report))
    if not solution.converged:
        reason = (
            "rounding error dominates the bound at this gamma and reward scale"
            if solution.stalled
            else "increase --seconds or --m, or use a harder greedy step"
        )
        print(f"not converged to {TOLERANCE:g}: {reason}", file=sys.stderr)
        raise SystemExit(1)
