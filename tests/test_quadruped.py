"""The example in `experiments/quadruped`: its task and its deployment script agree."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import mujoco
import numpy as np
import onnxruntime
import pytest

DIRECTORY = Path(__file__).parents[1] / "experiments" / "quadruped"


def test_deployed_policy_follows_commands_without_this_package():
    script = (
        "import runpy, sys; sys.modules['mosopi_jax'] = sys.modules['jax'] = None;"
        " runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    )
    arguments = [DIRECTORY / "deploy.py", DIRECTORY / "policy.onnx", "--episodes", "4"]
    output = subprocess.check_output([sys.executable, "-c", script, *arguments])
    results = json.loads(output)
    assert results["relative_error"] < 0.25
    assert results["fall_count"] == 0


@pytest.mark.slow
def test_deployed_controller_reproduces_trajectory_of_task():
    task_class = runpy.run_path(str(DIRECTORY / "task.py"))["Quadruped"]
    env, key = task_class(engine="native", observation_noise=0, action_delay=1), jax.random.key(0)
    state, observation = jax.jit(lambda: env.reset(key))()
    step = jax.jit(lambda state, action: env.step(state, action, key))
    session = onnxruntime.InferenceSession(DIRECTORY / "policy.onnx")
    controller_class = runpy.run_path(str(DIRECTORY / "deploy.py"))["Controller"]
    controller = controller_class(session, env.model.key("home").ctrl)
    data, command = mujoco.MjData(env.model), np.asarray(state.variables["command"])
    data.qpos = env.scene.pose(state)["qpos"]
    data.ctrl = env.model.key("home").ctrl
    mujoco.mj_forward(env.model, data)
    for _ in range(30):
        inputs = {name: np.asarray(observation[name])[None] for name in ("sensors", "controller")}
        [[action]] = session.run(["action"], inputs)
        state, outcome = step(state, action)
        observation = outcome.observation
        sensors = np.concatenate([data.sensordata[:9], data.qpos[7:], data.qvel[6:]])
        data.ctrl = controller.compute_targets(sensors, command)
        mujoco.mj_step(env.model, data, 4)
        np.testing.assert_allclose(env.scene.pose(state)["qpos"], data.qpos, atol=1e-3)
