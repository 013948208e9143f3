"""Error messages for exceptions and inconsistent outputs in custom environments."""

import contextlib
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

import jax
from jaxtyping import PyTree

from mosopi_jax.errors import InputError

_LIBRARY_PATH_PREFIXES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
    "<",
)


@contextlib.contextmanager
def wrap_user_errors(operation: str) -> Iterator[None]:
    """Re-raise an exception as an `InputError` with the innermost source line outside libraries.

    Args:
        operation: The code that runs in the context, such as "reset"; the message begins with it.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        locations = [
            f" at {Path(frame.filename).name}:{frame.lineno}"
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith(_LIBRARY_PATH_PREFIXES)
        ]
        source_location = locations[-1] if locations else ""
        summary = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{operation} failed{source_location}: {type(error).__name__}: {summary}"
        ) from error


def get_leaves_by_path(name: str, tree: PyTree) -> dict:
    """Return the leaves of a pytree, keyed by expressions such as `state['position']`.

    Args:
        name: The root of each expression.
        tree: The pytree.
    """
    return {
        name + jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


def check_same_structure(
    name: str,
    reset_tree: PyTree,
    step_tree: PyTree,
    attribute_names: tuple[str, ...],
    method_name: str = "step",
) -> None:
    """Raise `InputError` if the outputs of `reset` and `step` differ in structure or leaf type.

    Args:
        name: The pytree's name in the error message.
        reset_tree: The pytree as `reset` returns it.
        step_tree: The pytree as `step` returns it.
        attribute_names: The attributes that corresponding leaves must share, such as "shape".
        method_name: The method that returned `step_tree`, for the error message.
    """
    reset_leaves = get_leaves_by_path(name, reset_tree)
    step_leaves = get_leaves_by_path(name, step_tree)
    prefix = f"the {name}'s structure changes"
    for path in sorted(reset_leaves.keys() ^ step_leaves.keys()):
        present_in, absent_in = (
            ("reset", method_name) if path in reset_leaves else (method_name, "reset")
        )
        raise InputError(f"{prefix}: {present_in} returns {path}, {absent_in} does not")
    structures: list = [jax.tree.structure(tree) for tree in (reset_tree, step_tree)]
    if structures[0] != structures[1]:
        raise InputError(
            f"{prefix}: {structures[0]} from reset, {structures[1]} from {method_name}"
        )
    for path in reset_leaves:
        for attribute in attribute_names:
            reset_value = getattr(reset_leaves[path], attribute)
            step_value = getattr(step_leaves[path], attribute)
            if reset_value != step_value:
                raise InputError(
                    f"{path} has {attribute} {reset_value} from reset but {step_value} from"
                    f" {method_name}"
                )
