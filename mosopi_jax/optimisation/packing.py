"""Weights as one flat vector, so that an accelerator updates them in one kernel."""

from typing import Any, NamedTuple

import jax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array


class _Packed(NamedTuple):
    vector: Array


class ParameterPacker[Model]:
    """Converts models to flat vectors and back.

    Args:
        template: A model with the structure and shapes of those to convert.
        is_enabled: If false, both methods are the identity.
    """

    def __init__(self, template: Model, is_enabled: bool) -> None:
        self._model_class = type(template)
        self._unravel = ravel_pytree(template)[1] if is_enabled else None

    def pack(self, tree: Any) -> Any:
        """Replace each model in `tree`, such as Adam's moments, by a vector."""

        def is_model(node: Any) -> bool:
            return isinstance(node, self._model_class)

        def pack_node(node: Any) -> Any:
            return _Packed(ravel_pytree(node)[0]) if is_model(node) else node

        return jax.tree.map(pack_node, tree, is_leaf=is_model) if self._unravel else tree

    def unpack(self, tree: Any) -> Any:
        """Invert `pack`."""

        def is_packed(node: Any) -> bool:
            return isinstance(node, _Packed)

        def unpack_node(node: Any) -> Any:
            return self._unravel(node.vector) if self._unravel and is_packed(node) else node

        return jax.tree.map(unpack_node, tree, is_leaf=is_packed)
