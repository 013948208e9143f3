"""Headless rendering of a MuJoCo model with OpenGL."""

import contextlib
import copy
import ctypes.util
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import UInt8

if TYPE_CHECKING:
    from mosopi_jax.outputs.camera import Camera

_MIN_INFINITE_PLANE_SIZE = 10  # metres; a smaller plane is a tabletop or an arena

Pose = dict[str, Any]
"""Values of `MjData` fields, such as `qpos`, by name."""
Image = UInt8[np.ndarray, "height width 3"]


@contextlib.contextmanager
def open_renderer(
    model: Any, camera: "Camera", width: int, height: int
) -> Iterator[Callable[[Pose], Image]]:
    """Open an offscreen OpenGL context, and yield a function that renders a pose as an RGB image.

    Args:
        model: The `mujoco.MjModel`. It is not modified.
        camera: The viewpoint on `model`.
        width: Image width in pixels.
        height: Image height in pixels.
    """
    import mujoco

    model = copy.copy(model)
    model.vis.global_.offwidth, model.vis.global_.offheight = width, height
    model.vis.quality.offsamples, model.vis.quality.shadowsize = 0, 1024
    data, scene = mujoco.MjData(model), mujoco.MjvScene(model, 10_000)
    _extend_ground_planes(model)
    try:
        gl_context = _get_gl_context_class()(width, height)
        gl_context.make_current()
        render_context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_100)
    except Exception as error:  # each OpenGL backend raises a different exception type
        raise OSError(
            f"cannot create an OpenGL context ({type(error).__name__}: {error}). On Debian or"
            " Ubuntu, install libegl1 and libgl1-mesa-dri; or install libosmesa6, and set"
            " MUJOCO_GL=osmesa"
        ) from error
    mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, render_context)
    viewport, category_mask = mujoco.MjrRect(0, 0, width, height), mujoco.mjtCatBit.mjCAT_ALL

    def render_pose(pose: Pose) -> Image:
        for name, value in pose.items():
            setattr(data, name, np.asarray(value, float))
        mujoco.mj_fwdPosition(model, data)
        view = camera.update_view(model, data)
        mujoco.mjv_updateScene(model, data, mujoco.MjvOption(), None, view, category_mask, scene)
        mujoco.mjr_render(viewport, scene, render_context)
        image = np.empty((height, width, 3), np.uint8)
        mujoco.mjr_readPixels(image, None, viewport, render_context)
        return image[::-1]  # OpenGL's first row is the bottom one

    try:
        yield render_pose
    finally:
        render_context.free()
        gl_context.free()


@functools.cache
def _get_gl_context_class() -> Any:
    """Prefer EGL or OSMesa on Linux: MuJoCo's default needs a display, which servers lack."""
    import mujoco

    if sys.platform != "linux" or os.environ.get("MUJOCO_GL"):
        return mujoco.GLContext
    return importlib.import_module(f"mujoco.{_select_headless_backend()}").GLContext


def _select_headless_backend() -> str:
    return "egl" if ctypes.util.find_library("EGL") else "osmesa"


@contextlib.contextmanager
def use_headless_drivers() -> Iterator[None]:
    """Set the variables with which Gymnasium's MuJoCo and pygame renderers need no display."""
    defaults = {"SDL_AUDIODRIVER": "dummy", "SDL_VIDEODRIVER": "dummy"}
    if sys.platform == "linux":
        defaults["MUJOCO_GL"] = _select_headless_backend()
    unset_names = defaults.keys() - os.environ.keys()
    os.environ.update({name: defaults[name] for name in unset_names})
    try:
        yield
    finally:
        for name in unset_names:
            del os.environ[name]


def _extend_ground_planes(model: Any) -> None:
    """Render large planes as infinite, as they are simulated, so a robot cannot pass their edge."""
    import mujoco

    for geom_id in np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE):
        plane_size, material_id = model.geom_size[geom_id, :2], model.geom_matid[geom_id]
        if plane_size.min() >= _MIN_INFINITE_PLANE_SIZE:
            if material_id >= 0 and not model.mat_texuniform[material_id]:
                model.mat_texrepeat[material_id] /= plane_size
                model.mat_texuniform[material_id] = True
            plane_size[:] = 0
