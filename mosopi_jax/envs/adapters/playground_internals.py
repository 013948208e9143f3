"""MuJoCo Playground's private API: `_src.mjx_env`, and an environment's private attributes."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from etils import epath
from mujoco_playground._src import mjx_env

from mosopi_jax.config.patching import replace_attributes

MENAGERIE_COMMIT = mjx_env.MENAGERIE_COMMIT_SHA
"""The commit of MuJoCo Menagerie whose robot models Playground expects."""

MODEL_ATTRIBUTE = "_mjx_model"
"""The attribute of an unwrapped environment that holds its MJX model."""


def get_config(env: Any) -> Any:
    """Return the `ConfigDict` of a Playground environment.

    Args:
        env: The environment, which may be wrapped.
    """
    return env.unwrapped._config


def get_menagerie_directory() -> Path:
    """Return where Playground loads robot models from. The directory may not exist."""
    return Path(mjx_env.MENAGERIE_PATH)


def set_menagerie_directory(directory: Path) -> None:
    """Set where Playground loads robot models from, for the whole process.

    Args:
        directory: An existing directory; otherwise Playground would clone Menagerie into it.
    """
    mjx_env.MENAGERIE_PATH = epath.Path(directory)


def replace_substep_loop(step: Callable) -> contextlib.AbstractContextManager:
    """Replace the function with which Playground's tasks step MJX, inside the context.

    Args:
        step: Maps `(model, data, action, n_substeps)` to the next `mjx.Data`.
    """
    return replace_attributes({(mjx_env, "step"): step})
