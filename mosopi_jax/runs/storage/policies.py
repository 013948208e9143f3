"""Loading policies from a run directory."""

import os
import warnings
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from mosopi_jax.config.parsing import parse_int
from mosopi_jax.errors import InputError
from mosopi_jax.models.inference import Policy
from mosopi_jax.numerics.trees import index_tree
from mosopi_jax.runs.specification.config import SweepConfig
from mosopi_jax.runs.specification.stored_code import iterate_import_paths
from mosopi_jax.runs.storage.checkpoints import CheckpointStore
from mosopi_jax.runs.storage.directory import RunDirectory
from mosopi_jax.runs.storage.schema import SchemaError, check_network_fields, unflatten_like
from mosopi_jax.training.initialisation import init_networks


class PolicyCheckpoint(eqx.Module):
    """The `policies` item of a checkpoint, readable without the state, with a leading run axis."""

    latest: Policy
    best: Policy
    best_return: np.ndarray
    best_failures: np.ndarray
    """Failed episodes in the best policy's evaluation; infinite before the first evaluation."""
    diverged: np.ndarray | jax.Array


def get_policy_shapes(config: SweepConfig, batch_index: int) -> PolicyCheckpoint:
    """Return the template that one batch's `PolicyCheckpoint` is restored into."""
    run_indices, spaces = config.batches[batch_index], config.spaces
    algo, run_count = config.get_algorithm(run_indices[0]), len(run_indices)

    def init_policy(key: jax.Array) -> Policy:
        return init_networks(algo, spaces.observations, spaces.privileged, spaces.actions, key)[0]

    policies = jax.eval_shape(
        lambda: jax.vmap(init_policy)(jax.random.split(jax.random.key(0), run_count))
    )
    return PolicyCheckpoint(
        latest=policies,
        best=policies,
        best_return=np.zeros(run_count),
        best_failures=np.zeros(run_count),
        diverged=np.zeros(run_count, bool),
    )


def load_policy_checkpoint(
    directory: RunDirectory, config: SweepConfig, batch_index: int
) -> PolicyCheckpoint | None:
    """Return the policies in one batch's latest checkpoint, or None if it has no checkpoint."""
    store = CheckpointStore(directory.path, batch_index)
    if not (checkpoint := store.restore_latest("policies")):
        return None
    if checkpoint.corrupt_steps:
        warnings.warn(store.format_corruption_warning(checkpoint), stacklevel=3)
    (arrays,) = checkpoint.items
    check_network_fields(arrays, config.describe_networks(config.batches[batch_index][0]))
    return unflatten_like(get_policy_shapes(config, batch_index), arrays)


def make_missing_checkpoint_error(directory: RunDirectory, run_index: int) -> InputError:
    return InputError(f"run {run_index} of {directory.path} has no checkpoint yet")


def _drop_custom_greedy_step(config: dict[str, Any]) -> dict[str, Any]:
    """Avoid importing a custom greedy step: a policy needs it only if it wraps the actor."""
    greedy_steps = [config["algorithm"]["greedy"]] + [
        value
        for run in config["runs"]
        for path, value in run["overrides"].items()
        if path == "greedy"
    ]
    if not any(iterate_import_paths(greedy_steps, is_top_level=False)):
        return config

    def drop_greedy(fields: dict[str, Any]) -> dict[str, Any]:
        return {path: value for path, value in fields.items() if path.split(".")[0] != "greedy"}

    runs = [run | {"overrides": drop_greedy(run["overrides"])} for run in config["runs"]]
    return config | {"algorithm": drop_greedy(config["algorithm"]), "runs": runs}


def load_policy(
    path: str | os.PathLike, run: int = 0, *, best: bool = False, trust_code: bool = False
) -> Policy:
    """Load a policy from the latest checkpoint of a run. The environment is not needed.

    Args:
        path: The run directory, as a local path or a `gs://` URL.
        run: The index of the run in the sweep.
        best: Whether to load the policy of the best evaluation, instead of the latest policy.
        trust_code: Consent to import a custom network that this user has not named before.

    Raises:
        InputError: The run does not exist, or has no readable checkpoint.
    """
    directory = RunDirectory(path)
    config = directory.read_sweep_config(trust_code, _drop_custom_greedy_step)
    batch_index, row_index = config.get_batch_index(parse_int(run, "run", at_least=0))
    try:
        checkpoint = load_policy_checkpoint(directory, config, batch_index)
    except SchemaError:  # the custom greedy step wraps the actor
        config = directory.read_sweep_config(trust_code)
        checkpoint = load_policy_checkpoint(directory, config, batch_index)
    if not checkpoint:
        raise make_missing_checkpoint_error(directory, run)
    policies = checkpoint.best if best else checkpoint.latest
    return jax.tree.map(jnp.asarray, index_tree(policies, row_index))
