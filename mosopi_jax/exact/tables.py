"""Tabular MDPs: Garnets, Gymnasium's toy-text environments and custom transition arrays."""

import re

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike

from mosopi_jax.errors import InputError, resolve_name
from mosopi_jax.exact.validation import check_distributions, check_in_interval, get_shape
from mosopi_jax.validation import require_integer

TOY_TEXT = (
    "FrozenLake-v1",
    "FrozenLake8x8-v1",
    "CliffWalking-v1",
    "CliffWalkingSlippery-v1",
    "Taxi-v4",
)
# Policy evaluation solves a dense linear system with one row per state.
MAX_GARNET_STATES = 2000
MAX_GARNET_ACTIONS = 100


def _is_traced(array: np.ndarray | Array) -> bool:
    return isinstance(array, jax.core.Tracer)


class Table(eqx.Module):
    """A tabular MDP, stored as a list of outcomes for each state-action pair.

    The lists are padded to equal length with outcomes of probability 0. `load`, `garnet` and
    `from_arrays` build tables of float64 NumPy arrays, so the computation that reads a table
    determines the precision.

    Args:
        probability: Probability of each outcome, of shape (states, actions, outcomes).
        successor: Index of each outcome's next state, of the same shape.
        reward: Reward of each outcome, of the same shape.
        terminated: Whether each outcome terminates the episode, of the same shape. It is not a
            property of the next state: Taxi enters some states both with and without terminating.
        start: Initial state distribution, of shape (states,).
    """

    probability: Float[np.ndarray | Array, "states actions outcomes"]
    successor: Int[np.ndarray | Array, "states actions outcomes"]
    reward: Float[np.ndarray | Array, "states actions outcomes"]
    terminated: Bool[np.ndarray | Array, "states actions outcomes"]
    start: Float[np.ndarray | Array, " states"]

    def __check_init__(self) -> None:
        self._check_shapes()
        check_distributions("probability", self.probability)
        check_distributions("start", self.start)
        check_in_interval("reward", self.reward)
        if not (_is_traced(self.terminated) or np.isin(self.terminated, (0, 1)).all()):
            raise InputError(f"terminated must hold only True and False; got {self.terminated!r}")
        if not np.issubdtype(self.successor.dtype, np.integer):
            raise InputError(f"successor must have an integer dtype; got {self.successor.dtype}")
        if not (_is_traced(self.successor) or _is_traced(self.probability)):
            # Padding has probability 0, so its successor is arbitrary.
            reachable_states = np.where(np.asarray(self.probability) > 0, self.successor, 0)
            check_in_interval("successor", reachable_states, at_least=0, below=self.n_states)

    def _check_shapes(self) -> None:
        """Check that the fields' shapes agree. Leading axes are batch axes, for `vmap`."""
        shapes = {}
        for name in ("probability", "successor", "reward", "terminated", "start"):
            if not isinstance(array := getattr(self, name), np.ndarray | jax.Array):
                raise InputError(f"{name} must be a NumPy or JAX array; got {array!r}")
            shapes[name] = get_shape(name, array)
        if len(mdp_shape := shapes["probability"][-3:]) < 3 or 0 in mdp_shape:
            raise InputError(
                "probability must have a non-empty shape (states, actions, outcomes);"
                f" got {shapes['probability']}"
            )
        if shapes["start"][-1:] != mdp_shape[:1]:
            raise InputError(f"start must have shape {mdp_shape[:1]}; got {shapes['start']}")
        for name in ("successor", "reward", "terminated"):
            shape = shapes[name]
            axis_sizes = zip(shape[::-1], shapes["probability"][::-1], strict=False)
            if len(shape) < 3 or any(size not in (1, expected) for size, expected in axis_sizes):
                raise InputError(
                    f"{name} must have the shape of probability, {shapes['probability']};"
                    f" got {shape}"
                )

    @property
    def n_states(self) -> int:
        return self.probability.shape[-3]

    @property
    def n_actions(self) -> int:
        return self.probability.shape[-2]


