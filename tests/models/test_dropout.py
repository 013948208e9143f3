"""The random keys of custom networks."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import DelayedRewardEnv, make_small_algorithm

import mosopi_jax as mosopi
from mosopi_jax.models.network_state import BATCH_AXIS, enable_training
from mosopi_jax.models.networks import GRU, Custom
from mosopi_jax.optimisation.optimisers import Optimiser

KEY = jax.random.key(0)


def build_dropout(input_size, key):
    return eqx.nn.Dropout(0.5)


class KeyCounter(eqx.Module):
    """`with_key` has a gradient only if the module receives a key."""

    with_key: jax.Array

    def __call__(self, x, *, key):
        return x if key is None else x + self.with_key * jax.random.normal(key, x.shape)


def build_key_counter(input_size, key):
    return KeyCounter(jnp.zeros(input_size))


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def test_masks_differ_by_step_sample_and_member_and_inference_has_none(platform, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    config = mosopi.critics.V(Custom(build_dropout, dropout=True), ensemble=2)
    optimiser, inputs, outputs = Optimiser("adam", 0.0), np.ones((12, 64), "float32"), []

    @jax.jit
    def run_epoch():
        critic = config.build(inputs[0], mosopi.Discrete(2), KEY)
        packer = optimiser.create_packer(critic)

        def compute_loss(critic, batch):
            compute_outputs = jax.vmap(packer.unpack(critic).compute_outputs, axis_name=BATCH_AXIS)
            values = compute_outputs(batch, None)
            jax.debug.callback(outputs.append, values)
            return values.sum()

        packed = packer.pack((critic, optimiser.init_state(critic)))
        optimiser.run_epoch(compute_loss, *packed, inputs, 4, None, KEY)
        member_masks = jax.vmap(
            jax.vmap(lambda torso: torso(inputs[0])), None, axis_size=1, axis_name=BATCH_AXIS
        )
        return critic.torsos(inputs[0]), member_masks(enable_training(critic, KEY).torsos)[0]

    inference_output, member_masks = run_epoch()
    jax.effects_barrier()
    np.testing.assert_array_equal(inference_output, inputs[0])
    assert np.shape(outputs) == (3, 4, 2, 1)
    assert len(np.unique(outputs)) == 24
    assert set(np.unique(member_masks)) == {0, 2}
    assert (member_masks[0] != member_masks[1]).any()


@pytest.mark.parametrize(
    "network",
    [Custom(build_dropout), Custom(build_key_counter), Custom(lambda *_: jnp.tanh, dropout=True)],
)
def test_mismatch_of_key_argument_names_the_dropout_field(network):
    with pytest.raises(mosopi.InputError, match=r"Custom\.dropout"):
        jax.eval_shape(lambda: network.build(np.zeros(3, "float32"), KEY))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "overrides", "is_recurrent"),
    [("moppo", {}, False), ("ppo", {"greedy": "gradient"}, True)],
)
def test_policy_and_critic_get_keys_in_training_and_resume(
    preset, overrides, is_recurrent, tmp_path
):
    env, network = DelayedRewardEnv(), Custom(build_key_counter, dropout=True)
    network = GRU(4, network, (8,)) if is_recurrent else network
    overrides = overrides | {"policy.network": network, "critic.network": network}
    algo = mosopi.configure(make_small_algorithm(preset, env), overrides)
    mosopi.sweep(algo, env, steps=320, seeds=2, out=tmp_path, progress=False)
    state, _ = mosopi.train(algo, env, KEY, steps=320)
    resumed = mosopi.resume(tmp_path, steps=640, env=env, progress=False).runs[1]
    for model in state.learner.actor, state.learner.critic, resumed.policy:
        nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, KeyCounter))
        [counter] = (node for node in nodes if isinstance(node, KeyCounter))
        assert (counter.with_key != 0).all()
