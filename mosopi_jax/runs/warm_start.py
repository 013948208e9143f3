"""`init_from`: initialising new runs with the policy and the critic of trained source runs."""

import dataclasses
from typing import Any

import jax
import numpy as np

from mosopi_jax.envs import Environment
from mosopi_jax.errors import InputError
from mosopi_jax.numerics.trees import index_tree
from mosopi_jax.runs.precision import explain_precision
from mosopi_jax.runs.specification.config import SweepConfig
from mosopi_jax.runs.specification.environment import find_mismatch
from mosopi_jax.runs.storage.checkpoints import CheckpointStore
from mosopi_jax.runs.storage.directory import RunDirectory
from mosopi_jax.runs.storage.policies import make_missing_checkpoint_error
from mosopi_jax.runs.storage.schema import unflatten_like
from mosopi_jax.training.initialisation import init
from mosopi_jax.training.state import State

_EXEMPT_FIELDS = ("critic.combine",)


def _get_compatibility_fields(config: SweepConfig, run_index: int) -> dict[str, Any]:
    """Return the values that must be equal for one run's weights to be usable in another."""
    greedy, network_fields = (
        config.get_algorithm(run_index).greedy,
        config.describe_networks(run_index),
    )
    return {
        **config.spaces.describe_policy_interface(),
        "the tuple of privileged keys": config.spaces.privileged,
        "acting by argmax (greedy hard)": greedy.needs_all_actions,
        "deriving the policy from Q (greedy.classify false)": greedy.acts_with_critic,
        **{path: value for path, value in network_fields.items() if path not in _EXEMPT_FIELDS},
    }


class WarmStart:
    """Assigns a source run in `config.init_from` to each run of a sweep, and loads its state.

    Args:
        config: The new sweep.

    Raises:
        InputError: The source run is ambiguous, has no checkpoint, or is incompatible.
    """

    def __init__(self, config: SweepConfig) -> None:
        self._config = config
        self._source_directory = RunDirectory(str(config.init_from))
        self._source_config = self._source_directory.read_sweep_config()
        self._source_indices = self._assign_source_runs()
        self._source_locations = {
            index: self._source_config.get_batch_index(index) for index in set(self._source_indices)
        }
        # Seeds of one configuration are equally compatible with one source batch and configuration.
        distinct_pairs = {}
        for target_index, source_index in enumerate(self._source_indices):
            target_run, source_run = (
                config.runs[target_index],
                self._source_config.runs[source_index],
            )
            batch_index, _ = self._source_locations[source_index]
            key = repr((target_run.overrides, source_run.overrides, batch_index))
            distinct_pairs[key] = target_index, source_index
        for target_index, source_index in distinct_pairs.values():
            self._check_compatible(target_index, source_index)

    def load_states(self, run_indices: list[int], env: Environment) -> State:
        """Return the fields that `training.init` inherits, stacked over the runs of one batch."""
        algo = self._config.get_algorithm(run_indices[0])
        full_state = jax.eval_shape(lambda: init(algo, env, jax.random.key(0), 1))
        template = full_state.select_inherited_fields()
        source_indices = [self._source_indices[run_index] for run_index in run_indices]
        locations = [self._source_locations[source_index] for source_index in source_indices]
        source_batches = {index: self._load_batch(index, template) for index in dict(locations)}
        states = [
            dataclasses.replace(
                index_tree(source_batches[batch_index], row_index),
                initial_temperature=self._get_initial_temperature(source_index),
            )
            for source_index, (batch_index, row_index) in zip(
                source_indices, locations, strict=True
            )
        ]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *states)

    def _assign_source_runs(self) -> list[int]:
        run_count, source_count = len(self._config.runs), len(self._source_config.runs)
        if self._config.init_run is not None:
            return [self._config.init_run] * run_count
        if source_count not in (1, run_count):
            raise InputError(
                f"{self._source_directory.path} has {source_count} runs; choose one with --init-run"
            )
        return [run_index % source_count for run_index in range(run_count)]

    def _check_compatible(self, target_index: int, source_index: int) -> None:
        directory = self._source_directory
        batch_index, _ = self._source_locations[source_index]
        if not CheckpointStore(directory.path, batch_index).list_steps():
            raise make_missing_checkpoint_error(directory, source_index)
        source_fields = _get_compatibility_fields(self._source_config, source_index)
        target_fields = _get_compatibility_fields(self._config, target_index)
        if name := find_mismatch(source_fields, target_fields):
            with explain_precision(directory):
                raise InputError(
                    f"--init-from does not fit: {name} is {source_fields.get(name)} in"
                    f" {directory.path}, and {target_fields[name]} in the new run"
                )

    def _get_initial_temperature(self, source_index: int) -> Any:
        algo = self._source_config.get_algorithm(source_index)
        return np.asarray(algo.temperature.initial, jax.dtypes.canonicalize_dtype(float))

    def _load_batch(self, batch_index: int, template: State) -> State:
        run_count = len(self._source_config.batches[batch_index])
        batch_template = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((run_count, *leaf.shape), leaf.dtype), template
        )
        store = CheckpointStore(self._source_directory.path, batch_index)
        checkpoint = store.restore_latest("state")
        assert checkpoint
        return unflatten_like({"state": batch_template}, checkpoint.items[0])["state"]
