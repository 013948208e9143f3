"""Training metrics: how each is reduced over iterations, and the learner's diagnostics."""

import dataclasses
import re
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, Scalar

from mosopi_jax.data.experience import Transition
from mosopi_jax.evaluation import Bellman
from mosopi_jax.greedy import Greedy, Surrogate
from mosopi_jax.models.critics import CriticNetwork
from mosopi_jax.models.memory import select_sequences, unroll_memory
from mosopi_jax.models.policies import Actor
from mosopi_jax.numerics.trees import index_tree, map_members, stack_trees

_SUBSAMPLE_SLICE = slice(None, None, 15)

Metrics = dict[str, Array]

TRAIN_PREFIX, EVAL_PREFIX = "env/", "eval/"
"""Prepended to the names of the environment's own metrics."""


class MetricSum(eqx.Module):
    """A metric and its reduction. Adding the leaves of two instances accumulates them."""

    total: Array
    count: Array | None = None
    """The divisor of `total` for a mean; None for a counter, which is reported as it is."""

    def reduce(self) -> Any:
        """Return the counter or the mean of concrete arrays; None for a mean of no samples."""
        if self.count is None:
            return int(self.total)
        return self.total / self.count if self.count else None


MetricSums = dict[str, MetricSum]


def sum_finite_values(values: Array, mask: Array) -> MetricSum:
    """Return the total and the count of the `values` that are finite and selected by `mask`."""
    mask &= jnp.isfinite(values)
    return MetricSum(jnp.sum(values, where=mask), mask.sum())


def flatten_metric_sums(metric_sums: MetricSums) -> Metrics:
    """Return one iteration's metrics under the keys that `step` and `train` document."""
    metrics = {
        re.sub(f"^{TRAIN_PREFIX}", "env_sum/", name): metric.total
        for name, metric in metric_sums.items()
    }
    update_count: Any = metric_sums["critic_loss"].count
    metrics["return_sum"] = metrics.pop("train_return")
    return metrics | {"updates": update_count}


def compute_policy_metrics(greedy: Greedy, surrogate: Surrogate, new_actor: Actor) -> Metrics:
    """Compute KL(pi_k || pi_k+1) and the greedy step's own diagnostics, on a subsample."""
    subsample = surrogate.with_batch(select_sequences(surrogate.batch, _SUBSAMPLE_SLICE))
    new = subsample.policy(new_actor)
    return {"kl": subsample.kl(new)} | greedy.diagnostics(subsample, new)


def compute_bellman_residuals(
    bellman: Bellman,
    new_critic: CriticNetwork,
    transitions: Transition,
    reward_scale: Scalar,
    key: PRNGKeyArray,
) -> Metrics:
    """Compute the residuals of `bellman.critic` and `new_critic`, in raw reward units."""
    subsample = select_sequences(transitions, _SUBSAMPLE_SLICE)

    def compute_residual(critic: CriticNetwork) -> Scalar:
        operator = dataclasses.replace(bellman, critic=critic)
        features = unroll_memory(critic, subsample.observation)
        steps = index_tree(dataclasses.replace(subsample, observation=features), None)
        return operator.compute_residual(steps, key) / reward_scale

    before, after = map_members(compute_residual, stack_trees([bellman.critic, new_critic]))
    return {"residual_before": before, "residual_after": after}
