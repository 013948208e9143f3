"""Checkpoint keys are attribute paths, so renaming a pytree field changes the stored format.

`python tests/runs/test_checkpoint_schema.py` rewrites the files in `checkpoint_keys/`.
"""

from pathlib import Path

import jax
import numpy as np
import pytest

import mosopi_jax as mosopi
from mosopi_jax.runs.execution.batch import RunBatchState
from mosopi_jax.runs.storage.policies import PolicyCheckpoint
from mosopi_jax.runs.storage.schema import get_leaves_by_key
from mosopi_jax.training.metrics import MetricSum

KEYS_DIRECTORY = Path(__file__).with_name("checkpoint_keys")
ONE_HIDDEN_LAYER = {"policy.network.hidden": "8", "critic.network.hidden": "8"}
# preset: environment, engine, overrides
CASES = {
    "moppo": ("InvertedPendulum-v5", "native", {}),
    "mosopi": ("InvertedPendulum-v5", "native", {}),
    "ppo": ("garnet:5x2", None, {"stagger": True}),
    "ampi": ("garnet:5x2", None, {}),
}


def list_checkpoint_keys(preset):
    """Return ITEM/KEY for each stored array, with a placeholder for the metrics' names."""
    env_name, engine, overrides = CASES[preset]
    env = mosopi.make(env_name, engine=engine)
    algo = getattr(mosopi.presets, preset)(env, backend="cpu")
    algo = mosopi.configure(algo, ONE_HIDDEN_LAYER | overrides)
    state = jax.eval_shape(lambda: mosopi.init(algo, env, jax.random.key(0), steps=1))
    scalar = np.zeros(())
    items = {
        "state": RunBatchState(state, {"METRIC": MetricSum(scalar, scalar)}, scalar),
        "policies": PolicyCheckpoint(state.policy, state.policy, scalar, scalar, scalar),
    }
    return sorted(
        f"{item_name}/{key}"
        for item_name, tree in items.items()
        for key, leaf in get_leaves_by_key(tree).items()
        if leaf.size
    )


@pytest.mark.parametrize("preset", CASES)
def test_checkpoint_keys_match_pinned_schema(preset):
    expected_keys = set((KEYS_DIRECTORY / f"{preset}.txt").read_text().split())
    keys = set(list_checkpoint_keys(preset))
    assert keys == expected_keys, (
        f"the checkpoint keys of {preset} changed: added {sorted(keys - expected_keys)}, removed"
        f" {sorted(expected_keys - keys)}. Unless the preset only selects other components, the"
        " change needs a migration in mosopi_jax/runs/storage/migrations.py, or stored runs will"
        f" not load. Add it, and then run `python {__file__}` to pin the new keys."
    )


if __name__ == "__main__":
    KEYS_DIRECTORY.mkdir(exist_ok=True)
    for preset in CASES:
        (KEYS_DIRECTORY / f"{preset}.txt").write_text(
            "\n".join(list_checkpoint_keys(preset)) + "\n"
        )
