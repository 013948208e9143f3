"""Seeded random MDPs. All have the same shape, so that tests share compiled functions."""

import dataclasses
import functools

import jax
import numpy as np
from exact.oracle import DenseMDP, densify_table

from mosopi_jax import exact

STATE_COUNT, ACTION_COUNT, OUTCOME_COUNT = 50, 4, 5
SEEDS = range(6)
ITERATION_COUNT = 30


@dataclasses.dataclass
class Case:
    table: exact.Table
    gamma: float
    oracle: DenseMDP
    optimal_values: np.ndarray


@functools.cache
def make_case(seed: int) -> Case:
    """Build a Garnet of 1, 2 or 5 successors. Odd seeds add termination and negative rewards."""
    successors = (1, 2, 5)[seed % 3]
    garnet = exact.garnet(STATE_COUNT, ACTION_COUNT, successors, seed)
    padding = [(0, 0), (0, 0), (0, OUTCOME_COUNT - successors)]
    arrays = garnet.probability, garnet.successor, garnet.reward, garnet.terminated
    probability, successor, reward, terminated = (np.pad(array, padding) for array in arrays)
    if seed % 2:
        reward, terminated = 4 * reward - 3, successor < 2
    start = np.random.default_rng(seed).dirichlet(np.ones(STATE_COUNT))
    table = exact.Table(probability, successor, reward, terminated, start)
    gamma, oracle = (0.8, 0.9, 0.95)[seed // 2 % 3], densify_table(table)
    return Case(table, gamma, oracle, oracle.solve_optimal_values(gamma))


def sample_policy(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).dirichlet(np.full(ACTION_COUNT, 2), STATE_COUNT)


def make_greedy_policy(q: np.ndarray) -> np.ndarray:
    return np.eye(ACTION_COUNT)[q.argmax(-1)]


def run_history(algo: exact.MoSoPI, table: exact.Table, start: exact.Iterate) -> exact.Iterate:
    key = jax.random.key(0, impl="unsafe_rbg")  # the default PRNG is slow to compile
    return exact.run(algo, table, ITERATION_COUNT, key, start)
