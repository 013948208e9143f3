"""`mosopi train`: build the algorithm and the environment from the options, and call `sweep`."""

import argparse
import contextlib
import datetime
import itertools
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mosopi_jax.cli import jax_setup, shared_arguments
from mosopi_jax.cli.train_options import ENV_OPTIONS, OPTION_KEYS, RUN_OPTIONS, merge_options
from mosopi_jax.config.parsing import parse_int
from mosopi_jax.errors import InputError, find_name, resolve_name

if TYPE_CHECKING:
    from mosopi_jax import Algorithm, Environment, Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "mosopi train PRESET --env ENV [flags]\n       mosopi train --config FILE [flags]"
    )
    parser.add_argument(
        "preset", nargs="?", metavar="PRESET", help="algorithm; see `mosopi presets`"
    )
    parser.add_argument(
        "-h",
        "--help",
        action="store_true",
        help="show this help, with the values that a run would use",
    )
    parser.add_argument(
        "--config", metavar="FILE", help="JSON file of these options; flags take precedence"
    )
    for key, (metavar, description) in (ENV_OPTIONS | RUN_OPTIONS).items():
        parser.add_argument("--" + key.replace("_", "-"), metavar=metavar, help=description)
        if key == "env":
            shared_arguments.add_env_arg_argument(parser)
    parser.add_argument(
        "--sweep",
        action="extend",
        nargs="+",
        metavar="PATH=V1,V2",
        help="hyperparameter sweep over a field's values; several fields form a grid",
    )
    shared_arguments.add_training_arguments(parser)
    parser.set_defaults(overrides={})  # undeclared flags are the algorithm's fields


def run_train(args: argparse.Namespace) -> None:
    options, override_layers = merge_options(args)
    if args.help:
        _print_help(args.parser, options, override_layers)
        return
    if args.distributed is not None and "out" not in options:
        raise InputError("--distributed needs --out, a directory that all hosts share")
    for key in ("out", "init_from"):
        if not isinstance(options.get(key, ""), str):
            raise InputError(f"{key} must be the path of a directory; got {options[key]!r}")

    from mosopi_jax.runs.specification.grid import count_runs
    from mosopi_jax.runs.sweep import sweep

    run_count = count_runs(options.get("seeds", 1), options["sweep"])
    jax_setup.configure_jax(run_count, str(options.get("env")), args.distributed)
    algo, env = _build_algorithm_and_env(options, override_layers)
    sweep_options = {
        key: options[key] for key in (*RUN_OPTIONS, "memory_gb", "tensorboard") if key in options
    }
    sweep_options |= {"started": args.start_time, "trust_code": args.trust_code}
    with contextlib.ExitStack() as cleanup:
        if "out" not in options:
            sweep_options["out"] = _create_output_directory(options)
            cleanup.callback(_remove_if_empty, sweep_options["out"])
        report_outcome(sweep(algo, env, grid=options["sweep"], **sweep_options))


def report_outcome(result: "Result") -> None:
    """Print the command that evaluates `result`, or exit with status 1 if every run diverged."""
    from mosopi_jax.runs.processes import is_primary_process

    if all(run.diverged for run in result.runs):
        raise SystemExit("mosopi: training diverged; try lower learning rates")
    if is_primary_process():
        print(f"Next: mosopi eval {shlex.quote(str(result.out))}")


def _print_help(
    parser: argparse.ArgumentParser, options: dict[str, Any], override_layers: list[Any]
) -> None:
    from mosopi_jax.cli.field_help import print_field_help

    options = {"preset": "moppo", "env": "Hopper-v5"} | options
    algo, env = _build_algorithm_and_env(options, override_layers)
    parser.print_help()
    print_field_help(algo, f"{options['preset']} on {env.name}")


def _build_algorithm_and_env(
    options: dict[str, Any], override_layers: list[Any]
) -> tuple["Algorithm", "Environment"]:
    from mosopi_jax import Algorithm, configure, make
    from mosopi_jax.presets import PRESETS

    preset = None
    if "preset" in options:
        preset = PRESETS[resolve_name("preset", str(options["preset"]), PRESETS)]
    elif "algorithm" not in options:
        raise InputError("PRESET is required, as in `mosopi train moppo --env Hopper-v5`")
    if "env" not in options:
        raise InputError("--env is required; `mosopi envs` lists the environments")

    episode_length = options.get("episode_length")
    if episode_length is not None:
        episode_length = parse_int(episode_length, "episode_length", at_least=1)
    env = make(
        options["env"],
        engine=options.get("engine"),
        episode_length=episode_length,
        **options.get("env_args", {}),
    )
    algo = preset(env) if preset else Algorithm()
    for overrides in override_layers:
        _check_top_level_keys(algo, overrides)
        algo = configure(algo, overrides)
    return algo, env


def _check_top_level_keys(algo: "Algorithm", overrides: Any) -> None:
    """Reject unknown keys before `configure` does, to suggest options as well as fields."""
    from mosopi_jax.config.overrides import KIND_KEY, iterate_fields, suggest_path

    if not isinstance(overrides, dict):
        raise InputError(f'"algorithm" must be an object of fields; got {overrides!r}')
    valid_keys = [KIND_KEY, *OPTION_KEYS, *(path for path, _, _ in iterate_fields(algo))]
    for key in overrides:
        if "." not in key and not find_name(key, valid_keys):
            raise InputError(f"unknown option {key!r}; {suggest_path(key, valid_keys)}")


def _create_output_directory(options: dict[str, Any]) -> Path:
    """Create a directory in `runs/`. `mkdir` is atomic, so concurrent commands get one each."""
    env_name = re.sub(r"[^\w.-]+", "-", Path(options["env"].strip()).name)
    stem = f"{options.get('preset', 'run')}-{env_name}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    for attempt in itertools.count(1):
        suffix = f"-{attempt}" if attempt > 1 else ""
        directory = Path("runs", stem.strip().lower() + suffix)
        with contextlib.suppress(FileExistsError):
            directory.mkdir(parents=True)
            break
    return directory


def _remove_if_empty(directory: Path) -> None:
    """Remove `directory` if it is empty, and then its parent if that is."""
    with contextlib.suppress(OSError):
        directory.rmdir()
        directory.parent.rmdir()
