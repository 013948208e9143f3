"""Cameras, by the pixels of a red robot in rendered frames."""

import mujoco
import numpy as np
import pytest

from mosopi_jax.outputs.camera import Camera
from mosopi_jax.outputs.renderer import open_renderer

FREE_JOINT = '<freejoint name="root"/>'
SLIDE_JOINT = '<joint name="root" type="slide" axis="1 0 0"/>'
HINGE_JOINT = '<joint name="root"/>'
ONBOARD_CAMERA = '<camera name="onboard" pos="0.25 0 0" xyaxes="0 -1 0 0 0 1"/>'
TRACKING_CAMERA = '<camera name="track" mode="trackcom" pos="0 -5 0" xyaxes="1 0 0 0 0 1"/>'
WORLD_CAMERA = '<camera name="world" pos="0 -2 0.5" xyaxes="1 0 0 0 0 1"/>'


def build_model(robot_elements, world_elements=""):
    """A red robot, after a heavier body without an actuator."""
    return mujoco.MjModel.from_xml_string(f"""
<mujoco>
  <worldbody>
    <geom type="plane" size="0 0 1" rgba="0.3 0.3 0.3 1"/>{world_elements}
    <body pos="0 3 0.5"><freejoint/><geom size="0.4"/></body>
    <body pos="0 0 0.5">{robot_elements}<geom size="0.2" rgba="1 0 0 1"/></body>
  </worldbody>
  <actuator><motor joint="root"/></actuator>
</mujoco>""")


def render_robot_mask(model, camera_name=None, size=(64, 48)):
    """Return the mask of the robot's pixels, after its first coordinate has increased by 20."""
    qpos = model.qpos0.copy()
    with open_renderer(model, Camera(model, camera_name), *size) as render_pose:
        render_pose({"qpos": qpos})
        qpos[model.joint("root").qposadr] += 20
        image = render_pose({"qpos": qpos}).astype(int)
    return image[..., 0] > image[..., 1] + 40


@pytest.mark.parametrize(
    ("robot_elements", "world_elements", "size"),
    [
        (FREE_JOINT, "", (64, 48)),
        (FREE_JOINT + ONBOARD_CAMERA, "", (64, 48)),
        (SLIDE_JOINT, WORLD_CAMERA, (24, 64)),
        (FREE_JOINT, '<geom pos="0 900 0" size="1"/>', (64, 48)),  # a distant near clipping plane
    ],
)
def test_default_camera_keeps_mobile_robot_centred_and_whole(robot_elements, world_elements, size):
    mask = render_robot_mask(build_model(robot_elements, world_elements), size=size)
    assert mask.mean() > 0.05
    np.testing.assert_allclose(np.argwhere(mask).mean(axis=0), np.divide(mask.shape, 2), atol=2)
    assert mask[1:-1, 1:-1].sum() == mask.sum()


@pytest.mark.parametrize(
    ("joint", "expected_name"), [(FREE_JOINT, "track"), (HINGE_JOINT, "world")]
)
def test_default_camera_prefers_suitable_camera_of_model(joint, expected_name):
    model = build_model(joint + ONBOARD_CAMERA + TRACKING_CAMERA, WORLD_CAMERA)
    mask = render_robot_mask(model)
    assert mask.any()
    np.testing.assert_array_equal(mask, render_robot_mask(model, expected_name))
    assert mask.sum() != render_robot_mask(model, "follow").sum()


def test_default_camera_shows_fixed_base_robot_with_only_onboard_camera():
    assert render_robot_mask(build_model(HINGE_JOINT + ONBOARD_CAMERA)).any()


@pytest.mark.parametrize("camera_name", ["Onboard", 0, "0"])
def test_camera_is_selected_by_name_or_index(camera_name):
    assert not render_robot_mask(build_model(FREE_JOINT + ONBOARD_CAMERA), camera_name).any()
