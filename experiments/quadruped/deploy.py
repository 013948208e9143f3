"""Run the quadruped's ONNX policy in plain MuJoCo, and measure how well it follows commands.

    python experiments/quadruped/deploy.py policy.onnx

It needs only mujoco, numpy and onnxruntime. The constants are those of task.py.
"""

import argparse
import json
from pathlib import Path

import mujoco
import numpy as np
import onnxruntime

TROT_PHASES, LIFT_ANGLES = np.array([0, np.pi, np.pi, 0]), np.array([0, 0.25, -0.5])
STRIDE_ANGLES = np.array(
    [
        [[0, -0.45, 0]] * 4,
        [[0.25, 0, 0]] * 4,
        [[0.1, 0.08, 0], [0.1, -0.08, 0], [-0.1, 0.08, 0], [-0.1, -0.08, 0]],
    ]
)
OFFSET_ANGLE = 0.1
SENSOR_NOISE = np.repeat([0.1, 0.02, 0.05, 0.01, 0.5], [3, 3, 3, 12, 12])
MAX_COMMAND = np.array([0.8, 0.4, 1.0])
SUBSTEPS, GAIT_STEPS, COMMAND_STEPS, EPISODE_STEPS = 4, 12, 250, 500
PUSH_PERIOD_STEPS, PUSH_STEPS, MAX_PUSH_NEWTONS = 100, 5, 12.0


class Controller:
    """The code that would run on the robot, at 50 Hz: sensor readings in, joint targets out."""

    def __init__(self, session, home_pose):
        self.session, self.home_pose = session, home_pose
        self.step, self.action, self.previous_frame = 0, np.zeros(15), None

    def compute_targets(self, sensors, command):
        """Run the policy, and return targets from its previous action: inference takes 20 ms."""
        phase = 2 * np.pi * self.step / GAIT_STEPS
        clock = [np.sin(phase), np.cos(phase)]
        frame = {"sensors": sensors, "controller": np.concatenate([command, clock, self.action])}
        history = [self.previous_frame or frame, frame]
        inputs = {
            name: np.concatenate([past[name] for past in history], dtype="float32")[None]
            for name in frame
        }
        phases = phase + TROT_PHASES[:, None]
        lift, sweep = np.maximum(np.sin(phases), 0), 1 - 2 * np.abs(phases / np.pi % 2 - 1)
        trot = lift * LIFT_ANGLES + sweep * np.tensordot(self.action[:3], STRIDE_ANGLES, 1)
        targets = self.home_pose + trot.ravel() + OFFSET_ANGLE * self.action[3:]
        [[self.action]] = self.session.run(["action"], inputs)
        self.step, self.previous_frame = self.step + 1, frame
        return targets


def run_episode(session, generator):
    """Return each step's command and measured velocities, and whether the robot fell."""
    model = mujoco.MjModel.from_xml_path(str(Path(__file__).with_name("quadruped.xml")))
    mass_factors = generator.uniform(0.8, 1.2, model.nbody)
    model.body_mass *= mass_factors
    model.body_inertia *= mass_factors[:, None]
    data = mujoco.MjData(model)
    mujoco.mj_setConst(model, data)
    mujoco.mj_resetDataKeyframe(model, data, model.key("home").id)
    mujoco.mj_forward(model, data)
    controller = Controller(session, model.key("home").ctrl)
    commands, velocities = [], []
    for step in range(EPISODE_STEPS):
        if step % COMMAND_STEPS == 0:
            command = generator.uniform(-MAX_COMMAND, MAX_COMMAND)
        push = data.body("torso").xfrc_applied[:2]
        if step and step % PUSH_PERIOD_STEPS == 0:
            push[:] = generator.uniform(-MAX_PUSH_NEWTONS, MAX_PUSH_NEWTONS, 2)
        elif step % PUSH_PERIOD_STEPS == PUSH_STEPS:
            push[:] = 0
        gyro, up, velocity = data.sensordata[:9].reshape(3, 3)  # views, which the step updates
        sensors = np.concatenate([gyro, up, velocity, data.qpos[7:], data.qvel[6:]])
        data.ctrl = controller.compute_targets(generator.normal(sensors, SENSOR_NOISE), command)
        mujoco.mj_step(model, data, SUBSTEPS)
        commands.append(command)
        velocities.append([*velocity[:2], gyro[2]])
        if up[2] < 0.6 or data.qpos[2] < 0.1:
            return commands, velocities, True
    return commands, velocities, False


def evaluate_policy(policy_path, episode_count=20, seed=0):
    """Return means over all steps, including the transients after new commands and pushes."""
    session, generator = onnxruntime.InferenceSession(policy_path), np.random.default_rng(seed)
    episodes = [run_episode(session, generator) for _ in range(episode_count)]
    commands, velocities, falls = zip(*episodes, strict=True)
    commands = np.concatenate(commands)
    errors = np.concatenate(velocities) - commands
    commanded_speed = np.linalg.norm(commands[:, :2], axis=1).mean()
    velocity_error = np.linalg.norm(errors[:, :2], axis=1).mean()
    return {
        "commanded_speed": commanded_speed,
        "velocity_error": velocity_error,
        "relative_error": velocity_error / commanded_speed,
        "yaw_rate_error": np.abs(errors[:, 2]).mean(),
        "fall_count": sum(falls),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("policy", help="the file that `mosopi export` wrote")
    parser.add_argument("--episodes", type=int, default=20, help="episodes of 10 seconds")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.episodes < 1:
        parser.error(f"--episodes must be at least 1; got {arguments.episodes}")
    results = evaluate_policy(arguments.policy, arguments.episodes, arguments.seed)
    print(json.dumps({name: round(value, 3) for name, value in results.items()}))
