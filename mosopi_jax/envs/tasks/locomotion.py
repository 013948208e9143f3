"""Locomotion tasks, which reward velocity along x, and HumanoidStandup, which rewards height."""

import abc
import warnings
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, Scalar

from mosopi_jax.envs.physics.arguments import declare_argument
from mosopi_jax.envs.physics.model import Fields
from mosopi_jax.envs.physics.task import Data
from mosopi_jax.envs.tasks.base import NoisyStartTask, Range, get_asset_path
from mosopi_jax.errors import InputError


def _is_outside(value: Array, low: float, high: float) -> Array:
    return ~((low < value) & (value < high))


class LocomotionTask(NoisyStartTask):
    """A task that rewards forward velocity and penalises the squared action.

    reward = forward_reward_weight * x_velocity + healthy_reward - ctrl_cost_weight * |action|^2.
    An unhealthy state has no `healthy_reward`. The arguments are Gymnasium's.
    """

    unbounded: ClassVar[tuple[int, ...]] = (0,)
    max_observed_velocity: ClassVar[float] = jnp.inf
    forward_reward_weight: float = declare_argument(1.0)
    ctrl_cost_weight: float = declare_argument(0.1)
    healthy_reward: float = declare_argument(0.0)
    exclude_current_positions_from_observation: bool = declare_argument(True)

    def get_x_position(self, data: Data) -> Scalar:
        """Return the x coordinate of the point whose velocity is rewarded.

        Args:
            data: The state after a reset or a step.
        """
        return data.qpos[0]

    def remember(self, data: Data) -> Scalar:
        # With its own model, the next step measures x from the root's current position.
        return self.get_x_position(data) - (data.qpos[0] if self.xml_file is None else 0)

    def observe(self, data: Data) -> Float[Array, " size"]:
        velocity = jnp.clip(data.qvel, -self.max_observed_velocity, self.max_observed_velocity)
        if self.exclude_current_positions_from_observation:
            return jnp.concatenate([data.qpos[len(self.unbounded) :], velocity])
        return jnp.concatenate([data.qpos + data.qpos_origin, velocity])

    def reward(self, data: Data, action: Array) -> Scalar:
        x_velocity = (self.get_x_position(data) - data.before) / self.dt
        healthy_reward = jnp.where(self._loses_healthy_reward(data), 0.0, self.healthy_reward)
        forward_reward = self.forward_reward_weight * x_velocity
        return forward_reward + healthy_reward - self.ctrl_cost_weight * jnp.sum(action**2)

    def _loses_healthy_reward(self, data: Data) -> ArrayLike:
        return self.terminated(data)


class _TerminatingTask(LocomotionTask):
    healthy_reward = 1.0
    terminate_when_unhealthy: bool = declare_argument(True)

    @abc.abstractmethod
    def _is_unhealthy(self, data: Data) -> Bool[Array, ""]: ...

    def terminated(self, data: Data) -> ArrayLike:
        return self._is_unhealthy(data) if self.terminate_when_unhealthy else False

    def _loses_healthy_reward(self, data: Data) -> ArrayLike:
        return self.terminated(data) if self.terminate_when_unhealthy else self._is_unhealthy(data)


class _PlanarLeggedTask(_TerminatingTask):
    substeps = 4
    reset_noise_scale = 5e-3
    ctrl_cost_weight = 1e-3
    max_observed_velocity = 10.0
    healthy_z_range: Range = declare_argument((0.8, 2.0))
    healthy_angle_range: Range = declare_argument((-1.0, 1.0))

    def _is_unhealthy(self, data: Data) -> Bool[Array, ""]:
        height, pitch = data.qpos[1:3]
        is_tilted = _is_outside(pitch, *self.healthy_angle_range)
        return _is_outside(height, *self.healthy_z_range) | is_tilted


class Hopper(_PlanarLeggedTask):
    mjcf = get_asset_path("hopper.xml")
    healthy_z_range = (0.7, jnp.inf)
    healthy_angle_range = (-0.2, 0.2)
    healthy_state_range: Range = declare_argument((-100.0, 100.0))

    def _is_unhealthy(self, data: Data) -> Bool[Array, ""]:
        state = jnp.concatenate([data.qpos[2:], data.qvel])
        return super()._is_unhealthy(data) | _is_outside(state, *self.healthy_state_range).any()


class Walker2d(_PlanarLeggedTask):
    mjcf = get_asset_path("walker2d_v5.xml")


class HalfCheetah(LocomotionTask):
    mjcf = get_asset_path("half_cheetah.xml")
    substeps = 5
    gaussian_velocity_noise = True


class Swimmer(LocomotionTask):
    mjcf = get_asset_path("swimmer.xml")
    substeps = 4
    unbounded = (0, 1)
    ctrl_cost_weight = 1e-4


