"""Reading what earlier releases stored: `config.json`, and the arrays of a checkpoint."""

import itertools
import re
from typing import Any

import numpy as np

from mosopi_jax.errors import InputError

FORMAT_VERSION = 2

# A pattern in a current key, and its spelling in format 1. Each rule is optional, because custom
# networks, component states and observation keys may contain the same words.
_FORMAT_1_SPELLINGS = {
    r"^metric_sums\.train_return\.total$": "sums.return_sum",
    r"^metric_sums\.train_return\.count$": "sums.episodes",
    r"^metric_sums\.(.*)\.total$": r"sums.\1",
    r"^state\.replay_buffer\.": "state.ring.",
    r"(?<=^state\.ring\.)behaviour_log_prob$": "log_mu",
    r"(?<=^state\.ring\.)normalised_action$": "squashed",
    r"(?<=^state\.ring\.)done$": "ended",
    r"^state\.rollout_state\.(envs\.)?": "state.workers.",
    r"(?<=^state\.workers\.)reset_cache\.": "reserve.",
    r"(?<=\.reserve\.)consumed$": "used",
    r"(?<=\.reserve\.)truncation_step$": "cut_at",
    r"(?<=\.episode\.)valid$": "sound",
    r"(?<=\.episode\.)step_count$": "age",
    r"(?<=\.episode\.)episode_return$": "score",
    r"\.physics_state$": ".simulation",
    r"^state\.random_warmup$": "state.novice",
    r"^(state|latest|best)\.observation_normaliser\.": r"\1.encoder.",
    r"^state\.return_statistics\.": "state.returns.",
    r"(?<=^state\.returns\.)discounted_return$": "running",
    r"(?<=^state\.returns\.)max_abs_return$": "largest",
    r"(?<=\.moments\.)mean_absolute_deviation$": "deviation",
    r"^state\.learner\.log_temperature_ratio$": "state.learner.temperature",
    r"^state\.learner\.(greedy|evaluation)_state": r"state.learner.\1",
    r"(?<=^state\.learner\.greedy\.)optimiser_state": "0",
    r"(?<=^state\.learner\.greedy\.)penalty_scale": "1",
    r"(?<=^state\.learner\.evaluation\.)target_critic": "0",
    r"(?<=^state\.learner\.evaluation\.)optimiser_state": "1",
    r"\.0\.(count|mu|nu)\b": r".\1",  # Adam's state is now the first of AdamW's
    r"\.action_value_model\.": ".scorer.",
    r"\.mlp\.layers\.": ".rest.layers.",
}
# Format 1 lacks these. Zeros are statistics of no data; every step sets the initial temperature,
# and a warm start reads it from the configuration.
_KEYS_ADDED_IN_FORMAT_2 = (
    "state.return_statistics.reward_limit.",
    "state.initial_temperature",
    "state.dataset_row_count",
)


def check_version(version: Any) -> None:
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise InputError(
            f"format_version {version!r} is unknown to this mosopi, which reads 1 to"
            f" {FORMAT_VERSION}; a newer release may have written it"
        )


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the contents of a run's `config.json` with the meaning that they had when written."""
    check_version(config["format_version"])
    config = (
        {"env_args": {}}
        | dict.fromkeys(("dataset", "dataset_run", "teacher", "teacher_run"))
        | config
    )
    if config["format_version"] == FORMAT_VERSION:
        return config
    # MJX was the only engine of Playground's tasks, and was not recorded.
    engine = {"engine": "mjx"} if config["env"].startswith("playground:") else {}
    # An observation named `action_mask` was an ordinary feature.
    algorithm = config["algorithm"] | {"mask_actions": False}
    # A replay buffer held both observations of every step.
    if "newest_of" in algorithm["source"]:
        algorithm["source"] = algorithm["source"] | {"deduplicate": False}
    runs = [run | {"overrides": _keep_buffer_layout(run["overrides"])} for run in config["runs"]]
    return config | engine | {"algorithm": algorithm, "runs": runs, "env_hashes": {}}


def _keep_buffer_layout(overrides: dict[str, Any]) -> dict[str, Any]:
    """A replay buffer that replaces the sweep's source does not inherit `deduplicate`."""
    source = overrides.get("source")
    if isinstance(source, dict) and "newest_of" in source:
        return overrides | {"source": source | {"deduplicate": False}}
    return overrides | {"source.deduplicate": False} if source == "replay" else overrides


def migrate_arrays(
    arrays: dict[str, np.ndarray], version: int, templates: dict[str, Any]
) -> dict[str, np.ndarray]:
    """Return the arrays of a checkpoint under the current keys, and in the current layout.

    Args:
        arrays: By key, with a leading run axis. Their checksum has been verified.
        version: The format that they were stored in.
        templates: The shape of each key that the reader needs.
    """
    check_version(version)
    if version == FORMAT_VERSION:
        return arrays
    migrated = {key: _read_format_1(arrays, key, template) for key, template in templates.items()}
    return {key: array for key, array in migrated.items() if array is not None}


def _read_format_1(arrays: dict[str, np.ndarray], key: str, template: Any) -> np.ndarray | None:
    spellings = [key]
    for pattern, replacement in _FORMAT_1_SPELLINGS.items():
        matching = filter(re.compile(pattern).search, spellings)
        spellings += [re.sub(pattern, replacement, spelling) for spelling in matching]
    for spelling in spellings:
        if spelling in arrays:
            return arrays[spelling]
        # Format 1 has an array for each member of a critic's ensemble.
        if match := re.fullmatch(r"(.*?\.(?:torsos|heads))(\..*|)", spelling):
            member_keys = (f"{match[1]}.{index}{match[2]}" for index in itertools.count())
            if stored_keys := list(itertools.takewhile(arrays.__contains__, member_keys)):
                return np.stack([arrays[stored_key] for stored_key in stored_keys], axis=1)
    if match := re.fullmatch(r"metric_sums\.(.*)\.count", key):  # the learner's metrics shared one
        return arrays["sums.updates"] if f"sums.{match[1]}" in arrays else None
    if key == "best_failures":  # format 1 did not count failures
        return np.where(np.isfinite(arrays["best_return"]), 0, np.inf)
    # An adapter's state is a tuple, which now ends with the leaves that only metrics read.
    is_tuple_element = re.fullmatch(r".*\.episode\.state\.[1-9]\d*", key)
    if is_tuple_element and any(re.sub(r"\d+$", "0", name) in arrays for name in spellings):
        return np.zeros(template.shape)
    return np.zeros(template.shape) if key.startswith(_KEYS_ADDED_IN_FORMAT_2) else None
