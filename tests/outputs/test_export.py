import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from commands import build_train_argv
from probes import DelayedRewardEnv, TargetTrackingEnv

import mosopi_jax as mosopi
from mosopi_jax import Box, Discrete, Tensor
from mosopi_jax.cli import main
from mosopi_jax.models.networks import Custom, StridedConvolution
from mosopi_jax.outputs import export, onnx_graph
from mosopi_jax.training.initialisation import init_networks

VECTOR_SPACE, BOX_SPACE = Tensor((5,)), Box((-0.4, 1), (0.4, 3))


def build_layered_network(input_size, key):
    mlp = eqx.nn.MLP(input_size, 8, 8, 2, jax.nn.gelu, jax.nn.leaky_relu, key=key)
    return eqx.nn.Sequential([mlp, eqx.nn.Lambda(jax.nn.softmax), eqx.nn.LayerNorm(8)])


def build_image_network(image, key):
    """Equinox's layers, which take channels first."""
    return eqx.nn.Sequential(
        [
            eqx.nn.Conv2d(len(image), 4, (3, 2), (2, 1), ((1, 0), (2, 1)), (1, 2), 2, key=key),
            eqx.nn.MaxPool2d((2, 3), (1, 2), ((0, 1), (1, 0))),
            eqx.nn.AvgPool2d((1, 2), 1, ((0, 0), (1, 0))),
            eqx.nn.Dropout(0.5),
            eqx.nn.Lambda(lambda x: jnp.pad(x, 1).ravel() / 10),
        ]
    )


def build_sort_network(input_size, key):
    return eqx.nn.Lambda(jnp.sort)


def build_mask_network(input_size, key):
    def apply_masks(x):
        parity = (x.astype("int32") & 1).astype(x.dtype)
        return jax.checkpoint(jnp.sin)(x) + parity * jnp.where(x > 0, x < 1, x < -1)

    return eqx.nn.Lambda(apply_masks)


def build_out_of_range_gather_network(input_size, key):
    return eqx.nn.Lambda(lambda x: jnp.take(x, np.array([0, input_size + 1])))


def build_bfloat16_network(input_size, key):
    return eqx.nn.Lambda(
        lambda x: jnp.float32(jnp.bfloat16(x) @ jnp.eye(input_size, dtype="bfloat16"))
    )


def sample_observations(space, batch_size, rng):
    if isinstance(space, Discrete):
        return rng.integers(space.n, size=batch_size, dtype="int32")
    if space.dtype == "uint8":
        return rng.integers(256, size=(batch_size, *space.shape), dtype="uint8")
    values = rng.normal(3, 5, (batch_size, *space.shape))
    return values > 3 if space.dtype == "bool" else values.astype(space.dtype)


def make_random_policy(preset, overrides, space, action_space, privileged=()):
    """Build a policy whose weights and observation statistics differ from their initial values."""
    algo = mosopi.presets.PRESETS[preset](
        DelayedRewardEnv(discrete=isinstance(action_space, Discrete))
    )
    algo, rng = mosopi.configure(algo, overrides), np.random.default_rng(0)
    policy = jax.jit(lambda key: init_networks(algo, space, privileged, action_space, key)[0])(
        jax.random.key(0)
    )
    actor = jax.tree.map(lambda x: x + x.ndim * rng.normal(0, 0.05, x.shape), policy.actor)
    observations = jax.tree.map(lambda leaf: sample_observations(leaf, 50, rng)[None], space)
    normaliser = jax.jit(type(policy.observation_normaliser).update_statistics)(
        policy.observation_normaliser, observations, np.ones((1, 50), bool)
    )
    return dataclasses.replace(policy, actor=actor, observation_normaliser=normaliser)


def run_onnx_model(path, observations):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    inputs = observations if isinstance(observations, dict) else {"observation": observations}
    used_inputs = {node.name: inputs[node.name] for node in session.get_inputs()}
    [actions] = session.run(["action"], used_inputs)
    return actions


