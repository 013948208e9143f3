"""`--config FILE`: a run's `config.json`, or a hand-written JSON file of options."""

import collections
import json
from typing import Any

from mosopi_jax.config.trust import require_trust
from mosopi_jax.errors import InputError, find_name, normalise_name

# A run records these in its `config.json`, but they are not options.
_METADATA_KEYS = ("batches", "spaces", "versions", "env_hashes")


def read_config_file(location: str, trust_code: bool, has_env_flag: bool) -> dict[str, Any]:
    """Return the options in a JSON file, keyed like the flags of `mosopi train`.

    The code that a run's `config.json` names must be trusted. A file with another name and no
    `format_version` counts as written by the user, and needs no consent.

    Args:
        location: The file, or a run directory.
        trust_code: Whether the user consents to importing the code that the file names.
        has_env_flag: Whether `--env` replaces the file's environment, which then needs no trust.
    """
    from mosopi_jax.runs.storage.migrations import FORMAT_VERSION, check_version
    from mosopi_jax.runs.storage.paths import describe_error, parse_path

    path = parse_path(location)
    path = path / "config.json" if path.is_dir() else path
    try:
        config = json.loads(text := path.read_bytes(), object_pairs_hook=_build_json_object)
        if not isinstance(config, dict):
            raise InputError(
                'the file must hold an object, such as {"preset": "moppo", "env": "Hopper-v5"}'
            )
        if key := find_name("env_args", config):  # null is a valid value of an argument
            config[key] = json.loads(text)[key]
        if path.name == "config.json" or "format_version" in config:
            require_trust(_list_import_paths(config, has_env_flag), trust_code)
        check_version(config.pop("format_version", FORMAT_VERSION))
        if "runs" in config:
            config = _convert_runs_to_sweep(config.pop("runs")) | config
    except OSError as error:
        raise InputError(f"cannot read --config {path}: {describe_error(error)}") from None
    except json.JSONDecodeError as error:
        hint = "keys and strings take double quotes; comments and trailing commas are invalid"
        raise InputError(f"{path} is not JSON: {error} ({hint})") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not Unicode text; save it as UTF-8") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return _drop_metadata(config)


def _build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Reject duplicate keys, and drop nulls, which select the default."""
    key_counts = collections.Counter(normalise_name(key) for key, _ in pairs)
    for key, _ in pairs:
        if key_counts[normalise_name(key)] > 1:
            raise InputError(f"{key!r} is given twice")
    return {key: value for key, value in pairs if value is not None}


def _drop_metadata(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _METADATA_KEYS}


def _list_import_paths(config: dict[str, Any], has_env_flag: bool) -> list[str]:
    from mosopi_jax.envs.registry import get_env_import_path
    from mosopi_jax.runs.specification.stored_code import iterate_import_paths

    env_names = [
        str(value)
        for key, value in config.items()
        if normalise_name(key) == "env" and not has_env_flag
    ]
    env_import_paths = filter(None, map(get_env_import_path, env_names))
    return [*iterate_import_paths(_drop_metadata(config)), *env_import_paths]


def _convert_runs_to_sweep(runs: Any) -> dict[str, Any]:
    """Return the `seeds` and `sweep` options whose product is a stored list of runs."""
    if not runs:
        raise InputError('"runs" must hold at least one run')
    try:
        seeds = list(dict.fromkeys(run["seed"] for run in runs))
        grid = list({repr(run["overrides"]): run["overrides"] for run in runs}.values())
    except (TypeError, KeyError):
        raise InputError('each element of "runs" must have "seed" and "overrides"') from None
    if len(runs) != len(seeds) * len(grid):
        raise InputError('"runs" must hold every seed once for each configuration')
    return {"seeds": seeds, "sweep": grid}
