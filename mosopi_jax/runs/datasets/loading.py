"""Reading a dataset from any supported source, and the copy that a run directory keeps."""

import os
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from mosopi_jax.config.parsing import parse_int
from mosopi_jax.data.dataset import Dataset, flatten_arrays
from mosopi_jax.envs import Environment
from mosopi_jax.errors import InputError
from mosopi_jax.runs.datasets.minari_episodes import MINARI_PREFIX, read_minari_arrays
from mosopi_jax.runs.datasets.run_buffer import read_buffer_arrays
from mosopi_jax.runs.storage.directory import RunDirectory
from mosopi_jax.runs.storage.paths import (
    StoragePath,
    convert_errors,
    describe_error,
    parse_path,
    resolve_path,
)

type DatasetSource = str | os.PathLike | Mapping[str, Any] | Dataset


def load_dataset(
    source: DatasetSource, env: Environment, run: int | None = None, *, trust_code: bool = False
) -> Dataset:
    """Read transitions, and validate them against an environment. Nothing is unpickled.

    Args:
        source: An `.npz` file, a dictionary of the same arrays, a run directory, the directory of
            a Minari dataset, or `minari:ID` for one in Minari's local storage.
        env: The environment whose spaces the transitions must fit.
        run: The index of the run, if `source` is the directory of a sweep.
        trust_code: Consent to import code that a run directory names and this user has not.

    Raises:
        InputError: The source cannot be read, or an array is missing or invalid.
    """
    source = source.to_arrays() if isinstance(source, Dataset) else source
    if not isinstance(source, str | os.PathLike | Mapping) or source == "":
        raise InputError(f"dataset must be a path or a dictionary of arrays; got {source!r}")
    try:
        return _read_source(source, env, run, trust_code)
    except (InputError, OSError) as error:
        cause = describe_error(error) if isinstance(error, OSError) else error
        name = "" if isinstance(source, Mapping) else f" {os.fspath(source)}"
        raise InputError(f"dataset{name}: {cause}") from None


def describe_source(source: DatasetSource, directory: RunDirectory | None) -> str:
    """Return a name of `source` that is valid in any working directory; for arrays, their copy."""
    if isinstance(source, Mapping | Dataset):
        return str(resolve_path(directory.dataset_path)) if directory else "arrays"
    return str(source if _is_minari_id(source) else resolve_path(parse_path(source)))


def save_dataset(dataset: Dataset, path: StoragePath) -> None:
    """Write `dataset` to `path`, as an `.npz` file that `load_dataset` reads."""
    with convert_errors(path), path.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **dataset.to_arrays())


def _is_minari_id(source: DatasetSource) -> bool:
    return isinstance(source, str) and source.startswith(MINARI_PREFIX)


def _read_source(source: Any, env: Environment, run: int | None, trust_code: bool) -> Dataset:
    spaces = env.observation_space, env.action_space
    path = None if isinstance(source, Mapping) or _is_minari_id(source) else parse_path(source)
    if path and (directory := RunDirectory(path)).config_path.is_file():
        run_index = None if run is None else parse_int(run, "dataset_run", at_least=0)
        return Dataset.from_arrays(read_buffer_arrays(directory, run_index, trust_code), *spaces)
    if run is not None:
        raise InputError(f"dataset_run needs a run directory, and this is not one; got {run}")
    if isinstance(source, Mapping):
        return Dataset.from_arrays(_flatten_mapping(source), *spaces)
    if not path or path.is_dir():
        return Dataset.from_arrays(read_minari_arrays(path or source), *spaces)
    with convert_errors(path), path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                return Dataset.from_arrays(arrays, *spaces)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise InputError(
                f"this is not a readable .npz file ({error}); write one with numpy.savez"
            ) from None


def _flatten_mapping(source: Mapping[str, Any]) -> Mapping[str, Any]:
    """Join the keys of nested dictionaries. A list is an array, as it is for `numpy.savez`."""
    if isinstance(source, np.lib.npyio.NpzFile):  # it is flat, and reads only what is requested
        return source
    return flatten_arrays(dict(source), is_leaf=lambda node: isinstance(node, list))
