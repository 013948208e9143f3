"""Video recording of one episode of a trained policy."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from mosopi_jax.config.extras import require_extra
from mosopi_jax.config.parsing import parse_float, parse_int_tuple
from mosopi_jax.envs import Environment
from mosopi_jax.envs.impure import ImpureEnvironment
from mosopi_jax.envs.protocol import Scene
from mosopi_jax.envs.vector import VectorEnvironment
from mosopi_jax.errors import InputError
from mosopi_jax.models.inference import Policy
from mosopi_jax.models.memory import init_hidden_states
from mosopi_jax.numerics.trees import index_tree
from mosopi_jax.outputs.renderer import Image, open_renderer, use_headless_drivers
from mosopi_jax.runs.precision import explain_precision
from mosopi_jax.runs.specification.environment import Spaces
from mosopi_jax.runs.specification.grid import parse_seed
from mosopi_jax.runs.storage.atomic_write import write_atomically
from mosopi_jax.runs.storage.directory import RunDirectory
from mosopi_jax.runs.storage.policies import load_policy
from mosopi_jax.training.scoring import step_deterministic_policy

MAX_SIDE_PIXELS = 4096
MAX_GIF_PIXELS = 10**9
"""Limit on the pixels of all frames together, because a GIF is assembled in memory."""
_FPS = 25
_DEFAULT_SCENE_SIZE = 480, 368
_WRITER_OPTIONS: dict[str, Any] = {
    ".mp4": {"fps": _FPS, "macro_block_size": 2},
    ".gif": {"duration": 1000 / _FPS, "loop": 0},
}


def render(
    path: str | os.PathLike,
    out: str | os.PathLike,
    *,
    run: int = 0,
    best: bool = False,
    seed: int = 0,
    seconds: float = 10,
    size: tuple[int, int] | str | None = None,
    camera: str | int | None = None,
    env: Environment | str | None = None,
    env_args: dict[str, Any] | None = None,
    trust_code: bool = False,
) -> float:
    """Render one episode of the deterministic policy as a real-time video. No display is needed.

    Args:
        path: The run directory.
        out: The MP4 or GIF file to write.
        run: Index of the run within a sweep.
        best: Whether to use the policy of the best evaluation instead of the latest one.
        seed: Random seed of the episode.
        seconds: Maximum duration of the video. A longer episode is truncated.
        size: Width and height in pixels, as a pair or as "WxH". Both must be even. The default is
            480x368, or the size of a Gymnasium environment's frames.
        camera: The name or index of one of the model's cameras, or "follow" for a free camera
            that follows the robot. The default keeps the robot in view.
        env: An environment, or its name, to use instead of the run's. Required if `make` did not
            build the run's environment.
        env_args: Keyword arguments for `make`, which replace the run's of the same name.
        trust_code: Whether to import code that the run directory names and that this user has
            not named before.

    Returns:
        The undiscounted return of the rendered steps.
    """
    with require_extra("render", "videos"):
        import imageio.v2 as imageio
        import imageio_ffmpeg  # noqa: F401

    sides, seconds = None if size is None else _parse_size(size), parse_float(seconds, "seconds")
    if seconds <= 0:
        raise InputError(f"seconds must be above 0; got {seconds:g}")
    with write_atomically(out, *_WRITER_OPTIONS) as temporary_path, contextlib.ExitStack() as stack:
        policy = load_policy(path, run, best=best, trust_code=trust_code)
        key = jax.random.key(np.uint32(parse_seed(seed)))
        if env_args or not isinstance(env, Environment):
            sweep_config = (directory := RunDirectory(path)).read_sweep_config(trust_code)
            with explain_precision(directory):
                env = sweep_config.make_environment(env, trust_code, env_args)
        if isinstance(env, ImpureEnvironment):
            env, dt = env.enable_rendering()
            env = stack.enter_context(env.manage_instances())
            renderer = _open_instance_renderer(env, camera, sides)
        elif scene := env.scene:
            dt, sides = scene.dt, sides or _DEFAULT_SCENE_SIZE
            renderer = _open_scene_renderer(scene, camera, sides)
        else:
            raise InputError(
                f"{env.name or 'this environment'} has no MuJoCo model to render; only MuJoCo,"
                " Brax, Playground and Gymnasium environments can be rendered"
            )
        spaces = Spaces(policy.observation_normaliser.space, (), policy.action_space)
        spaces.check_policy_fits(env)
        frame_count = math.ceil(min(seconds, env.episode_length * dt) * _FPS)
        if sides:
            _check_video_size(temporary_path.suffix, frame_count, *sides)
        # Otherwise imageio starts ffmpeg with fork(), which JAX's threads make unsafe.
        os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")
        step_indices = (round(frame_index / _FPS / dt) for frame_index in range(frame_count))
        options = _WRITER_OPTIONS[temporary_path.suffix]
        with renderer as render_state, imageio.get_writer(temporary_path, **options) as writer:
            for state, episode_return in _run_episode(policy, env, key, step_indices):  # noqa: B007
                frame = render_state(state)
                _check_video_size(temporary_path.suffix, frame_count, *frame.shape[1::-1])
                writer.append_data(frame)  # type: ignore[attr-defined]
    return episode_return


def _parse_size(size: tuple[int, int] | str) -> tuple[int, int]:
    sides = parse_int_tuple(size, "size")
    if len(sides) != 2 or any(side % 2 or not 16 <= side <= MAX_SIDE_PIXELS for side in sides):
        raise InputError(f"size must be two even integers from 16 to {MAX_SIDE_PIXELS}; got {size}")
    return sides[0], sides[1]


def _check_video_size(suffix: str, frame_count: int, width: int, height: int) -> None:
    if suffix == ".gif" and frame_count * width * height > MAX_GIF_PIXELS:
        raise InputError(
            f"a GIF must have at most {MAX_GIF_PIXELS:,} pixels in total; got {frame_count}"
            f" frames of {width}x{height}. Reduce seconds or size, or write an MP4"
        )


@contextlib.contextmanager
def _open_scene_renderer(
    scene: Scene, camera: str | int | None, sides: tuple[int, int]
) -> Iterator[Callable[[PyTree], Image]]:
    """Yield a function that renders the first of a batch of states with MuJoCo."""
    from mosopi_jax.outputs.camera import Camera  # imports MuJoCo

    get_pose = jax.jit(scene.pose)
    with open_renderer(scene.model, Camera(scene.model, camera), *sides) as render_pose:
        yield lambda states: render_pose(get_pose(index_tree(states, 0)))


@contextlib.contextmanager
def _open_instance_renderer(
    env: ImpureEnvironment, camera: str | int | None, sides: tuple[int, int] | None
) -> Iterator[Callable[[PyTree], Image]]:
    """Yield a function that returns the environment's own frame, resized or with even sides."""
    import PIL.Image

    if camera is not None:
        raise InputError(
            "a Gymnasium environment selects its own camera, for example by --env-arg"
            f" camera_name=NAME; got camera={camera!r}"
        )

    def render_state(handles: PyTree) -> Image:
        frame = env.render_frame(handles)
        if sides:
            return np.asarray(PIL.Image.fromarray(frame).resize(sides))
        return np.pad(frame, [(0, len(frame) % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")

    with use_headless_drivers():
        yield render_state


def _run_episode(
    policy: Policy, env: Environment, key: PRNGKeyArray, step_indices: Iterator[int]
) -> Iterator[tuple[PyTree, float]]:
    """Yield the state and the return so far at each of `step_indices`, until the episode ends."""
    reset_key, step_key = jax.random.split(key)
    step_policy = jax.jit(step_deterministic_policy)
    vector_env = jax.jit(VectorEnvironment.reset)(VectorEnvironment(env), reset_key[None])
    done, states = False, init_hidden_states(policy, (1,))
    for step_index in step_indices:
        while not done and vector_env.episode.step_count[0] < step_index:
            vector_env, step_result, states = step_policy(
                policy, env, vector_env, states, step_key[None]
            )
            done = bool(step_result.done[0])
        episodes = jax.device_get(vector_env.episode)
        yield episodes.state, float(episodes.episode_return[0])
        if done:
            return
