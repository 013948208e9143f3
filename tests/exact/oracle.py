"""A reference implementation of dense MDPs in NumPy, independent of the package's code."""

import dataclasses
import functools

import gymnasium
import numpy as np
from scipy.optimize import linprog
from scipy.special import entr, logsumexp


@dataclasses.dataclass
class DenseMDP:
    transitions: np.ndarray  # [s, a, t], excluding the probability of terminating transitions
    rewards: np.ndarray
    start: np.ndarray

    def compute_q(self, values, gamma):
        return self.rewards + gamma * np.einsum("sat,...t->...sa", self.transitions, values)

    def compute_transition_matrix(self, policy):
        return np.einsum("...sa,sat->...st", policy, self.transitions)

    def evaluate_policy(self, policy, gamma, temperature=0.0):
        rewards = (policy * self.rewards + temperature * entr(policy)).sum(-1, keepdims=True)
        bellman_matrix = np.eye(len(self.start)) - gamma * self.compute_transition_matrix(policy)
        return np.linalg.solve(bellman_matrix, rewards)[..., 0]

    def solve_optimal_values(self, gamma):
        """Minimise `v` subject to `v >= T v`: a linear program, unlike the package's method."""
        state_count = len(self.start)
        constraints = gamma * self.transitions - np.eye(state_count)[:, None]
        return linprog(
            np.ones(state_count),
            A_ub=constraints.reshape(-1, state_count),
            b_ub=-self.rewards.ravel(),
            bounds=(None, None),
        ).x

    def solve_soft_optimal_values(self, gamma, temperature):
        values = np.zeros(len(self.start))
        for _ in range(int(30 / (1 - gamma))):
            values = temperature * logsumexp(self.compute_q(values, gamma) / temperature, -1)
        return values


def _build_dense_mdp(get_outcomes, state_count, action_count, start):
    transitions = np.zeros((state_count, action_count, state_count))
    rewards = np.zeros((state_count, action_count))
    for state, action in np.ndindex(state_count, action_count):
        for probability, successor, reward, terminated in get_outcomes(state, action):
            rewards[state, action] += probability * reward
            transitions[state, action, successor] += 0 if terminated else probability
    return DenseMDP(transitions, rewards, start)


def densify_table(table):
    arrays = table.probability, table.successor, table.reward, table.terminated
    return _build_dense_mdp(
        lambda state, action: zip(*(array[state, action] for array in arrays), strict=True),
        table.n_states,
        table.n_actions,
        table.start,
    )


@functools.cache
def load_gymnasium_mdp(name):
    env = gymnasium.make(name).unwrapped
    return _build_dense_mdp(
        lambda state, action: env.P[state][action],
        env.observation_space.n,
        env.action_space.n,
        env.initial_state_distrib,
    )
