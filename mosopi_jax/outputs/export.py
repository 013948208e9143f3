"""Export of a trained policy as an ONNX model."""

import os
from typing import Any

import jax
import numpy as np

from mosopi_jax.config.extras import require_extra
from mosopi_jax.errors import InputError
from mosopi_jax.models.inference import Policy
from mosopi_jax.runs.storage.atomic_write import write_atomically
from mosopi_jax.runs.storage.policies import load_policy
from mosopi_jax.spaces import ArraySpace, Tensor

_VERIFICATION_BATCH_SIZE = 64
_STATE_INPUT = "hidden_state"


def _get_leaves_by_input_name(tree: Any) -> dict[str, Any]:
    """Name each leaf of a pytree like the observation by its keys, joined by dots."""
    leaves = jax.tree.leaves_with_path(tree)
    leaves_by_name = {
        jax.tree_util.keystr(path, simple=True, separator=".") or "observation": leaf
        for path, leaf in leaves
    }
    if len(leaves_by_name) < len(leaves):
        raise InputError("two observation keys have the same name once they are joined by dots")
    return leaves_by_name


def _sample_inputs(policy: Policy, input_spaces: dict) -> dict[str, np.ndarray]:
    """Sample a batch of observations, from the policy's running statistics where it has them."""
    rng, normaliser = np.random.default_rng(0), policy.observation_normaliser
    structure: Any = jax.tree.structure(normaliser.space)
    leaf_normalisers = structure.flatten_up_to(normaliser.features)

    def sample_input(space: ArraySpace, statistics: Any) -> np.ndarray:
        shape = _VERIFICATION_BATCH_SIZE, *space.shape
        if not isinstance(space, Tensor):
            indices = rng.integers(getattr(space, "nvec", space.size), size=shape)
            return np.add(indices, space.start).astype(space.dtype)
        if space.dtype == "uint8" and not statistics:
            return rng.integers(256, size=shape, dtype=np.uint8)
        noise = rng.normal(size=shape)
        values = statistics.mean + statistics.variance**0.5 * noise if statistics else noise
        return np.asarray(values > 0 if space.dtype == "bool" else values).astype(space.dtype)

    return {
        name: sample_input(space, leaf.moments)
        for (name, space), leaf in zip(input_spaces.items(), leaf_normalisers, strict=True)
    }


def export(
    path: str | os.PathLike,
    out: str | os.PathLike,
    *,
    run: int = 0,
    best: bool = False,
    trust_code: bool = False,
) -> None:
    """Export the deterministic policy to ONNX, with observation normalisation and action scaling.

    The model's input is a batch of raw observations named `observation`; a dictionary observation
    has one input per unprivileged key, with nested keys joined by dots. Its output is named
    `action`. A recurrent policy also has the input `hidden_state`, which is zero at the start of an
    episode, and the output `next_hidden_state`. The model is verified against the policy on sampled
    observations before it is written.

    Args:
        path: The run directory.
        out: The `.onnx` file to write.
        run: Index of the run within a sweep.
        best: Whether to export the policy of the best evaluation instead of the latest one.
        trust_code: Whether to import a custom network that the run directory names and that this
            user has not named before.
    """
    with require_extra("export", "ONNX models"):
        from mosopi_jax.outputs.onnx_graph import convert_to_onnx, verify_onnx_model
    with write_atomically(out, ".onnx") as temporary_path:
        policy = load_policy(path, run, best=best, trust_code=trust_code)
        space = policy.observation_normaliser.space
        input_spaces = _get_leaves_by_input_name(space)

        samples, output_names = _sample_inputs(policy, input_spaces), ["action"]
        if (state := policy.initial_state) is not None:
            if _STATE_INPUT in samples:
                raise InputError(f"an observation key has the name of the input {_STATE_INPUT}")
            states = np.random.default_rng(1).uniform(-1, 1, (_VERIFICATION_BATCH_SIZE, len(state)))
            samples[_STATE_INPUT] = states.astype(state.dtype)
            output_names.append(f"next_{_STATE_INPUT}")

        def compute_action(inputs: dict[str, jax.Array]) -> tuple[jax.Array, ...]:
            leaves = map(inputs.get, input_spaces)
            observation = jax.tree.unflatten(jax.tree.structure(space), leaves)
            states = {} if state is None else {"policy": inputs[_STATE_INPUT]}
            action, states = policy.get_normalised_action(observation, states)
            return policy.action_space.from_unit(action), *states.values()

        input_specs = {
            name: jax.ShapeDtypeStruct(batch.shape[1:], batch.dtype)
            for name, batch in samples.items()
        }
        model = convert_to_onnx(compute_action, input_specs, *output_names)
        verify_onnx_model(model, compute_action, samples)
        temporary_path.write_bytes(model.SerializeToString())
