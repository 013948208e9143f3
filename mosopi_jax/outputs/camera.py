"""The camera of a video: one that the user names, or else one that keeps the robot in view."""

import math
import numbers

import mujoco
import numpy as np

from mosopi_jax.errors import InputError, resolve_name

FOLLOW = "follow"
"""The name of a free camera that is aimed at the robot's centre of mass in every frame."""

_FRAME_MARGIN = 1.6  # the ratio of the view's shorter side to the robot's diameter


class Camera:
    """A viewpoint on a model.

    Args:
        model: The `mujoco.MjModel`.
        name: The name or index of one of the model's cameras, or `FOLLOW`. None selects a camera
            that tracks a mobile robot, and a stationary one for a robot with a fixed base.
    """

    def __init__(self, model: mujoco.MjModel, name: str | int | None = None) -> None:
        self._body_mask = _find_robot_bodies(model)
        self._view = mujoco.MjvCamera()
        mujoco.mjv_defaultFreeCamera(model, self._view)
        if name is None:
            selection = _select_default_camera(model, self._body_mask)
        else:
            selection = _resolve_camera(model, name)
        self._follows_robot = selection == FOLLOW and self._body_mask.any()
        self._robot_radius: float | None = None
        if isinstance(selection, int):
            self._view.type, self._view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, selection

    def update_view(self, model: mujoco.MjModel, data: mujoco.MjData) -> mujoco.MjvCamera:
        """Return the view of one frame.

        Args:
            model: The renderer's copy of the model. Its near clipping plane may be moved closer.
            data: The frame's state, with its positions computed.
        """
        if self._follows_robot:
            self._view.lookat = data.subtree_com[self._body_mask.argmax()]
            if self._robot_radius is None:  # from the first frame, so that the zoom is constant
                self._fit_distance(model, data)
        return self._view

    def _fit_distance(self, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        geom_mask, settings = self._body_mask[model.geom_bodyid], model.vis.global_
        offsets = np.linalg.norm(data.geom_xpos[geom_mask] - self._view.lookat, axis=1)
        self._robot_radius = max(offsets + model.geom_rbound[geom_mask], default=model.stat.extent)
        slope = math.tan(math.radians(settings.fovy) / 2)
        slope *= min(1, settings.offwidth / settings.offheight)
        self._view.distance = _FRAME_MARGIN * self._robot_radius / math.sin(math.atan(slope))
        model.vis.map.znear = min(model.vis.map.znear, self._view.distance / model.stat.extent / 10)


def _find_robot_bodies(model: mujoco.MjModel) -> np.ndarray:
    """Return the body mask of the heaviest actuated kinematic tree, or else of the heaviest one."""
    if not model.ntree:
        return np.zeros(model.nbody, bool)
    data = mujoco.MjData(model)
    mujoco.mj_fwdPosition(model, data)
    actuated_trees = set(model.dof_treeid[data.moment_colind[: data.moment_rownnz.sum()]])
    body_masks = [model.body_treeid == tree for tree in actuated_trees or range(model.ntree)]
    return max(body_masks, key=lambda mask: model.body_mass[mask].sum())


def _is_mobile(model: mujoco.MjModel, body_mask: np.ndarray) -> bool:
    """Return whether a joint of the bodies lets them leave the model's extent."""
    has_short_range = model.jnt_limited & (np.ptp(model.jnt_range, axis=1) < 2 * model.stat.extent)
    is_slide = model.jnt_type == mujoco.mjtJoint.mjJNT_SLIDE
    is_unbounded_slide = is_slide & ~has_short_range & (model.jnt_stiffness == 0)
    is_free = model.jnt_type == mujoco.mjtJoint.mjJNT_FREE
    return bool((body_mask[model.jnt_bodyid] & (is_free | is_unbounded_slide)).any())


def _select_default_camera(model: mujoco.MjModel, body_mask: np.ndarray) -> int | str | None:
    """Return a camera's index, `FOLLOW`, or None for the free camera that frames the model."""
    if _is_mobile(model, body_mask):
        tracks_body = model.cam_mode == mujoco.mjtCamLight.mjCAMLIGHT_TRACK
        tracks_subtree = model.cam_mode == mujoco.mjtCamLight.mjCAMLIGHT_TRACKCOM
        is_on_robot = body_mask[model.cam_bodyid]
        # The world's centre of mass is the robot's if nothing else has mass.
        has_robot_centre = is_on_robot | (not model.body_mass[~body_mask].any())
        tracks_robot = (tracks_body & is_on_robot) | (tracks_subtree & has_robot_centre)
        return next(map(int, np.flatnonzero(tracks_robot)), FOLLOW)
    return next(map(int, np.flatnonzero(model.body_treeid[model.cam_bodyid] < 0)), None)


def _resolve_camera(model: mujoco.MjModel, name: object) -> int | str:
    """Return a camera's index, or `FOLLOW`. The model's own names take precedence."""
    if not isinstance(name, str | numbers.Integral) or isinstance(name, bool):
        raise InputError(f"camera must be a name or an index; got {name!r}")
    indices_by_name = {model.camera(index).name or str(index): index for index in range(model.ncam)}
    if (text := str(name)) in indices_by_name:
        return indices_by_name[text]
    if text.isdecimal() and int(text) < model.ncam:
        return int(text)
    return indices_by_name.get(resolve_name("camera", text, [*indices_by_name, FOLLOW]), FOLLOW)
