"""Inverted pendulums on a cart."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Scalar

from mosopi_jax.envs.physics.arguments import declare_argument
from mosopi_jax.envs.physics.model import Fields
from mosopi_jax.envs.physics.task import Data
from mosopi_jax.envs.tasks.base import NoisyStartTask, get_asset_path


class InvertedPendulum(NoisyStartTask):
    """A cart balances one pole, for a reward of 1 per step."""

    mjcf = get_asset_path("inverted_pendulum.xml")
    substeps = 2
    reset_noise_scale = 0.01

    def observe(self, data: Data) -> Float[Array, " 4"]:
        return jnp.concatenate([data.qpos, data.qvel])

    def reward(self, data: Data, action: Array) -> Scalar:
        return jnp.where(self.terminated(data), 0.0, 1.0)

    def terminated(self, data: Data) -> ArrayLike:
        return jnp.abs(data.qpos[1]) > 0.2


class InvertedDoublePendulum(NoisyStartTask):
    """A cart balances two linked poles."""

    mjcf = get_asset_path("inverted_double_pendulum.xml")
    substeps = 5
    reads = ("site_xpos", "qfrc_constraint")
    reset_noise_scale = 0.1
    gaussian_velocity_noise = True
    healthy_reward: float = declare_argument(10.0)

    def start(self, key: PRNGKeyArray) -> Fields:
        # The cart starts far from the rail's ends, so a reset needs no physics.
        return super().start(key) | {"qfrc_constraint": jnp.zeros(self.model.nv, "float32")}

    def observe(self, data: Data) -> Float[Array, " 9"]:
        cart_position, angles = data.qpos[:1], data.qpos[1:]
        clipped_values = jnp.clip(jnp.append(data.qvel, data.qfrc_constraint[0]), -10, 10)
        return jnp.concatenate([cart_position, jnp.sin(angles), jnp.cos(angles), clipped_values])

    def reward(self, data: Data, action: Array) -> Scalar:
        x, _, height = data.site_xpos[0]
        distance_penalty = 0.01 * x**2 + (height - 2) ** 2
        velocity_penalty = 1e-3 * data.qvel[1] ** 2 + 5e-3 * data.qvel[2] ** 2
        healthy_reward = jnp.where(self.terminated(data), 0.0, self.healthy_reward)
        return healthy_reward - distance_penalty - velocity_penalty

    def terminated(self, data: Data) -> ArrayLike:
        return data.site_xpos[0, 2] <= 1
