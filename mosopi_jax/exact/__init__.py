"""MoSoPI on tables, where nothing is sampled or approximated."""

from mosopi_jax.exact.bellman import (
    backup,
    evaluate,
    evaluate_q,
    expected_return,
    greedy_policy,
    lookahead,
    occupancy,
    optimal_q,
    optimal_values,
    uniform,
)
from mosopi_jax.exact.tables import TOY_TEXT, Table, from_arrays, garnet, load

__all__ = [
    "TOY_TEXT",
    "Table",
    "backup",
    "evaluate",
    "evaluate_q",
    "expected_return",
    "from_arrays",
    "garnet",
    "greedy_policy",
    "load",
    "lookahead",
    "occupancy",
    "optimal_q",
    "optimal_values",
    "uniform",
]
