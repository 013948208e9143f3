"""Brax's and Playground's domain randomisers, applied at the start of every episode.

Upstream assigns one model to each instance of a fixed batch. Here an instance carries the
randomised fields in its state, so any batch size works, and a checkpoint holds them.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
from brax.envs import Wrapper
from jaxtyping import Array, PyTree

from mosopi_jax.config.patching import replace_attributes
from mosopi_jax.errors import InputError

_INFO_KEY = "randomised_model_fields"

SampleModels = Callable[[Array], tuple[PyTree, PyTree]]
"""Maps a raw key to a batch of models and its `in_axes`, as upstream's randomisers return them."""


class RandomisedEnv(Wrapper):
    """An environment whose model is sampled by `reset`.

    Args:
        env: A Brax or Playground environment.
        model_attribute: The attribute of the unwrapped environment that holds its model.
        base_model: The source of the fields that are not randomised.
        sample_models: Returns the models from which `reset` chooses one uniformly.
    """

    def __init__(
        self, env: Any, model_attribute: str, base_model: PyTree, sample_models: SampleModels
    ) -> None:
        super().__init__(env)
        self._model_attribute, self._base_model = model_attribute, base_model
        self._sample_models = sample_models

    def reset(self, rng: Array) -> Any:
        rng, model_rng, index_rng = jax.random.split(rng, 3)
        fields = _choose_model_fields(*self._sample_models(model_rng), index_rng)
        with self._use_model_fields(fields):
            state = self.env.reset(rng)
        return state.replace(info=state.info | {_INFO_KEY: fields})

    def step(self, state: Any, action: Array) -> Any:
        fields = state.info[_INFO_KEY]
        with self._use_model_fields(fields):
            state = self.env.step(state, action)
        return state.replace(info=state.info | {_INFO_KEY: fields})

    def _use_model_fields(self, fields: dict[str, Array]) -> contextlib.AbstractContextManager:
        model = jax.tree.map_with_path(
            lambda path, value: fields.get(jax.tree_util.keystr(path), value), self._base_model
        )
        return replace_attributes({(self.env.unwrapped, self._model_attribute): model})


def _choose_model_fields(models: PyTree, in_axes: PyTree, rng: Array) -> dict[str, Array]:
    """Return the batched fields of one model, by path."""
    axes = {jax.tree_util.keystr(path): axis for path, axis in jax.tree.leaves_with_path(in_axes)}
    batches = {
        name: jax.numpy.moveaxis(value, axes[name], 0)
        for path, value in jax.tree.leaves_with_path(models)
        if (name := jax.tree_util.keystr(path)) in axes
    }
    if not batches:
        raise InputError("the in_axes of a domain randomiser must give an axis for a model field")
    index = jax.random.randint(rng, (), 0, min(map(len, batches.values())))
    return {name: batch[index] for name, batch in batches.items()}


def convert_randomisation_wrapper(wrapper: Any, inner_env: Any) -> RandomisedEnv | None:
    """Return a `RandomisedEnv` over the models of upstream's wrapper; None for any other wrapper.

    This is the only function that reads those wrappers' private attributes.

    Args:
        wrapper: A wrapper of Brax or Playground.
        inner_env: The replacement for the environment that it wraps.
    """
    attributes = vars(wrapper)
    for model_attribute, batch_attribute in (("sys", "_sys_v"), ("_mjx_model", "_mjx_model_v")):
        if batch_attribute in attributes:
            batch = attributes[batch_attribute], attributes["_in_axes"]
            base_model = batch[0]
            if model_attribute == "sys":  # the adapter may have removed it from `inner_env`
                base_model = base_model.replace(mj_model=inner_env.sys.mj_model)
            return RandomisedEnv(inner_env, model_attribute, base_model, lambda _: batch)  # noqa: B023
    return None