def _parse_array(name: str, value: ArrayLike, *allowed_shapes: tuple[int, ...]) -> np.ndarray:
    """Convert `value` to a finite float64 array with one of `allowed_shapes`, if any are given."""
    try:
        if np.iscomplexobj(value):
            raise TypeError("complex values are not supported")
        array = np.asarray(value, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error
    if allowed_shapes and array.shape not in allowed_shapes:
        raise InputError(
            f"{name} must have shape {' or '.join(map(str, allowed_shapes))}; got {array.shape}"
        )
    if not np.isfinite(array).all():
        raise InputError(f"{name} must be finite; got {array[~np.isfinite(array)][0]}")
    return array


def _normalise_distributions(name: str, probabilities: np.ndarray) -> np.ndarray:
    check_distributions(name, probabilities)
    # The rounding error of float32 inputs would be amplified by 1 / (1 - gamma).
    return probabilities / probabilities.sum(-1, keepdims=True)


def from_arrays(
    transitions: ArrayLike,
    rewards: ArrayLike,
    start: ArrayLike | None = None,
    terminated: ArrayLike | None = None,
) -> Table:
    """Build a tabular MDP from dense arrays, indexed by state `s`, action `a` and next state `t`.

    Args:
        transitions: Transition probabilities `P(t | s, a)`, indexed by `[s, a, t]`.
        rewards: Rewards, indexed by `[s, a]` or `[s, a, t]`.
        start: Initial state distribution. Uniform by default.
        terminated: Whether a transition terminates the episode, indexed by `[t]` or `[s, a, t]`.
            By default none does.
    """
    transitions = _parse_array("transitions", transitions)
    shape = transitions.shape
    if len(shape) != 3 or shape[0] != shape[2] or 0 in shape:
        raise InputError(f"transitions must have shape (states, actions, states); got {shape}")
    transitions = _normalise_distributions("transitions", transitions)
    state_count = shape[0]
    rewards = _parse_array("rewards", rewards, shape[:2], shape).reshape(*shape[:2], -1)
    start = np.ones(state_count) / state_count if start is None else start
    start = _parse_array("start", start, (state_count,))
    terminated = np.zeros(state_count) if terminated is None else terminated
    terminated = _parse_array("terminated", terminated, (state_count,), shape)
    if (is_invalid := ~np.isin(terminated, (0, 1))).any():
        raise InputError(
            f"terminated must hold only True and False; got {terminated[is_invalid][0]:g}"
        )

    outcome_count = np.count_nonzero(transitions, axis=-1).max()
    successor = np.argsort(transitions == 0, stable=True)[..., :outcome_count].astype(np.int32)

    def gather_outcomes(array: np.ndarray) -> np.ndarray:
        return np.take_along_axis(np.broadcast_to(array, shape), successor, -1)

    return Table(
        probability=gather_outcomes(transitions),
        successor=successor,
        reward=gather_outcomes(rewards),
        terminated=gather_outcomes(terminated == 1),
        start=_normalise_distributions("start", start),
    )


def garnet(states: int, actions: int, successors: int | None = None, seed: int = 0) -> Table:
    """Generate a Garnet: a random MDP with a uniform initial distribution and no termination.

    Each state-action pair has a fixed reward sampled uniformly from [0, 1]. Its transition
    probabilities are the gaps between sorted uniform samples of [0, 1].

    Args:
        states: Number of states, at most 2,000.
        actions: Number of actions, at most 100.
        successors: Number of distinct next states of each state-action pair. By default,
            `min(3, states)`.
        seed: Random seed. A seed gives the same MDP on every machine.
    """
    states = require_integer(states, "a Garnet's states", at_least=1, at_most=MAX_GARNET_STATES)
    actions = require_integer(actions, "a Garnet's actions", at_least=1, at_most=MAX_GARNET_ACTIONS)
    successors = min(3, states) if successors is None else successors
    successors = require_integer(successors, "a Garnet's successors", at_least=1, at_most=states)
    seed = require_integer(seed, "seed", at_least=0, below=2**32)
    # NumPy has frozen this generator's stream; those of JAX and `default_rng` may change.
    rng = np.random.RandomState(seed)
    shape = (states, actions, successors)
    successor = np.full(shape, -1, np.int32)
    # Floyd's algorithm for sampling without replacement.
    for outcome_index, max_state in enumerate(range(states - successors, states)):
        sampled_state = rng.randint(max_state + 1, size=shape[:2], dtype=np.int32)
        is_duplicate = (successor == sampled_state[..., None]).any(-1)
        successor[..., outcome_index] = np.where(is_duplicate, max_state, sampled_state)
    cut_points = np.sort(rng.random_sample((states, actions, successors - 1)))
    reward = rng.random_sample((states, actions, 1)).repeat(successors, -1)
    return Table(
        probability=np.diff(cut_points, prepend=0, append=1),
        successor=successor,
        reward=reward,
        terminated=np.zeros(shape, bool),
        start=np.ones(states) / states,
    )


def _load_toy_text(name: str) -> Table:
    import gymnasium

    env_attributes = vars(gymnasium.make(name).unwrapped)
    # `P[state][action]` is a list of (probability, successor, reward, terminated).
    dynamics = env_attributes["P"]
    outcome_count = max(len(outcomes) for row in dynamics.values() for outcomes in row.values())
    padded_outcomes = np.zeros((len(dynamics), len(dynamics[0]), outcome_count, 4))
    for state, row in dynamics.items():
        for action, outcomes in row.items():
            padded_outcomes[state, action, : len(outcomes)] = outcomes
    probability, successor, reward, terminated = np.moveaxis(padded_outcomes, -1, 0).copy()
    start = env_attributes["initial_state_distrib"]
    return Table(probability, successor.astype(np.int32), reward, terminated == 1, start)


def resolve_table_name(name: str) -> str:
    """Return the canonical spelling of a built-in tabular MDP's name."""
    if not isinstance(name, str):
        raise InputError(f"name must be a string such as 'FrozenLake-v1'; got {name!r}")
    prefix, _, dimensions = name.strip().casefold().partition(":")
    if prefix != "garnet":
        return resolve_name("tabular MDP", name, (*TOY_TEXT, "garnet:100x5"))
    if not re.fullmatch(r"[0-9]{1,9}x[0-9]{1,9}", dimensions):
        raise InputError(
            f"a Garnet's name must be garnet:STATESxACTIONS, such as garnet:100x5; got {name!r}"
        )
    return f"garnet:{dimensions}"


def load(name: str) -> Table:
    """Load a built-in tabular MDP.

    Args:
        name: One of `TOY_TEXT`, or `garnet:STATESxACTIONS`, which is the Garnet of seed 0.
    """
    name = resolve_table_name(name)
    if name in TOY_TEXT:
        return _load_toy_text(name)
    return garnet(*map(int, name.removeprefix("garnet:").split("x")))
