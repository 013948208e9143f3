"""Transitions from outside a run: their validation, and their layout in a replay buffer."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int, PyTree

from mosopi_jax.data.experience import Transition
from mosopi_jax.errors import InputError, find_name
from mosopi_jax.numerics import Number
from mosopi_jax.numerics.trees import index_tree
from mosopi_jax.spaces import ActionSpace, Box, Discrete, MultiDiscrete, ObservationSpace

# The canonical key of each array, which is D4RL's, and then its synonyms.
_KEY_SPELLINGS = (
    ("observations", "observation", "obs", "states", "state"),
    ("actions", "action", "acts"),
    ("rewards", "reward", "rews"),
    ("next_observations", "next_observation", "next_obs", "next_states", "next_state"),
    ("terminals", "terminal", "terminations", "terminated"),
    ("timeouts", "timeout", "truncations", "truncated"),
    ("dones", "done"),
    ("log_probs", "log_prob", "infos/action_log_probs"),
)
_SPELLINGS_BY_KEY = {spellings[0]: spellings for spellings in _KEY_SPELLINGS}
_BOUND_TOLERANCE = 1e-5


class Dataset(eqx.Module):
    """Validated transitions in the environment's units, in order, with a leading step axis."""

    observations: PyTree[ArrayLike]
    actions: Any
    rewards: Float[np.ndarray, " steps"]
    next_observations: PyTree[ArrayLike]
    terminals: Bool[np.ndarray, " steps"]
    timeouts: Bool[np.ndarray, " steps"]
    """Whether the next step, if any, belongs to another episode although this is not terminal."""
    log_probs: Float[np.ndarray, " steps"] | None
    """The behaviour policy's log-probability or log-density of each action, if it is known."""

    @property
    def step_count(self) -> int:
        return len(self.rewards)

    @classmethod
    def from_arrays(
        cls,
        arrays: Mapping[str, Any],
        observation_space: ObservationSpace,
        action_space: ActionSpace,
    ) -> Self:
        """Validate `arrays` against an environment's spaces, and find the ends of episodes.

        Args:
            arrays: By key, as in an `.npz` file. An array with an unknown key is not read.
            observation_space: The environment's. Each of its leaves is `observations/PATH`.
            action_space: The environment's.
        """
        reader = _ArrayReader(arrays)
        observations = reader.read_tree("observations", observation_space)
        actions = reader.read_tree("actions", action_space)
        rewards = reader.read_column("rewards")
        log_probs = reader.read_column("log_probs") if reader.has_key("log_probs") else None
        terminals, timeouts = _read_episode_ends(reader)
        timeouts[-1] = True
        is_kept: Any = slice(None)
        following = index_tree(observations, np.r_[1 : len(rewards), -1])
        if reader.has_key("next_observations"):
            next_observations = reader.read_tree("next_observations", observation_space)
            for pair in zip(*map(jax.tree.leaves, (next_observations, following)), strict=True):
                timeouts |= np.not_equal(*pair).reshape(len(rewards), -1).any(1)
        else:
            # The final observation is unknown. A terminal step's is unused; a truncated step's is
            # needed, so its episode ends one step earlier.
            next_observations, is_kept = following, terminals | ~timeouts
            timeouts = np.roll(~is_kept, -1)
            if not is_kept.any():
                raise InputError("no step has a next observation; add next_observations")
        columns = observations, actions, rewards, next_observations, terminals
        return index_tree(cls(*columns, timeouts & ~terminals, log_probs), is_kept)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays by key: the inverse of `from_arrays`."""
        return flatten_arrays(self)

    def count_rows(self, env_count: int) -> int:
        """Return the rows that the steps take in a replay buffer of `env_count` environments."""
        return -(-self.step_count // env_count)

    def get_rows(
        self,
        row_indices: Int[ArrayLike, " time"],
        env_count: int,
        action_space: ActionSpace,
        default_log_prob: Number,
    ) -> Transition:
        """Cut the steps into one consecutive segment per environment, and return rows of them.

        Rows before the first, and entries after the last step, are not `valid`.

        Args:
            row_indices: Below `count_rows(env_count)`.
            env_count: The number of segments.
            action_space: The environment's.
            default_log_prob: The log mu of a dataset without `log_probs`.
        """
        row_count, rows = self.count_rows(env_count), jnp.asarray(row_indices)[:, None]
        step_indices = jnp.maximum(rows, 0) + row_count * jnp.arange(env_count)
        valid = (rows >= 0) & (step_indices < self.step_count)
        steps = index_tree(jax.tree.map(jnp.asarray, self), step_indices % self.step_count)
        actions = action_space.to_unit(steps.actions)
        if steps.log_probs is None:
            log_probs = jnp.full(valid.shape, default_log_prob)
        else:
            log_probs = steps.log_probs + compute_log_action_scale(action_space)
        return Transition(
            observation=steps.observations,
            action=actions,
            normalised_action=actions,
            behaviour_log_prob=log_probs,
            reward=steps.rewards,
            next_observation=steps.next_observations,
            terminated=steps.terminals,
            done=steps.terminals | steps.timeouts | (rows == row_count - 1) | ~valid,
            valid=valid,
        )


def compute_log_action_scale(space: ActionSpace) -> float:
    """Return the log-density of a normalised action minus that of the environment's action."""
    if not isinstance(space, Box):
        return 0.0
    return float(np.log(np.subtract(space.high, space.low) / 2).sum())


