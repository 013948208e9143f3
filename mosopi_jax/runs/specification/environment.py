"""What `config.json` records of an environment, and the checks of an environment against it."""

import dataclasses
import hashlib
import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from mosopi_jax.envs import Environment
from mosopi_jax.envs.registry import get_env_import_path
from mosopi_jax.errors import InputError
from mosopi_jax.numerics.trees import is_key
from mosopi_jax.spaces import ActionSpace, Box, Discrete, MultiDiscrete, ObservationSpace, Tensor


@dataclasses.dataclass(frozen=True)
class Spaces:
    """The properties of an environment that suffice to rebuild a policy without it.

    Args:
        observations: The observation space.
        privileged: The observation keys that only the critic receives.
        actions: The action space.
    """

    observations: ObservationSpace
    privileged: tuple[str, ...]
    actions: ActionSpace

    @classmethod
    def from_env(cls, env: Environment) -> Self:
        observations = env.observation_space
        observations = dict(observations) if isinstance(observations, Mapping) else observations
        return cls(observations, tuple(env.privileged), env.action_space)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        observations, actions = _parse_space(data["observations"]), _parse_space(data["actions"])
        return cls(observations, tuple(data["privileged"]), actions)

    def to_json(self) -> dict[str, Any]:
        return jax.tree.map(_serialise_space, vars(self))

    def describe_policy_interface(self) -> dict[str, Any]:
        """Return what a policy's weights depend on, which excludes the action bounds."""
        actions = f"of size {self.actions.size}" if isinstance(self.actions, Box) else self.actions
        return {"the observation": self.observations, "the action": actions}

    def check_policy_fits(self, env: Environment) -> None:
        """Raise `InputError` unless a policy for these spaces can act in `env`."""
        expected = self.describe_policy_interface()
        actual = self.from_env(env).describe_policy_interface()
        if name := find_mismatch(expected, actual):
            raise InputError(
                f"the policy does not fit this environment: {name} is {expected[name]} for the"
                f" policy, and {actual[name]} in the environment"
            )


def find_mismatch(expected: dict[str, Any], actual: dict[str, Any]) -> str | None:
    """Return the first key of `actual` whose value differs in `expected`, or None."""
    return next((name for name, value in actual.items() if expected.get(name) != value), None)


def _serialise_space(leaf: Any) -> Any:
    is_privileged_key = isinstance(leaf, str)
    return leaf if is_privileged_key else {"space": type(leaf).__name__} | vars(leaf)


def _parse_space(data: Any) -> Any:
    match data:
        case list() | tuple():
            return tuple(map(_parse_space, data))
        case {"space": "Box"}:
            return Box(data["low"], data["high"], tuple(data.get("shape", [1])))
        case {"space": "MultiDiscrete"}:
            return MultiDiscrete(data["nvec"], data.get("start"))
        case {"space": "Discrete"}:
            return Discrete(data["n"], data.get("start", 0))
        case {"space": "Tensor"}:
            return Tensor(tuple(data["shape"]), data["dtype"])
    return {key: _parse_space(value) for key, value in data.items()}


def compute_env_hashes(env: Environment) -> dict[str, str]:
    """Hash the arrays of `env` and, if a custom function built it, that function's file."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(env):
        leaf = jax.random.key_data(leaf) if hasattr(leaf, "dtype") and is_key(leaf) else leaf
        digest.update(np.asarray(leaf, "float32").tobytes())
    hashes = {"arrays": digest.hexdigest()}
    if import_path := get_env_import_path(env.name):
        module = import_path.rpartition(":")[0]
        spec = None if module.endswith(".py") else importlib.util.find_spec(module)
        if (path := Path((spec and spec.origin) or module)).is_file():
            # Line endings are normalised, because they can differ between checkouts.
            source = b"\n".join(path.read_bytes().splitlines())
            hashes["source"] = hashlib.sha256(source).hexdigest()
    return hashes


def _flatten_box(space: Any) -> Any:
    """Drop the shape of a `Box`, on which no stored array depends."""
    return Box(space.low, space.high) if isinstance(space, Box) else space


def list_env_changes(env: Environment, spaces: Spaces, hashes: dict[str, str]) -> list[str]:
    """Describe each difference between `env` and the stored `spaces` and `hashes`."""
    current_spaces, current_hashes = vars(Spaces.from_env(env)), compute_env_hashes(env)
    space_changes = [
        f"its {name} were {stored_space} and are {current_spaces[name]}"
        for name, stored_space in vars(spaces).items()
        if _flatten_box(current_spaces[name]) != _flatten_box(stored_space)
    ]
    return space_changes + [
        f"its {name} changed" for name in hashes if current_hashes.get(name) != hashes[name]
    ]
