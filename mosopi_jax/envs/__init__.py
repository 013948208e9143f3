"""Environments: the protocol, the registry (`make`), and base classes for custom ones."""

from typing import TYPE_CHECKING, Any

from mosopi_jax.envs.adapters import adapt
from mosopi_jax.envs.physics.randomise import randomise
from mosopi_jax.envs.protocol import Environment, Outcome
from mosopi_jax.envs.registry import list_environments, make
from mosopi_jax.envs.validation import check_env, check_shapes

if TYPE_CHECKING:
    from mosopi_jax.envs.physics.task import MujocoTask

__all__ = [
    "Environment",
    "MujocoTask",
    "Outcome",
    "adapt",
    "check_env",
    "check_shapes",
    "list_environments",
    "make",
    "randomise",
]


def __getattr__(name: str) -> Any:
    if name == "MujocoTask":  # imported lazily, as it imports MuJoCo
        from mosopi_jax.envs.physics.task import MujocoTask

        return MujocoTask
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