def flatten_arrays(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """Return the leaves of `tree` by their paths, whose parts are joined by slashes."""
    return {_format_path(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def _format_path(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _read_episode_ends(reader: "_ArrayReader") -> tuple[np.ndarray, np.ndarray]:
    """Return the terminations and the truncations. Any two of the three flags determine them."""
    keys = filter(reader.has_key, ("terminals", "timeouts", "dones"))
    flags = {key: reader.read_column(key, "bool") for key in keys}
    if not flags.keys() - {"timeouts"}:
        raise reader.make_missing_key_error("terminals")
    if len(flags) == 1 and not reader.has_key("next_observations"):
        raise InputError(
            "next_observations and timeouts are both missing, so the ends of truncated episodes are"
            " unknown; add either"
        )
    if flags.keys() == {"dones"} and flags["dones"].any():
        warnings.warn(
            "the dataset has dones but no terminals or timeouts, so every done is read as a"
            " termination; add timeouts if some are time limits",
            stacklevel=2,
        )
    no_steps = np.zeros(reader.step_count, bool)
    dones, timeouts = flags.get("dones", no_steps), flags.get("timeouts", no_steps)
    return flags.get("terminals", dones & ~timeouts), dones | timeouts


class _ArrayReader:
    """Reads arrays under any spelling of their keys, and checks their shapes and values."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._arrays = arrays
        self._first_key = ""
        self.step_count = 0

    def _find_keys(self, key: str) -> list[str]:
        """Return the stored spellings of `key`, which may be the prefix of a dictionary's keys."""
        candidates = {name for path in self._arrays for name in (path, path.partition("/")[0])}
        return sorted(name for name in candidates if find_name(name, _SPELLINGS_BY_KEY[key]))

    def has_key(self, key: str) -> bool:
        return bool(self._find_keys(key))

    def make_missing_key_error(self, key: str) -> InputError:
        return InputError(f"{key} is missing; the keys are {', '.join(self._arrays) or 'none'}")

    def _resolve_key(self, key: str) -> str:
        if len(stored_keys := self._find_keys(key)) > 1:
            raise InputError(f"{' and '.join(stored_keys)} both mean {key}; keep one")
        return stored_keys[0] if stored_keys else key

    def read_column(self, key: str, dtype: str = "float32") -> np.ndarray:
        return self._read_array(self._resolve_key(key), (), dtype)

    def read_tree(self, key: str, space: Any) -> PyTree[np.ndarray]:
        def read_leaf(path: tuple, leaf_space: Any) -> np.ndarray:
            name = self._resolve_key(key) + (f"/{_format_path(path)}" if path else "")
            array = self._read_array(name, leaf_space.shape, leaf_space.dtype)
            return _check_bounds(name, array, leaf_space)

        return jax.tree.map_with_path(read_leaf, space)

    def _read_array(self, name: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        if name not in self._arrays:
            raise self.make_missing_key_error(name)
        try:
            array = np.asarray(self._arrays[name])
        except ValueError as error:
            reason = "it holds Python objects, which are never unpickled"
            raise InputError(
                f"{name} is not an array of numbers: {reason if 'pickle' in str(error) else error}"
            ) from None
        if array.dtype.kind not in "biuf":
            raise InputError(f"{name} must be an array of numbers; got dtype {array.dtype}")
        if not array.ndim or _drop_unit_axes(array.shape[1:]) != _drop_unit_axes(shape):
            expected_shape = ", ".join(["steps", *map(str, shape)]) + "," * (not shape)
            raise InputError(f"{name} must have shape ({expected_shape}); got {array.shape}")
        if not self._first_key:
            self._first_key, self.step_count = name, len(array)
        if not self.step_count:
            raise InputError(f"{name} has no steps")
        if len(array) != self.step_count:
            raise InputError(
                f"{name} has {len(array):,} steps, and {self._first_key} has {self.step_count:,}"
            )
        return _convert_dtype(name, array.reshape(len(array), *shape), dtype)


def _drop_unit_axes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _check_values(name: str, array: np.ndarray, is_valid: np.ndarray, requirement: str) -> None:
    if not is_valid.all():
        index = np.unravel_index(is_valid.argmin(), array.shape)
        location = f"{name}[{', '.join(map(str, index))}]"
        raise InputError(f"{name} must be {requirement}; {location} is {array[index]}")


def _convert_dtype(name: str, array: np.ndarray, dtype: str) -> np.ndarray:
    with np.errstate(all="ignore"):
        converted = array.astype(jax.dtypes.canonicalize_dtype(dtype), copy=False)
    if jnp.issubdtype(converted.dtype, jnp.floating):
        requirement = f"finite in {converted.dtype}, with no NaN"
        _check_values(name, array, np.isfinite(converted), requirement)
    elif converted is not array:
        requirement = "0 or 1" if dtype == "bool" else f"integers that fit in {converted.dtype}"
        _check_values(name, array, converted == array, requirement)
    return converted


def _check_bounds(name: str, array: np.ndarray, space: Any) -> np.ndarray:
    """Return `array`, clipped if rounding has put it just outside the bounds of `space`."""
    if isinstance(space, Box):
        low, high = np.reshape((space.low, space.high), (2, *space.shape))
        margin = _BOUND_TOLERANCE * np.maximum(abs(low), abs(high))
    elif isinstance(space, Discrete | MultiDiscrete):
        counts = np.array(space.n if isinstance(space, Discrete) else space.nvec)
        low, margin = np.array(space.start), 0
        high = low + counts - 1
    else:
        return array
    bounds = [bound.flat[0] if np.ptp(bound) == 0 else bound.tolist() for bound in (low, high)]
    is_inside = (low - margin <= array) & (array <= high + margin)
    _check_values(name, array, is_inside, "from {} to {}, as in the environment".format(*bounds))
    return array.clip(low, high).astype(array.dtype)
