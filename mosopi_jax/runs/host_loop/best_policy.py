"""The policy of each run's best evaluation."""

import jax
import numpy as np

from mosopi_jax.models.inference import Policy
from mosopi_jax.runs.execution.evaluator import EvaluationMetrics


class BestPolicyTracker:
    """Prefers fewer failed episodes, and then the higher return. Arrays have a leading run axis."""

    def __init__(self, run_count: int) -> None:
        self.policies: Policy | None = None
        self.returns = np.full(run_count, -np.inf)
        self.failure_counts = np.full(run_count, np.inf)

    def update(self, policies: Policy, metrics: EvaluationMetrics, diverged: np.ndarray) -> None:
        """Keep each of `policies` that `metrics` rank above the best, unless its run diverged."""
        failure_counts, returns = metrics["eval_failures"], metrics["eval_return"]
        is_better = np.where(
            failure_counts == self.failure_counts,
            returns > self.returns,
            failure_counts < self.failure_counts,
        )
        is_better &= ~diverged & np.isfinite(returns)

        def select_better(new: np.ndarray, old: np.ndarray) -> np.ndarray:
            return np.where(is_better, new.T, old.T).T  # broadcasts along the run axis

        self.policies = jax.tree.map(select_better, policies, self.policies or policies)
        self.returns = select_better(returns, self.returns)
        self.failure_counts = select_better(failure_counts, self.failure_counts)