CASES = {
    "moppo": ("moppo", {}, VECTOR_SPACE, BOX_SPACE),
    "ppo, one action": ("ppo", {}, VECTOR_SPACE, Box(-3, 3)),
    "silu": ("sac", {"policy.network.activation": "silu"}, Tensor((2, 3)), BOX_SPACE),
    "elu": ("ppo", {"policy.network.activation": "elu"}, Tensor(()), Discrete(3)),
    "discrete observation": ("ppo", {}, Discrete(7), Discrete(4)),
    "argmax of Q": (
        "dqn",
        {"critic.loss": "categorical", "critic.ensemble": 2},
        VECTOR_SPACE,
        Discrete(3),
    ),
    "classifier": ("ampi", {}, VECTOR_SPACE, Discrete(3)),
    "image": ("ppo", {"policy.network": "convolution"}, Tensor((5, 6, 2), "bool"), Discrete(3)),
    "stacked frames": (
        "moppo",
        {
            "policy.network": StridedConvolution((4, 5, 3), (8, 3, 2), (4, 2, 1), (8,)),
            "normalisation.scale_images": True,
        },
        {"frames": Tensor((2, 22, 19, 3), "uint8"), "speed": VECTOR_SPACE},
        BOX_SPACE,
    ),
    "custom, unflattened": (
        "ppo",
        {"policy.network": Custom(build_image_network, flatten=False, dropout=True)},
        Tensor((2, 7, 8)),
        BOX_SPACE,
    ),
    "dictionary": (
        "moppo",
        {},
        {"b": VECTOR_SPACE, "a": Discrete(3), "privileged": VECTOR_SPACE},
        BOX_SPACE,
        ("privileged",),
    ),
    "custom": ("moppo", {"policy.network": Custom(build_layered_network)}, VECTOR_SPACE, BOX_SPACE),
    "masks": ("moppo", {"policy.network": Custom(build_mask_network)}, VECTOR_SPACE, BOX_SPACE),
}


SLOW_CASES = ("custom, unflattened",)


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (case in SLOW_CASES)) for case in CASES]
)
def test_onnx_model_matches_policy_at_any_batch_size(case, tmp_path, monkeypatch):
    policy, path = make_random_policy(*CASES[case]), tmp_path / "policy.onnx"
    monkeypatch.setattr(export, "load_policy", lambda *_, **__: policy)
    mosopi.export("", path)
    rng = np.random.default_rng(1)
    observations = jax.tree.map(
        lambda leaf: sample_observations(leaf, 200, rng), policy.observation_normaliser.space
    )
    expected = policy(observations)
    assert len(np.unique(expected, axis=0)) > 1
    np.testing.assert_allclose(run_onnx_model(path, observations), expected, atol=1e-5, rtol=0)
    single_observation = jax.tree.map(lambda leaf: leaf[:1], observations)
    np.testing.assert_allclose(
        run_onnx_model(path, single_observation), expected[:1], atol=1e-5, rtol=0
    )
    assert "privileged" not in [value_info.name for value_info in onnx.load(path).graph.input]


@pytest.mark.parametrize("case", ["moppo", "argmax of Q"])
def test_export_matches_policy_when_backend_is_gpu(case, tmp_path, monkeypatch):
    policy, path = make_random_policy(*CASES[case]), tmp_path / "policy.onnx"
    observations = sample_observations(VECTOR_SPACE, 50, np.random.default_rng(1))
    expected = policy(observations)
    monkeypatch.setattr(export, "load_policy", lambda *_, **__: policy)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    mosopi.export("", path)
    np.testing.assert_allclose(run_onnx_model(path, observations), expected, atol=1e-5)


def test_export_writes_nothing_when_model_differs_from_policy(tmp_path, monkeypatch):
    policy = make_random_policy(*CASES["ppo, one action"])
    monkeypatch.setattr(export, "load_policy", lambda *_, **__: policy)
    monkeypatch.setitem(onnx_graph._ELEMENTWISE_OPERATORS, "tanh", "Sin")
    with pytest.raises(mosopi.InputError, match="differs from the policy"):
        mosopi.export("", tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (build_sort_network, "`sort`"),
        (build_out_of_range_gather_network, "out of range"),
        (build_bfloat16_network, "bfloat16"),
    ],
)
def test_export_names_unsupported_operation_and_writes_nothing(
    network, message, tmp_path, monkeypatch
):
    policy = make_random_policy("ppo", {"policy.network": Custom(network)}, VECTOR_SPACE, BOX_SPACE)
    monkeypatch.setattr(export, "load_policy", lambda *_, **__: policy)
    with pytest.raises(mosopi.InputError, match=message):
        mosopi.export("", tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


def test_export_command_exports_selected_run(tmp_path):
    run_directory, path = tmp_path / "run", tmp_path / "policy.onnx"
    assert (
        main(build_train_argv("ppo", run_directory, "--seeds", "2", "--sweep", "final_pace=1,0"))
        == 0
    )
    assert main(["export", str(run_directory), "--run", "3", "--out", str(path)]) == 0
    observations = np.asarray(
        jax.vmap(TargetTrackingEnv().reset)(jax.random.split(jax.random.key(0), 9))[1]
    )
    actions = run_onnx_model(path, observations)
    np.testing.assert_allclose(
        actions, mosopi.load_policy(run_directory, 3)(observations), atol=1e-5
    )
    assert abs(actions - mosopi.load_policy(run_directory, 2)(observations)).max() > 1e-3
    assert main(["export", str(run_directory), "--run", "4", "--out", str(path)]) == 2
