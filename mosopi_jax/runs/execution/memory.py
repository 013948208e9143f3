"""Estimating the memory of a run from shapes alone, and partitioning runs into batches that fit."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import psutil

from mosopi_jax.algorithm import Algorithm
from mosopi_jax.config import cgroup
from mosopi_jax.config.parsing import parse_float
from mosopi_jax.data.sources import DeduplicatedBuffer
from mosopi_jax.envs import Environment
from mosopi_jax.envs.impure import ImpureEnvironment
from mosopi_jax.errors import InputError
from mosopi_jax.numerics.tracing import count_bytes, estimate_peak_bytes
from mosopi_jax.runs.execution.layout import stack_algorithms
from mosopi_jax.runs.processes import all_gather
from mosopi_jax.training.initialisation import init
from mosopi_jax.training.loop import run_iteration

_BYTES_PER_GB = 10**9
_USABLE_FRACTION = 0.8


def estimate_run_bytes(algo: Algorithm, env: Environment) -> tuple[int, str]:
    """Return the peak bytes of one run, and the flags that determine most of them."""
    # With the leaf types of a batch, the training program reuses this trace.
    algo = jax.tree.map(lambda leaf: leaf[0], stack_algorithms([algo]))
    state = jax.eval_shape(
        lambda: init(algo, env, jax.random.key(0), steps=1, parent=None, dataset=None, teacher=None)
    )
    state_bytes = count_bytes(state)
    buffer = state.replay_buffer
    images = jax.tree.leaves(
        buffer.ring.observations if isinstance(buffer, DeduplicatedBuffer) else ()
    )
    step_bytes = estimate_peak_bytes(run_iteration.trace(algo, env, state).jaxpr.jaxpr, images)
    workspace_bytes = step_bytes - state_bytes + count_bytes(images)
    sample_flags = "" if algo.source.on_policy else ", --source.states, --source.windows"
    bytes_by_flags = {
        "--source.capacity": count_bytes(state.replay_buffer),
        "--critic.network.hidden or --policy.network.hidden": count_bytes(state.learner),
        f"--num-envs{sample_flags} or --rollout-length": workspace_bytes // 4,
    }
    # `step_bytes` includes a second state, which covers the copy that a checkpoint takes.
    # Stored images are the exception: they are updated in place, and saved in chunks.
    return state_bytes + step_bytes, max(bytes_by_flags, key=bytes_by_flags.__getitem__)


def get_available_bytes(memory_gb: float | None) -> int:
    """Return `memory_gb` in bytes, or if it is None what this process can use on each device."""
    if memory_gb is not None:
        return int(memory_gb * _BYTES_PER_GB)
    # A checkpoint is copied to the host, so the host's memory is a limit too.
    free_host_bytes = min(psutil.virtual_memory().available, cgroup.get_free_memory())
    host_bytes_per_device = free_host_bytes / jax.device_count()
    device_stats = jax.local_devices()[0].memory_stats() or {}
    device_bytes = device_stats.get("bytes_limit", host_bytes_per_device)
    return int(_USABLE_FRACTION * min(device_bytes, 2 * host_bytes_per_device))


def get_memory_budget(memory_gb: float | None) -> int:
    """Validate `memory_gb`, and return the minimum of `get_available_bytes` over all processes."""
    parsed_gb = None if memory_gb is None else parse_float(memory_gb, "memory_gb")
    if parsed_gb is not None and parsed_gb <= 0:
        raise InputError(f"memory_gb must be above 0; got {memory_gb}")
    return int(all_gather(float(get_available_bytes(parsed_gb))).min())


def get_max_batch_size(algo: Algorithm, env: Environment, memory_budget_bytes: int) -> int:
    """Return how many runs fit in `memory_budget_bytes` per device; raise `InputError` if none.

    An impure environment cannot be vmapped or sharded, so it allows one run, on one device.
    """
    is_impure = isinstance(env, ImpureEnvironment)
    if is_impure and jax.process_count() > 1:
        raise InputError(
            f"a Gymnasium environment trains in one process; got {jax.process_count()}. Remove"
            " --distributed, and give each host its own --seed and --out"
        )
    run_bytes, flags = estimate_run_bytes(algo, env)
    device_count = 1 if is_impure else jax.device_count()
    single_run_budget = memory_budget_bytes * math.gcd(algo.num_envs, device_count)
    if run_bytes > single_run_budget:
        raise InputError(
            f"one run needs about {run_bytes / _BYTES_PER_GB:,.3g} GB of memory, and the budget is"
            f" {single_run_budget / _BYTES_PER_GB:,.3g} GB; lower {flags}"
        )
    return 1 if is_impure else max(memory_budget_bytes // run_bytes * device_count, 1)


def partition_runs(
    algos: Sequence[Algorithm], env: Environment, memory_budget_bytes: int
) -> list[list[int]]:
    """Group the indices of `algos` by pytree structure, and split each group into even batches.

    Args:
        algos: The algorithm of each run.
        env: The environment.
        memory_budget_bytes: The limit per device, which every batch respects.
    """
    indices_by_structure: dict[Any, list[int]] = {}
    for run_index, algo in enumerate(algos):
        indices_by_structure.setdefault(jax.tree.structure(algo), []).append(run_index)
    batches = []
    for group in indices_by_structure.values():
        max_batch_size = get_max_batch_size(algos[group[0]], env, memory_budget_bytes)
        batch_count = math.ceil(len(group) / max_batch_size)
        batch_size = math.ceil(len(group) / batch_count)
        batches += [group[start : start + batch_size] for start in range(0, len(group), batch_size)]
    return batches
