"""Saving and restoring a batch of runs, together with its best policies."""

from collections.abc import Callable

from mosopi_jax.runs.execution.batch import RunBatch
from mosopi_jax.runs.host_loop.best_policy import BestPolicyTracker
from mosopi_jax.runs.processes import is_primary_process
from mosopi_jax.runs.specification.config import SweepConfig
from mosopi_jax.runs.storage.checkpoints import CheckpointStore
from mosopi_jax.runs.storage.directory import RunDirectory
from mosopi_jax.runs.storage.policies import PolicyCheckpoint, get_policy_shapes
from mosopi_jax.runs.storage.schema import check_network_fields, unflatten_like


class BatchCheckpointer:
    """Copies `batch` and `best` to and from the checkpoints of one batch of a sweep.

    Args:
        directory: The sweep's run directory.
        config: The sweep.
        batch_index: The index of the batch in `config.batches`.
        batch: The training state.
        best: The best policies.
    """

    def __init__(
        self,
        directory: RunDirectory,
        config: SweepConfig,
        batch_index: int,
        batch: RunBatch,
        best: BestPolicyTracker,
    ) -> None:
        self._directory, self._config, self._batch_index = directory, config, batch_index
        self._batch, self._best = batch, best
        self._store = CheckpointStore(directory.path, batch_index)
        self._network_fields = config.describe_networks(config.batches[batch_index][0])

    def restore(self, warn: Callable[[str], None]) -> bool:
        """Return whether there was a checkpoint to restore. `warn` is told of corrupt ones."""
        if not (checkpoint := self._store.restore_latest("state", "policies")):
            return False
        state_arrays, policy_arrays = checkpoint.items
        check_network_fields(state_arrays, self._network_fields)
        self._batch.restore(unflatten_like(self._batch.get_snapshot_shapes(), state_arrays))
        policies = unflatten_like(get_policy_shapes(self._config, self._batch_index), policy_arrays)
        self._best.policies = policies.best
        self._best.returns = policies.best_return
        self._best.failure_counts = policies.best_failures
        if checkpoint.corrupt_steps:
            warn(self._store.format_corruption_warning(checkpoint))
        return True

    def clear_later_checkpoints(self) -> None:
        """Clear the checkpoints that training from the batch's current step will write again."""
        if is_primary_process():
            self._directory.flush()  # raises if the lease was lost during compilation
            self._store.clear_after(self._batch.step)

    def save(self) -> None:
        """Start to write a checkpoint. This is a collective call."""
        if is_primary_process():
            self._directory.flush()  # a checkpoint must not be ahead of the stored metrics
            self._directory.update_config()  # earlier releases cannot read the new checkpoint
        snapshot = self._batch.take_snapshot()
        policies = PolicyCheckpoint(
            latest=snapshot.state.policy,
            best=self._best.policies or snapshot.state.policy,
            best_return=self._best.returns,
            best_failures=self._best.failure_counts,
            diverged=snapshot.diverged,
        )
        self._store.save(self._batch.step, self._network_fields, state=snapshot, policies=policies)

    def wait_until_saved(self) -> None:
        self._store.wait_until_saved()
