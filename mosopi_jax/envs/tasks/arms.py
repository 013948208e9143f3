"""Robot arm tasks: Reacher and Pusher."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from mosopi_jax.envs.physics.arguments import declare_argument
from mosopi_jax.envs.physics.model import Fields
from mosopi_jax.envs.physics.task import Data
from mosopi_jax.envs.tasks.base import GymTask, get_asset_path, sample_uniform


class _ArmTask(GymTask):
    reads = ("xpos",)
    reward_dist_weight: float = declare_argument(1.0)
    reward_control_weight: float = declare_argument(1.0)

    def _get_body_position(self, data: Data, body: str) -> Float[Array, " 3"]:
        return data.xpos[self.model.body(body).id]

    def _compute_offset(self, data: Data, body: str, other_body: str) -> Float[Array, " 3"]:
        return self._get_body_position(data, body) - self._get_body_position(data, other_body)

    def _compute_distance(self, data: Data, body: str, other_body: str) -> Scalar:
        return jnp.linalg.norm(self._compute_offset(data, body, other_body))


class Reacher(_ArmTask):
    """A two-joint arm moves its fingertip to a random target."""

    mjcf = get_asset_path("reacher.xml")
    substeps = 2
    episode_length: int = eqx.field(static=True, default=50, kw_only=True)

    def start(self, key: PRNGKeyArray) -> Fields:
        angles, velocities, (area_fraction, half_turns) = sample_uniform(key, 6, 1.0).reshape(3, 2)
        radius = 0.2 * jnp.sqrt(jnp.abs(area_fraction))  # uniform on a disc
        target = radius * jnp.array([jnp.cos(jnp.pi * half_turns), jnp.sin(jnp.pi * half_turns)])
        return {
            "qpos": jnp.append(0.1 * angles, target),
            "qvel": jnp.pad(5e-3 * velocities, (0, 2)),
        }

    def observe(self, data: Data) -> Float[Array, " 10"]:
        angles, target = data.qpos[:2], data.qpos[2:]
        target_offset = self._compute_offset(data, "fingertip", "target")
        return jnp.concatenate(
            [jnp.cos(angles), jnp.sin(angles), target, data.qvel[:2], target_offset[:2]]
        )

    def reward(self, data: Data, action: Array) -> Scalar:
        distance_cost = self.reward_dist_weight * self._compute_distance(
            data, "fingertip", "target"
        )
        return -distance_cost - self.reward_control_weight * jnp.sum(action**2)


class Pusher(_ArmTask):
    """A seven-joint arm pushes a cylinder from a random position to a goal."""

    mjcf = get_asset_path("pusher_v5.xml")
    substeps = 5
    episode_length: int = eqx.field(static=True, default=100, kw_only=True)
    reward_near_weight: float = declare_argument(0.5)
    reward_control_weight = 0.1

    def start(self, key: PRNGKeyArray) -> Fields:
        position_key, velocity_key = jax.random.split(key)
        # Take the first candidate that is clear of the goal; all fail with probability 3e-14.
        low, high = jnp.array([-0.3, -0.2]), jnp.array([0.0, 0.2])
        candidates = jax.random.uniform(position_key, (32, 2), "float32", low, high)
        position = candidates[jnp.argmax(jnp.linalg.norm(candidates, axis=1) > 0.17)]
        return {
            "qpos": jnp.pad(position, (7, 2)),
            "qvel": jnp.pad(sample_uniform(velocity_key, 7, 5e-3), (0, 4)),
        }

    def observe(self, data: Data) -> Float[Array, " 23"]:
        positions = [self._get_body_position(data, body) for body in ("tips_arm", "object", "goal")]
        return jnp.concatenate([data.qpos[:7], data.qvel[:7], *positions])

    def reward(self, data: Data, action: Array) -> Scalar:
        arm_distance = self._compute_distance(data, "object", "tips_arm")
        goal_distance = self._compute_distance(data, "object", "goal")
        return (
            -self.reward_dist_weight * goal_distance
            - self.reward_near_weight * arm_distance
            - self.reward_control_weight * jnp.sum(action**2)
        )
