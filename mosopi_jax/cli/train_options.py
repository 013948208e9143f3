"""The options of `mosopi train`, and the merging of its flags over a config file."""

import argparse
import re
from typing import Any

from mosopi_jax.cli.config_file import read_config_file
from mosopi_jax.errors import InputError, find_name, normalise_name

# The metavar and help text of each option. These are the arguments of `make`.
ENV_OPTIONS = {
    "env": ("ENV", "environment; see `mosopi envs`"),
    "engine": (
        "NAME",
        "physics engine of a MuJoCo or Playground environment: native, warp or mjx (default: by"
        " device); for Gymnasium, async gives each instance its own process",
    ),
    "episode_length": ("N", "time limit in steps (default: the environment's)"),
}
# These are arguments of `sweep`.
RUN_OPTIONS = {
    "steps": ("N", "total environment steps per run, as 100000, 1e5 or 100k (default: by preset)"),
    "horizon": ("N", "schedule length in environment steps (default: --steps)"),
    "seed": ("S", "random seed of the first run (default: 0)"),
    "seeds": ("K", "number of seeds, from S to S+K-1 (default: 1)"),
    "out": ("DIR", "output directory, new or empty, local or gs:// (default: a new one in runs/)"),
    "eval_every": (
        "N",
        "evaluation interval in steps (default: a tenth of the run; longer on a GPU)",
    ),
    "eval_episodes": ("N", "episodes per evaluation (default: 10)"),
    "checkpoint_every": ("N", "checkpoint interval in steps (default: about one minute)"),
    "init_from": ("DIR", "warm start from the policy and critic in this run directory"),
    "init_run": ("N", "run index in --init-from (default: its only run, or run i for run i)"),
    "dataset": (
        "FILE",
        "fill the replay buffer from an .npz file, a run directory, or Minari (minari:ID)",
    ),
    "dataset_run": ("N", "run index in --dataset, if it is a sweep's directory"),
    "teacher": ("DIR", "run directory of the policy that --greedy distillation imitates"),
    "teacher_run": ("N", "run index in --teacher (default: 0)"),
}
OPTION_KEYS = (
    "preset",
    "sweep",
    "algorithm",
    "env_args",
    "memory_gb",
    "tensorboard",
    *ENV_OPTIONS,
    *RUN_OPTIONS,
)

# A run's `config.json` holds values that were derived from, or only apply to, another option.
_DEPENDENT_OPTIONS = {
    "steps": ["horizon"],
    "env": ["env_args", "engine", "episode_length"],
    "init_from": ["init_run"],
    "dataset": ["dataset_run"],
    "teacher": ["teacher_run"],
}


def merge_options(args: argparse.Namespace) -> tuple[dict[str, Any], list[Any]]:
    """Merge the flags over the `--config` file.

    Args:
        args: The parsed command line of `mosopi train`.

    Returns:
        The options, keyed by `OPTION_KEYS`, and the layers of overrides to apply to the preset in
        order: the file's "algorithm", the file's other fields, and the flags.
    """
    config = read_config_file(args.config, args.trust_code, bool(args.env)) if args.config else {}
    file_options, file_overrides = _partition_config(config)
    flag_options = {key: value for key in OPTION_KEYS if (value := vars(args).get(key)) is not None}

    fixed_paths = set(map(normalise_name, args.overrides))
    if "sweep" in flag_options:
        flag_options["sweep"] = _parse_grid(flag_options["sweep"])
        for path in flag_options["sweep"]:
            if normalise_name(path) in fixed_paths:
                raise InputError(f"{path} is both set by a flag and swept; choose one")
    file_options["sweep"] = _drop_swept_paths(file_options.get("sweep", {}), fixed_paths)

    if "algorithm" in file_options:
        if "preset" in flag_options and "preset" not in file_options:
            raise InputError(f"{args.config} defines a complete algorithm; omit PRESET")
        file_options = _drop_stale_options(file_options, flag_options)

    if "env_args" in file_options | flag_options:
        from mosopi_jax.envs.arguments import merge_arguments
        from mosopi_jax.envs.registry import check_env_args

        layers = (options.get("env_args", {}) for options in (file_options, flag_options))
        flag_options["env_args"] = merge_arguments(*map(check_env_args, layers))

    # A list becomes a first seed and a count, so that a flag can replace either one.
    seeds = file_options.get("seeds")
    if isinstance(seeds, list) and seeds and {"seed", "seeds"} & flag_options.keys():
        file_options |= {"seed": seeds[0], "seeds": len(seeds)}

    override_layers = [file_options.get("algorithm", {}), file_overrides, args.overrides]
    return file_options | flag_options, override_layers


def _partition_config(config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a config file into options, under their canonical keys, and the algorithm's fields."""
    options, overrides = {}, {}
    for key, value in config.items():
        if option_key := find_name(key, OPTION_KEYS):
            options[option_key] = value
        else:
            overrides[key] = value
    return options, overrides


def _parse_grid(sweep_arguments: list[str]) -> dict[str, list[str]]:
    """Parse `PATH=V1,V2` arguments, which the shell may have split at spaces after commas."""
    grid: dict[str, list[str]] = {}
    for axis in re.split(r"\s+(?=[\w.-]+\s*=)", " ".join(sweep_arguments)):
        path, _, values = (text.strip() for text in axis.partition("="))
        if not (path and values):
            raise InputError(f"--sweep takes PATH=V1,V2,...; got {axis!r}")
        if find_name(path, grid):
            raise InputError(f"--sweep names {path} twice; list all its values in one argument")
        grid[path] = [value.strip() for value in values.split(",") if value.strip()]
    return grid


def _drop_swept_paths(grid: Any, normalised_paths: set[str]) -> Any:
    """Remove paths from a config file's grid, and then any duplicate configurations."""
    if isinstance(grid, list):
        configurations = (_drop_swept_paths(overrides, normalised_paths) for overrides in grid)
        return list({repr(overrides): overrides for overrides in configurations}.values())
    if isinstance(grid, dict):
        return {
            path: values
            for path, values in grid.items()
            if normalise_name(path) not in normalised_paths
        }
    return grid  # invalid; `count_runs` reports it


def _drop_stale_options(
    file_options: dict[str, Any], flag_options: dict[str, Any]
) -> dict[str, Any]:
    """Remove the stored options that depend on a value which a flag changes."""
    from mosopi_jax.envs.registry import is_same_task

    stale_keys = {
        dependent_key
        for key, dependent_keys in _DEPENDENT_OPTIONS.items()
        if key in flag_options and flag_options[key] != str(file_options.get(key))
        for dependent_key in dependent_keys
    }
    if "env_args" in stale_keys and is_same_task(flag_options["env"], str(file_options.get("env"))):
        stale_keys.remove("env_args")
    return {key: value for key, value in file_options.items() if key not in stale_keys}
