"""Presets on images: their networks and sizes, and learning against a known answer."""

import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

import mosopi_jax as mosopi
from mosopi_jax import Box, Discrete, Outcome, Tensor
from mosopi_jax.cli import main
from mosopi_jax.models.networks import MLP, Convolution, StridedConvolution


class MotionEnv(mosopi.Environment):
    """A square moves left or right across stacked frames, and the one action must name which.

    The position is uniform and wraps around, so no single frame tells. Chance returns 0.5.
    """

    side: int = eqx.field(static=True, default=24)
    frames_first: bool = eqx.field(static=True, default=False)
    discrete: bool = eqx.field(static=True, default=True)

    @property
    def action_space(self):
        return Discrete(2) if self.discrete else Box(-1, 1)

    def reset(self, key):
        direction_key, position_key = jax.random.split(key)
        direction = jax.random.rademacher(direction_key, ())
        row, column = jax.random.randint(position_key, (2,), 0, self.side)
        columns = column + direction * self.side // 12 * jnp.arange(4)
        offsets = (jnp.arange(self.side) - jnp.append(row, columns)[:, None]) % self.side
        is_inside = offsets < self.side // 4
        frames = jnp.where(is_inside[0, :, None] & is_inside[1:, None], 255, 40).astype("uint8")
        observation = frames if self.frames_first else jnp.moveaxis(frames, 0, -1)
        return (direction, observation), observation

    def step(self, state, action, key):
        return state, Outcome(state[1], (action.sum() > 0) == (state[0] > 0), terminated=True)


def make_motion_env(side: int = 24, frames_first: bool = False, discrete: bool = True):
    return MotionEnv(side, frames_first, discrete, episode_length=1)


class DeclaredSpaceEnv(MotionEnv):
    """Only its spaces are read."""

    space: object = eqx.field(static=True, default=None)

    @property
    def observation_space(self):
        return self.space


@pytest.mark.parametrize(
    ("space", "backend", "expected"),
    [
        (Tensor((84, 84, 4), "uint8"), "gpu", StridedConvolution(normalise=True)),
        (
            Tensor((4, 84, 84), "uint8"),
            "cpu",
            StridedConvolution((16, 32), (8, 4), (4, 2), (256,), True),
        ),
        (
            Tensor((32, 32), "uint8"),
            "cpu",
            StridedConvolution((16, 32), (4, 4), (2, 2), (256,), True),
        ),
        (
            Tensor((4, 10, 10, 4), "bool"),
            "cpu",
            StridedConvolution((16,), (3,), (1,), (128,), True),
        ),
        (Tensor((7, 7, 3), "uint8"), "cpu", Convolution(normalise=True)),
        (Tensor((32, 48)), "cpu", MLP((128, 128), normalise=True)),
    ],
)
def test_preset_selects_network_by_image_size(space, backend, expected):
    algo = mosopi.presets.moppo(DeclaredSpaceEnv(space=space), backend)
    assert algo.policy.network == algo.critic.network == expected
    assert algo.normalisation.scale_images == (space.dtype == "uint8" and max(space.shape) > 16)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize("name", mosopi.presets.PRESETS)
def test_preset_keeps_float_images_of_a_sample_below_one_gb(name, backend):
    env = DeclaredSpaceEnv(space=Tensor((84, 84, 4), "uint8"))
    if "acktr" in name:
        with pytest.raises(mosopi.InputError, match="at most 8,192 values; got 28,224"):
            mosopi.presets.PRESETS[name](env, backend)
        return
    algo = mosopi.presets.PRESETS[name](env, backend)
    sample_count = max(getattr(algo.source, "states", 0), algo.targets_per_epoch)
    assert sample_count * 84 * 84 * 4 * 4 < 1e9
    assert getattr(algo.source, "capacity", 0) <= 100_000
    assert isinstance(algo.policy.network, StridedConvolution)


def run_command(capsys, *argv):
    capsys.readouterr()
    assert main(list(map(str, argv))) == 0
    return capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "steps", "flags"),
    [
        ("ppo", 4096, "--env-arg side=84 --env-arg frames_first=true"),
        ("moppo", 6144, "--env-arg discrete=false"),
        ("dqn", 2048, ""),
    ],
)
def test_preset_learns_motion_resumes_evaluates_and_exports(preset, steps, flags, tmp_path, capsys):
    run_directory, model_path = tmp_path / "run", tmp_path / "policy.onnx"
    flags = ["--env", f"{__file__}:make_motion_env", "--out", run_directory, *flags.split()]
    flags += [] if preset == "ppo" else ["--source.capacity", 2048]
    run_command(capsys, "train", preset, *flags, "--steps", steps // 2, "--horizon", steps)
    run_command(capsys, "resume", run_directory, "--steps", steps)
    output = run_command(capsys, "eval", run_directory, "--episodes", 200, "--json")
    assert json.loads(output)["mean_return"] > 0.95

    run_command(capsys, "export", run_directory, "--out", model_path)
    env = make_motion_env(84, True) if preset == "ppo" else make_motion_env()
    (directions, images), _ = jax.vmap(env.reset)(jax.random.split(jax.random.key(1), 200))
    session = onnxruntime.InferenceSession(model_path)
    [actions] = session.run(None, {"observation": np.asarray(images)})
    np.testing.assert_allclose(actions, mosopi.load_policy(run_directory)(images), atol=1e-4)
    assert np.mean((actions.ravel() > 0) == (directions > 0)) > 0.95


@pytest.mark.slow
def test_strided_encoder_of_a_gru_learns_by_natural_gradient_and_exports(tmp_path):
    env = make_motion_env(frames_first=True)
    algo = mosopi.presets.trpo(env)
    network = mosopi.networks.GRU(8, algo.policy.network)
    overrides = {"policy.network": network, "critic.network": "mlp", "rollout_length": 16}
    algo, options = mosopi.configure(algo, overrides), {"eval_episodes": 200, "progress": False}
    [run] = mosopi.sweep(algo, env, steps=6144, out=tmp_path, **options).runs
    assert run.eval_return > 0.9

    mosopi.export(tmp_path, tmp_path / "policy.onnx")
    images = np.asarray(jax.vmap(env.reset)(jax.random.split(jax.random.key(1), 20))[1])
    states = np.zeros((20, 8), "float32")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    outputs = session.run(None, {"observation": images, "hidden_state": states})
    for output, expected in zip(outputs, run.policy(images, states), strict=True):
        np.testing.assert_allclose(output, expected, atol=1e-4)
