"""Reading a local Minari dataset, with Minari's own library."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from mosopi_jax.config.extras import require_extra
from mosopi_jax.data.dataset import flatten_arrays
from mosopi_jax.errors import InputError
from mosopi_jax.numerics.trees import index_tree
from mosopi_jax.runs.storage.paths import StoragePath, is_remote

MINARI_PREFIX = "minari:"


def read_minari_arrays(source: str | StoragePath) -> dict[str, np.ndarray]:
    """Return the transitions of `minari:ID`, or of a dataset's directory, under D4RL's keys."""
    data_directory = _find_data_directory(source)
    with require_extra("minari", "Minari datasets"):
        import minari
        from minari.dataset.minari_storage import MinariStorage

    try:
        metadata = MinariStorage.read_raw_metadata(data_directory)
        # Without the spaces, Minari would import and run the environment that the metadata names.
        if missing_keys := {"observation_space", "action_space"} - metadata.keys():
            raise ValueError(f"metadata.json has no {' or '.join(sorted(missing_keys))}")
        episodes = list(map(_convert_episode, minari.MinariDataset(data_directory)))
        if not episodes:
            raise ValueError("it has no episodes")
        return flatten_arrays(jax.tree.map(lambda *parts: np.concatenate(parts), *episodes))
    except MemoryError:
        raise
    except Exception as error:  # Minari raises assertions, and the errors of its storage libraries
        raise InputError(f"Minari cannot read it: {type(error).__name__}: {error}") from None


def _find_data_directory(source: str | StoragePath) -> Path:
    if isinstance(source, str):
        with require_extra("minari", "Minari datasets"):
            from minari.storage.datasets_root_dir import get_dataset_path

        dataset_id = source.removeprefix(MINARI_PREFIX)
        if not (directory := get_dataset_path(dataset_id) / "data").is_dir():
            raise InputError(f"{directory} does not exist; run `minari download {dataset_id}`")
        return directory
    for directory in () if is_remote(source) else (Path(source, "data"), Path(source)):
        if (directory / "metadata.json").is_file():
            return directory
    raise InputError(
        "this directory is neither a run (it has no config.json) nor a local Minari dataset (it has"
        " no data/metadata.json)"
    )


def _convert_episode(episode: Any) -> dict[str, Any]:
    """The last step ends the episode, even if the recording stopped without a flag."""
    return {
        "observations": index_tree(episode.observations, slice(-1)),
        "actions": episode.actions,
        "rewards": episode.rewards,
        "next_observations": index_tree(episode.observations, slice(1, None)),
        "terminals": episode.terminations,
        "timeouts": np.arange(len(episode)) == len(episode) - 1,
    }