class Ant(_TerminatingTask):
    mjcf = get_asset_path("ant.xml")
    substeps = 5
    reads = ("xpos", "cfrc_ext")
    unbounded = (0, 1)
    gaussian_velocity_noise = True
    ctrl_cost_weight = 0.5
    contact_cost_weight: float = declare_argument(5e-4)
    main_body: int | str = declare_argument(1)
    healthy_z_range: Range = declare_argument((0.2, 1.0))
    contact_force_range: Range = declare_argument((-1.0, 1.0))
    include_cfrc_ext_in_observation: bool = declare_argument(True)

    def __check_init__(self) -> None:
        try:
            self.model.body(self.main_body)
        except (KeyError, IndexError, TypeError):
            raise InputError(
                f"main_body must be the name or index of a body; got {self.main_body!r}"
            ) from None

    def start(self, key: PRNGKeyArray) -> Fields:
        body_count = self.model.nbody
        state = super().start(key) | {"cfrc_ext": jnp.zeros((body_count, 6), "float32")}
        if self.model.body(self.main_body).id == 1:
            # With the torso's position supplied, a reset needs no physics.
            state["xpos"] = jnp.zeros((body_count, 3), "float32").at[1].set(state["qpos"][:3])
        return state

    def get_x_position(self, data: Data) -> Scalar:
        return data.xpos[self.model.body(self.main_body).id, 0]

    def _get_contact_forces(self, data: Data) -> Float[Array, "nbody 6"]:
        return jnp.clip(data.cfrc_ext, *self.contact_force_range)

    def observe(self, data: Data) -> Float[Array, " size"]:
        if not self.include_cfrc_ext_in_observation:
            return super().observe(data)
        return jnp.append(super().observe(data), self._get_contact_forces(data)[1:])

    def reward(self, data: Data, action: Array) -> Scalar:
        contact_cost = self.contact_cost_weight * jnp.sum(self._get_contact_forces(data) ** 2)
        return super().reward(data, action) - contact_cost

    def _is_unhealthy(self, data: Data) -> Bool[Array, ""]:
        return _is_outside(data.qpos[2], *self.healthy_z_range)


class _HumanoidTask(LocomotionTask):
    substeps = 5
    reads = ("subtree_com", "cinert", "cvel", "qfrc_actuator", "cfrc_ext")
    unbounded = (0, 1)
    reset_noise_scale = 1e-2
    include_cinert_in_observation: bool = declare_argument(True)
    include_cvel_in_observation: bool = declare_argument(True)
    include_qfrc_actuator_in_observation: bool = declare_argument(True)
    include_cfrc_ext_in_observation: bool = declare_argument(True)

    def start(self, key: PRNGKeyArray) -> Fields:
        # Gymnasium computes no forces before the first step. Supplying them skips MJX's solver.
        return super().start(key) | {"cfrc_ext": jnp.zeros((self.model.nbody, 6), "float32")}

    def observe(self, data: Data) -> Float[Array, " size"]:
        first_rows = {"cinert": 1, "cvel": 1, "qfrc_actuator": 6, "cfrc_ext": 1}
        derived_fields = [
            getattr(data, name)[first_row:].ravel()
            for name, first_row in first_rows.items()
            if getattr(self, f"include_{name}_in_observation")
        ]
        return jnp.concatenate([super().observe(data), *derived_fields])

    def _compute_contact_cost(self, data: Data, weight: float, cost_range: Range) -> Scalar:
        return jnp.clip(weight * jnp.sum(data.cfrc_ext**2), *cost_range)


class Humanoid(_HumanoidTask, _TerminatingTask):
    mjcf = get_asset_path("humanoid.xml")
    forward_reward_weight = 1.25
    healthy_reward = 5.0
    contact_cost_weight: float = declare_argument(5e-7)
    contact_cost_range: Range = declare_argument((-jnp.inf, 10.0))
    healthy_z_range: Range = declare_argument((1.0, 2.0))

    def get_x_position(self, data: Data) -> Scalar:
        return data.subtree_com[1, 0]

    def reward(self, data: Data, action: Array) -> Scalar:
        cost = self._compute_contact_cost(data, self.contact_cost_weight, self.contact_cost_range)
        return super().reward(data, action) - cost

    def _is_unhealthy(self, data: Data) -> Bool[Array, ""]:
        return _is_outside(data.qpos[2], *self.healthy_z_range)


class HumanoidStandup(_HumanoidTask):
    mjcf = get_asset_path("humanoidstandup.xml")
    forward_reward_weight = 0.0
    healthy_reward = 1.0
    uph_cost_weight: float = declare_argument(1.0)
    impact_cost_weight: float = declare_argument(5e-7)
    impact_cost_range: Range = declare_argument((-jnp.inf, 10.0))

    def __check_init__(self) -> None:
        if self.uph_cost_weight != 1:
            warnings.warn("uph_cost_weight has no effect, as in Gymnasium", stacklevel=3)

    def reward(self, data: Data, action: Array) -> Scalar:
        cost = self._compute_contact_cost(data, self.impact_cost_weight, self.impact_cost_range)
        return super().reward(data, action) - cost + data.qpos[2] / self.model.opt.timestep
