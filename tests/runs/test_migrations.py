"""Keys of format 1 that no golden run directory contains."""

import numpy as np
import pytest

from mosopi_jax.runs.storage.migrations import migrate_arrays


@pytest.mark.parametrize(
    ("stored_key", "key"),
    [
        (
            "latest.actor.torso.torso.rest.layers.0.bias",
            "latest.actor.torso.torso.mlp.layers.0.bias",
        ),
        # Custom networks, states and observations keep words that built-in fields have changed.
        (
            "latest.actor.torso.torso.weights.mlp.layers.0.bias",
            "latest.actor.torso.torso.weights.mlp.layers.0.bias",
        ),
        ("state.learner.greedy.penalty_scale", "state.learner.greedy_state.penalty_scale"),
        ("state.learner.greedy.0.mu.mean.bias", "state.learner.greedy_state.0.0.mu.mean.bias"),
        ("state.ring.observation.ended", "state.replay_buffer.observation.ended"),
    ],
)
def test_format_1_array_is_found_under_current_key(stored_key, key):
    array = np.arange(3.0)[None]
    assert migrate_arrays({stored_key: array}, 1, {key: array})[key] is array


def test_format_1_adapter_state_gets_zeros_for_leaves_that_only_metrics_read():
    prefix, array = "state.rollout_state.envs.episode.state", np.ones((1, 2))
    templates = {f"{prefix}.{name}": array for name in ("0", "1", "position")}
    migrated = migrate_arrays({"state.workers.episode.state.0": array}, 1, templates)
    assert {key: value.sum() for key, value in migrated.items()} == {
        f"{prefix}.0": 2,
        f"{prefix}.1": 0,
    }
    assert not migrate_arrays({}, 1, templates)
