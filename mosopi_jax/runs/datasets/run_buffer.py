"""Reading the replay buffer in another run's latest checkpoint."""

import warnings
from typing import Any

import jax
import numpy as np

from mosopi_jax.data.dataset import compute_log_action_scale, flatten_arrays
from mosopi_jax.data.experience import Transition
from mosopi_jax.data.sources import Replay
from mosopi_jax.errors import InputError
from mosopi_jax.models.policies import Gaussian
from mosopi_jax.numerics.trees import index_tree
from mosopi_jax.runs.specification.config import SweepConfig
from mosopi_jax.runs.storage.checkpoints import CheckpointStore
from mosopi_jax.runs.storage.directory import RunDirectory
from mosopi_jax.runs.storage.policies import make_missing_checkpoint_error
from mosopi_jax.runs.storage.schema import unflatten_like
from mosopi_jax.spaces import get_normalised_shape


def read_buffer_arrays(
    directory: RunDirectory, run_index: int | None, trust_code: bool
) -> dict[str, np.ndarray]:
    """Return a run's stored transitions under D4RL's keys, one environment after another.

    Args:
        directory: The run directory.
        run_index: The run; None if the directory has only one.
        trust_code: Consent to import the components that the directory names.
    """
    config = directory.read_sweep_config(trust_code)
    if run_index is None and len(config.runs) > 1:
        raise InputError(f"it has {len(config.runs)} runs; choose one with --dataset-run")
    run_index = run_index or 0
    state = _load_buffer_fields(directory, config, run_index)
    algo, action_space = config.get_algorithm(run_index), config.spaces.actions
    source: Any = algo.source
    experience = source.get_experience(
        state["replay_buffer"], state["iteration"], algo.rollout_length, None, None
    )
    own_row_count = experience.row_count
    experience = experience.resize_history(own_row_count + state["dataset_row_count"])
    time_offset, env_index = np.arange(experience.row_count), np.arange(algo.num_envs)[:, None]
    steps = jax.device_get(experience).get_raw_transitions(time_offset, env_index)
    is_followed = np.pad(steps.valid[:, 1:], ((0, 0), (0, 1)))
    columns = {
        "observations": steps.observation,
        "actions": np.asarray(action_space.from_unit(steps.normalised_action)),
        "rewards": steps.reward,
        "next_observations": steps.next_observation,
        "terminals": steps.terminated,
        "timeouts": steps.done | ~is_followed,
    }
    # A clipped action has no density, and the run's own dataset may have had none.
    has_density = algo.exploration.has_density and not isinstance(algo.policy, Gaussian)
    if has_density and experience.row_count == own_row_count:
        columns["log_probs"] = steps.behaviour_log_prob - compute_log_action_scale(action_space)
    return flatten_arrays(index_tree(columns, steps.valid))


def _load_buffer_fields(
    directory: RunDirectory, config: SweepConfig, run_index: int
) -> dict[str, Any]:
    """Return the fields of one run's `State` that describe its replay buffer."""
    batch_index, row_index = config.get_batch_index(run_index)
    algo, spaces = config.get_algorithm(run_index), config.spaces
    if not isinstance(algo.source, Replay):
        raise InputError(f"run {run_index} learned from rollouts, so it has no replay buffer")

    def get_type(shape: tuple[int, ...], dtype: str) -> Any:
        shape = algo.rollout_length, algo.num_envs, *shape
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))

    observation = jax.tree.map(lambda leaf: get_type(leaf.shape, leaf.dtype), spaces.observations)
    action = get_type(get_normalised_shape(spaces.actions), spaces.actions.dtype)
    number, flag = get_type((), "float32"), get_type((), "bool")
    rollout = Transition(observation, action, action, number, number, observation, flag, flag, flag)
    counter = jax.ShapeDtypeStruct((), "int32")
    buffer = jax.eval_shape(algo.source.init, rollout)
    template = jax.tree.map(
        lambda leaf: leaf.update(shape=(len(config.batches[batch_index]), *leaf.shape)),
        {"replay_buffer": buffer, "iteration": counter, "dataset_row_count": counter},
    )
    store = CheckpointStore(directory.path, batch_index)
    if not (checkpoint := store.restore_latest("state")):
        raise make_missing_checkpoint_error(directory, run_index)
    if checkpoint.corrupt_steps:
        warnings.warn(store.format_corruption_warning(checkpoint), stacklevel=2)
    fields = unflatten_like({"state": template}, checkpoint.items[0])["state"]
    return jax.tree.map(lambda leaf: np.asarray(leaf)[row_index], fields)
