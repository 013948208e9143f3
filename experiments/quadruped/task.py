"""A quadruped follows velocity commands, under noise, delay, pushes and randomised masses."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from mosopi_jax import Box
from mosopi_jax.envs import MujocoTask, randomise

MAX_COMMAND = np.array([0.8, 0.4, 1.0])  # forward and lateral m/s, yaw rad/s
COMMAND_STEPS = 250
GAIT_STEPS = 12
TROT_PHASES = np.array([0, np.pi, np.pi, 0])
HIP_POSITIONS = np.array([[0.13, 0.1], [0.13, -0.1], [-0.13, 0.1], [-0.13, -0.1]])
LIFT_ANGLES = np.array([0, 0.25, -0.5])  # roll, hip and knee at the top of a leg's swing
# The roll, hip and knee amplitudes of each leg in a full forward, lateral and turning stride.
STRIDE_ANGLES = np.array(
    [
        [[0, -0.45, 0]] * 4,
        [[0.25, 0, 0]] * 4,
        [[0.1, 0.08, 0], [0.1, -0.08, 0], [-0.1, 0.08, 0], [-0.1, -0.08, 0]],
    ]
)
OFFSET_ANGLE = 0.1
# Standard deviations: gyro, up vector, velocity estimate, joint angles, joint velocities.
SENSOR_NOISE = np.repeat([0.1, 0.02, 0.05, 0.01, 0.5], [3, 3, 3, 12, 12])
PUSH_PERIOD_STEPS, PUSH_STEPS, MAX_PUSH_NEWTONS = 100, 5, 12.0


def sample_symmetric(key, bounds):
    return bounds * jax.random.uniform(key, np.shape(bounds), minval=-1)


def split_sensors(data):
    """Return the angular velocity, up vector, velocity and foot positions, in the torso's frame."""
    vectors = data.sensordata.reshape(7, 3)
    return *vectors[:3], vectors[3:]


def get_phase(data):
    return 2 * np.pi * (data.variables["step"] % GAIT_STEPS) / GAIT_STEPS


def compute_gait_waves(data):
    """Return each leg's lift, and its sweep, which rises from -1 to 1 while it is lifted."""
    phases = get_phase(data) + TROT_PHASES[:, None]
    return jnp.maximum(jnp.sin(phases), 0), 1 - 2 * jnp.abs(phases / np.pi % 2 - 1)


def compute_velocity_error(data):
    _, _, linear_velocity, _ = split_sensors(data)
    return jnp.linalg.norm(linear_velocity[:2] - data.variables["command"][:2])


class Quadruped(MujocoTask):
    mjcf = Path(__file__).with_name("quadruped.xml")
    initial_keyframe = "home"
    substeps = 4
    reads = ("sensordata",)
    action_space = Box(-1, 1, 15)  # three stride amplitudes, and an offset for each joint
    privileged = ("privileged",)

    observation_noise = {"sensors": SENSOR_NOISE}  # noqa: RUF012
    observation_history = 2
    action_delay = (0, 1)

    def start(self, key):
        joint_noise = sample_symmetric(key, np.full(12, 0.1))
        return {"qpos": self.model.key("home").qpos + jnp.pad(joint_noise, (7, 0))}

    def init_variables(self, data):
        return {
            "step": jnp.int32(0),
            "command": sample_symmetric(data.key, MAX_COMMAND),
            "push": jnp.zeros(2),
            "last_action": jnp.zeros(15),
        }

    def update_variables(self, data, action):
        command_key, push_key = jax.random.split(data.key)
        variables = data.variables
        step = variables["step"] + 1
        new_command = sample_symmetric(command_key, MAX_COMMAND)
        new_push = sample_symmetric(push_key, np.full(2, MAX_PUSH_NEWTONS))
        return {
            "step": step,
            "command": jnp.where(step % COMMAND_STEPS == 0, new_command, variables["command"]),
            "push": jnp.where(step % PUSH_PERIOD_STEPS == 0, new_push, variables["push"]),
            "last_action": action,
        }

    def compute_controls(self, data, action):
        """Joint targets: a trot around the home pose, whose strides the policy sets."""
        lift, sweep = compute_gait_waves(data)
        trot = lift * LIFT_ANGLES + sweep * jnp.tensordot(action[:3], STRIDE_ANGLES, 1)
        return self.model.key("home").ctrl + trot.ravel() + OFFSET_ANGLE * action[3:]

    def compute_forces(self, data, action):
        is_pushed = data.variables["step"] % PUSH_PERIOD_STEPS < PUSH_STEPS
        forces = jnp.zeros((self.model.nbody, 6))
        torso = self.model.body("torso").id
        return {"xfrc_applied": forces.at[torso, :2].set(is_pushed * data.variables["push"])}

    def observe(self, data):
        _, _, linear_velocity, _ = split_sensors(data)
        variables, phase = data.variables, get_phase(data)
        clock = jnp.array([jnp.sin(phase), jnp.cos(phase)])
        return {
            "sensors": jnp.concatenate([data.sensordata[:9], data.qpos[7:], data.qvel[6:]]),
            "controller": jnp.concatenate([variables["command"], clock, variables["last_action"]]),
            "privileged": jnp.append(linear_velocity, self.compute_foot_errors(data)),
        }

    def reward(self, data, action):
        angular_velocity, up, _, _ = split_sensors(data)
        yaw_error = angular_velocity[2] - data.variables["command"][2]
        foot_errors = jnp.sum(self.compute_foot_errors(data) ** 2, axis=1)
        return {
            "velocity": 2 * jnp.exp(-compute_velocity_error(data) / 0.35),
            "yaw_rate": 0.6 * jnp.exp(-jnp.abs(yaw_error) / 0.7),
            "foot_placement": jnp.mean(jnp.exp(-foot_errors / 0.002)),
            "tilt": -5 * jnp.sum(up[:2] ** 2),
            "action_rate": -0.08 * jnp.sum((action - data.variables["last_action"]) ** 2),
        }

    def terminated(self, data):
        _, up, _, _ = split_sensors(data)
        return (up[2] < 0.6) | (data.qpos[2] < 0.1)

    def compute_metrics(self, data, action):
        """Summed over an episode, the first two are in metres."""
        return {
            "commanded_distance": self.dt * jnp.linalg.norm(data.variables["command"][:2]),
            "error_distance": self.dt * compute_velocity_error(data),
            "fell": self.terminated(data),
        }

    def compute_foot_errors(self, data):
        """Each foot's horizontal offset from a stride that has the commanded velocity."""
        command = data.variables["command"]
        hip_velocities = command[:2] + command[2] * HIP_POSITIONS[:, ::-1] * np.array([-1, 1])
        _, sweep = compute_gait_waves(data)
        targets = HIP_POSITIONS + sweep * hip_velocities * GAIT_STEPS * self.dt / 4
        *_, feet = split_sensors(data)
        return feet[:, :2] - targets


def make():
    task = Quadruped(episode_length=500)
    task = randomise(task, mass=(0.8, 1.2), friction=(0.7, 1.2), gain=(0.9, 1.1))
    return randomise(task, operation="add", body_ipos={"torso": (-0.01, 0.01)})
