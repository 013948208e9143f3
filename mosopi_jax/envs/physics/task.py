"""The base class of MuJoCo tasks: an MJCF model, with observations and rewards in JAX."""

import abc
import inspect
import types
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from mosopi_jax.envs.physics import randomisation, validation
from mosopi_jax.envs.physics.action_delay import ActionQueue
from mosopi_jax.envs.physics.arguments import declare_argument, inherit_arguments
from mosopi_jax.envs.physics.engines.base import (
    Engine,
    build_engine,
    choose_engine,
    make_physics_state,
)
from mosopi_jax.envs.physics.model import (
    FORCE_FIELDS,
    INPUT_FIELDS,
    Fields,
    Model,
    ModelSource,
    PhysicsState,
    load_model,
    replace_options,
    snapshot_model,
)
from mosopi_jax.envs.physics.model_fields import get_mocap_poses
from mosopi_jax.envs.physics.observations import NoiseScale, add_noise, stack_history
from mosopi_jax.envs.physics.randomisation import RandomisationRange
from mosopi_jax.envs.protocol import Environment, Outcome, Scene
from mosopi_jax.errors import InputError
from mosopi_jax.numerics.trees import is_finite
from mosopi_jax.spaces import ACTION_MASK_KEY, ActionSpace, Box

_KEY_STREAMS = (
    "init_variables update_variables compute_controls compute_forces observe reward terminated"
    " compute_metrics remember update_curriculum noise delay"
).split()


def _derive_key(key: PRNGKeyArray, stream: str) -> PRNGKeyArray:
    # `start` receives `key` itself, and `split(key)[i]` equals `fold_in(key, i)` for small i.
    return jax.random.fold_in(key, 2**31 - 1 - _KEY_STREAMS.index(stream))


class Data(types.SimpleNamespace):
    """`MjData` as float32 JAX arrays: the state fields, and the derived fields in `reads`.

    Attributes:
        key: A random key, which differs between methods and between steps.
        variables: The task's own state, from `init_variables` or `update_variables`.
        curriculum: The state that outlasts episodes, from `init_curriculum` or `update_curriculum`.
        before: In a step, the result of `remember` for the previous state.
        factors: The episode's samples of domain randomisation, by target.
        qpos_origin: The values from which the `unbounded` entries of `qpos` are measured.
    """

    def __getattr__(self, name: str) -> Any:
        if name in ("before", "variables"):
            raise AttributeError(f"data has no {name!r} at this point of a reset")
        raise AttributeError(f"data has no {name!r}; name a derived field in the task's `reads`")


class TaskState(eqx.Module):
    """The state of a `MujocoTask`."""

    physics_state: PhysicsState
    before: PyTree[Array]
    """The result of `remember`, which the next step receives as `data.before`."""
    factors: dict[str, Array]
    """The episode's samples of domain randomisation, by target."""
    variables: PyTree[Array] = None
    curriculum: PyTree[Array] = None
    derived_fields: Fields | None = None
    """The fields of `reads`, if a method receives them before the next step computes them."""
    action_queue: ActionQueue | None = None
    observation_stack: PyTree[Array] = None
    """The last observation, if it has a history."""


class MujocoTask(Environment):
    """A MuJoCo environment that runs on every engine.

    Subclasses set `mjcf`, and define `observe` and `reward`. They may override the other methods
    and class attributes. A class attribute named after `observation_noise`, `observation_history`
    or `action_delay` replaces that argument's default.

    Args:
        engine: "native", "warp" or "mjx"; by default the fastest on JAX's default device.
        episode_length: The time limit, in steps.
        observation_noise: The standard deviation of Gaussian noise on the observations that are not
            privileged: a number, one per entry, or a dictionary of either by observation key.
        observation_history: The number of consecutive observations that the policy receives,
            concatenated along their last axis, oldest first.
        action_delay: The steps before an action is applied, or inclusive bounds `(low, high)` from
            which each episode samples them.
        randomisation_ranges: The ranges of domain randomisation, which `randomise` sets.
    """

    mjcf: ClassVar[ModelSource]
    """The path of the model's MJCF file, its text, an `MjSpec` or an `MjModel`."""
    initial_keyframe: ClassVar[str | int | None] = None
    """The keyframe that supplies the fields that `start` omits."""
    substeps: ClassVar[int] = 1
    """Physics steps per environment step (the frame skip)."""
    control_substeps: ClassVar[int | None] = None
    """Physics steps per call of `compute_controls` and `compute_forces`; by default `substeps`."""
    reads: ClassVar[tuple[str, ...]] = ()
    """The derived `MjData` fields, such as `xpos`, that the task's methods read from `data`."""
    unbounded: ClassVar[tuple[int, ...]] = ()
    """Indices of `qpos` on which the dynamics do not depend, such as x on an infinite plane.

    Each step measures them from their values at its start, so they keep their precision far from
    the origin.
    """
    mjx_options: ClassVar[dict[str, float]] = {}
    """`MjOption` fields that replace the model's on the `mjx` and `warp` engines."""

    engine: str = eqx.field(static=True, default="", converter=choose_engine, kw_only=True)
    observation_noise: NoiseScale | Mapping[str, NoiseScale] = declare_argument(0.0)
    observation_history: int = declare_argument(1)
    action_delay: int | tuple[int, int] = declare_argument(0)
    randomisation_ranges: tuple[RandomisationRange, ...] = eqx.field(default=(), kw_only=True)

    _keeps_mjx_options: bool = eqx.field(static=True, default=False, kw_only=True, repr=False)
    _model_snapshot: Model | None = eqx.field(static=True, default=None, kw_only=True, repr=False)

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        inherit_arguments(cls)

    def __check_init__(self) -> None:
        source = validation.require_model_source(self)
        if isinstance(source, mujoco.MjSpec | mujoco.MjModel):
            object.__setattr__(self, "_model_snapshot", snapshot_model(source))
        validation.check_task_attributes(self)
        validation.check_control_substeps(self, self._substep_count)

    def start(self, key: PRNGKeyArray) -> Fields:
        """Sample an initial state, as `MjData` fields by name; by default none.

        Omitted state fields take the values of `initial_keyframe`, or else the model's defaults.
        Omitted fields of `reads` are computed by a forward pass, if a method uses them. In a task
        that has a curriculum, the signature may be `start(self, key, curriculum)`.

        Args:
            key: Random key of the episode's initial state.
        """
        return {}

    @abc.abstractmethod
    def observe(self, data: Data) -> PyTree[Array]:
        """Compute the observation: an array, or a dictionary of observations.

        Args:
            data: The state after a reset or a step.
        """

    @abc.abstractmethod
    def reward(self, data: Data, action: Array) -> ArrayLike | Mapping[str, ArrayLike]:
        """Compute a step's reward: a scalar, or named terms, which are summed and also logged.

        Args:
            data: The state after the step, with the variables from before it.
            action: The policy's action, before any delay.
        """

    def terminated(self, data: Data) -> ArrayLike:
        """Return whether a state is terminal; by default none is.

        Args:
            data: The state after a step.
        """
        return False

    def remember(self, data: Data) -> PyTree[Array]:
        """Return the arrays that the next step's `reward` and `terminated` get as `data.before`.

        Args:
            data: The state after a reset or a step.
        """
        return None

    def init_variables(self, data: Data) -> PyTree[Array]:
        """Return the task's own state for a new episode, such as commands and timers.

        Args:
            data: The state after a reset, without `variables`.
        """
        return None

    def update_variables(self, data: Data, action: Array) -> PyTree[Array]:
        """Return the next `data.variables`. It follows `reward`, and precedes `observe`.

        Args:
            data: The state after the step, with the variables from before it.
            action: The policy's action, before any delay.
        """
        return data.variables

    def init_curriculum(self) -> PyTree[Array]:
        """Return `data.curriculum` of an instance's first episode, and of evaluation episodes."""
        return None

    def update_curriculum(self, data: Data) -> PyTree[Array]:
        """Return `data.curriculum` of the instance's next training episode.

        Args:
            data: The last state of the episode that ended.
        """
        return data.curriculum

    def compute_controls(self, data: Data, action: Array) -> Float[Array, " nu"]:
        """Map an action to the model's controls; by default they are equal.

        Args:
            data: The state to which the controls are applied.
            action: An element of `action_space`, after any delay.
        """
        if self.model.nu and action.size != self.model.nu:
            raise InputError(
                f"{type(self).__name__} has actions of size {action.size}, and its model has"
                f" {self.model.nu} controls; define `compute_controls` to map one to the other"
            )
        return action.ravel()[: self.model.nu]

    def compute_forces(self, data: Data, action: Array) -> Fields:
        """Return external forces, as `xfrc_applied` or `qfrc_applied` by name; by default none.

        Args:
            data: The state to which the forces are applied.
            action: An element of `action_space`, after any delay.
        """
        return {}

    def compute_metrics(self, data: Data, action: Array) -> Mapping[str, ArrayLike]:
        """Return named scalars that are logged, as sums over an episode, but not rewarded.

        Args:
            data: The state after the step, with the variables from before it.
            action: The policy's action, before any delay.
        """
        return {}

    @property
    def model(self) -> mujoco.MjModel:
        """The compiled nominal model, for looking up sizes and indices."""
        return self._model.mj

    @property
    def dt(self) -> float:
        """Simulated seconds per environment step."""
        return self.model.opt.timestep * self._substep_count

    @property
    def action_space(self) -> ActionSpace:
        validation.check_control_ranges(self.model)
        return Box(*self.model.actuator_ctrlrange.T)

    @property
    def scene(self) -> Scene:
        def get_pose(state: TaskState) -> dict[str, Array]:
            return self._model.unpack_state(state.physics_state[0])

        return Scene(self.model, self.dt, get_pose)

    @property
    def keeps_state(self) -> bool:
        return self._overrides("update_curriculum") or self._overrides("reset_from")

    def replace_engine(self, engine: str) -> Self:
        return self.replace_fields(engine=choose_engine(engine))

    def to_host(self) -> Self:
        # With the solver options of training, the native engine gives the same physics to rounding.
        if self.engine == "native":
            return self
        return self.replace_fields(engine="native", _keeps_mjx_options=True)

    def reset(self, key: PRNGKeyArray) -> tuple[TaskState, PyTree[Array]]:
        return self._start_episode(jax.tree.map(jnp.asarray, self.init_curriculum()), key)

    def reset_from(
        self, previous_state: TaskState, key: PRNGKeyArray
    ) -> tuple[TaskState, PyTree[Array]]:
        if not self._overrides("update_curriculum"):
            return self.reset(key)
        physics_state = previous_state.physics_state
        fields = (previous_state.derived_fields or {}) | self._model.unpack_state(physics_state[0])
        fields |= self._get_context(previous_state, jnp.zeros_like(physics_state))
        curriculum = jax.tree.map(jnp.asarray, self._call("update_curriculum", fields, key))
        validation.check_curriculum(self, previous_state.curriculum, curriculum)
        return self._start_episode(curriculum, key)

    def _start_episode(
        self, curriculum: PyTree[Array], key: PRNGKeyArray
    ) -> tuple[TaskState, PyTree[Array]]:
        factors = {}
        if self.randomisation_ranges:
            key, factor_key = jax.random.split(key)
            factors = randomisation.sample_factors(
                self.model, self.randomisation_ranges, factor_key
            )
        derived_names = [name for name in self.reads if name not in INPUT_FIELDS]
        allowed_names = [*self._model.state_slices, "ctrl", *derived_names]
        takes_curriculum = "curriculum" in inspect.signature(self.start).parameters
        start_fields = self.start(key, **({"curriculum": curriculum} if takes_curriculum else {}))
        validation.require_fields(self, "start", start_fields, allowed_names, self._model)
        model_overrides = self._compute_model_overrides(factors)
        mocap_poses = get_mocap_poses(self.model, model_overrides)
        initial_fields = self._keyframe_fields | mocap_poses | start_fields
        state_vector = self._model.pack_state(initial_fields)
        physics_state = make_physics_state(self._engine, state_vector)
        controls = jnp.asarray(initial_fields.get("ctrl", np.zeros(self.model.nu)), "float32")
        derived_fields: Fields = {}
        if self.reads:
            # The compiler drops this call if none of its outputs is used.
            _, derived_fields, _ = self._engine.simulate(
                0, physics_state, {"ctrl": controls}, model_overrides
            )
        fields = derived_fields | initial_fields | self._model.unpack_state(state_vector)
        fields |= {"factors": factors, "curriculum": curriculum}
        fields["qpos_origin"] = jnp.zeros(self.model.nq, "float32")
        fields["variables"] = jax.tree.map(jnp.asarray, self._call("init_variables", fields, key))
        observation = self._compute_observation(fields, None, key)
        derived_fields = {name: jnp.asarray(fields[name], "float32") for name in self.reads}
        state = TaskState(
            physics_state,
            self._call("remember", fields, key),
            factors,
            fields["variables"],
            curriculum,
            derived_fields if self._keeps_derived_fields else None,
            self._init_action_queue(controls, key),
            observation if self.observation_history > 1 else None,
        )
        return state, observation

    def step(self, state: TaskState, action: Array, key: PRNGKeyArray) -> tuple[TaskState, Outcome]:
        action = jnp.asarray(action)
        is_discrete = action.dtype.kind == "i" and not isinstance(self.action_space, Box)
        action = jnp.asarray(action, "int32" if is_discrete else "float32")
        action_queue, due_action = (
            state.action_queue.push(action) if state.action_queue else (None, action)
        )
        origin = jnp.where(self._unbounded_mask, state.physics_state, 0)
        context = self._get_context(state, origin)
        physics_state, derived_fields, failed = self._simulate(
            state.physics_state - origin, state.derived_fields, context, due_action, key
        )
        is_stable = (jnp.abs(physics_state) < mujoco.mjMAXVAL).all() & jnp.isfinite(action).all()
        fields = derived_fields | self._model.unpack_state(physics_state[0]) | context
        reward, metrics = self._compute_reward_and_metrics(fields, action, key)
        terminated = jnp.asarray(self._call("terminated", fields, key), bool)
        fields["variables"] = self._call("update_variables", fields, key, action)
        observation = self._compute_observation(fields, state.observation_stack, key)
        next_state = TaskState(
            physics_state + origin,
            self._call("remember", fields, key),
            state.factors,
            fields["variables"],
            state.curriculum,
            derived_fields if self._keeps_derived_fields else None,
            action_queue,
            observation if self.observation_history > 1 else None,
        )
        return next_state, Outcome(
            observation, reward, terminated, jnp.array(False), failed | ~is_stable, metrics=metrics
        )

    def _get_context(self, state: TaskState, origin: PhysicsState) -> dict[str, Any]:
        """Return the attributes of `Data` that do not come from the engine, other than `key`."""
        names = "before", "factors", "variables", "curriculum"
        qpos_origin = origin.sum(axis=0)[self._model.state_slices["qpos"]]
        return {name: getattr(state, name) for name in names} | {"qpos_origin": qpos_origin}

    def _call(self, method: str, fields: dict, key: PRNGKeyArray, *arguments: Array) -> Any:
        """Call one of the task's methods on `Data` of `fields`, with a key of its own."""
        return getattr(self, method)(Data(**fields, key=_derive_key(key, method)), *arguments)

    def _simulate(
        self,
        physics_state: PhysicsState,
        derived_fields: Fields | None,
        context: dict,
        action: Array,
        key: PRNGKeyArray,
    ) -> tuple[PhysicsState, Fields, Bool[Array, ""]]:
        """Run the physics of one step, and recompute the inputs every `control_substeps`."""
        model_overrides = self._compute_model_overrides(context["factors"])
        substep_count = (self._has_controller and self.control_substeps) or self._substep_count

        def apply_inputs(carry: tuple, key: PRNGKeyArray) -> tuple[tuple, Bool[Array, ""]]:
            physics_state, derived_fields = carry
            fields = derived_fields | self._model.unpack_state(physics_state[0]) | context
            inputs = self._compute_inputs(fields, action, key)
            physics_state, derived_fields, failed = self._engine.simulate(
                substep_count, physics_state, inputs, model_overrides
            )
            if self._has_controller:
                failed |= ~is_finite(inputs)
            return (physics_state, derived_fields), failed

        carry = physics_state, derived_fields or {}
        if substep_count == self._substep_count:
            carry, failed = apply_inputs(carry, key)
        else:
            keys = jax.random.split(key, self._substep_count // substep_count)
            carry, failed = jax.lax.scan(apply_inputs, carry, keys)
        return *carry, failed.any()

    def _compute_inputs(self, fields: dict, action: Array, key: PRNGKeyArray) -> Fields:
        controls = {"ctrl": jnp.asarray(self._call("compute_controls", fields, key, action))}
        forces = self._call("compute_forces", fields, key, action)
        validation.require_fields(self, "compute_controls", controls, ["ctrl"], self._model)
        validation.require_fields(self, "compute_forces", forces, FORCE_FIELDS, self._model)
        return {name: jnp.asarray(value, "float32") for name, value in (controls | forces).items()}

    def _compute_reward_and_metrics(
        self, fields: dict, action: Array, key: PRNGKeyArray
    ) -> tuple[Array, dict[str, Any]]:
        reward, terms = self._call("reward", fields, key, action), {}
        if isinstance(reward, Mapping):
            terms = validation.require_scalars(self, "reward", reward)
            reward = sum(terms.values())
        metrics = self._call("compute_metrics", fields, key, action)
        metrics = validation.require_scalars(self, "compute_metrics", metrics)
        if shared_names := sorted(terms.keys() & metrics.keys()):
            raise InputError(
                f"{type(self).__name__}.reward and compute_metrics both return {shared_names}"
            )
        return jnp.asarray(reward, "float32"), terms | metrics

    def _compute_observation(
        self, fields: dict, previous_stack: PyTree[Array], key: PRNGKeyArray
    ) -> PyTree[Array]:
        observation, noise_key = self._call("observe", fields, key), _derive_key(key, "noise")
        excluded_keys = *self.privileged, ACTION_MASK_KEY
        observation = add_noise(observation, self.observation_noise, excluded_keys, noise_key)
        if self.observation_history == 1:
            return observation
        return stack_history(observation, previous_stack, self.observation_history, excluded_keys)

    def _init_action_queue(self, controls: Array, key: PRNGKeyArray) -> ActionQueue | None:
        """Until the first action is due, hold the initial controls, or else a zero action."""
        if not np.any(self.action_delay):
            return None
        space = self.action_space
        action = jnp.zeros(space.shape, space.dtype)
        if isinstance(space, Box):
            holds_controls = controls.size == space.size and not self._overrides("compute_controls")
            flat_action = controls if holds_controls else action.ravel()
            low, high = np.array([space.low, space.high], "float32")
            action = jnp.clip(flat_action, low, high).reshape(space.shape)
        else:
            action = space.from_unit(action)
        return ActionQueue.init(self.action_delay, action, _derive_key(key, "delay"))

    def _compute_model_overrides(self, factors: dict[str, Array]) -> Fields:
        targets = self._randomised_targets
        model = randomisation.enable_offset_fields(self._model, targets)
        return randomisation.compute_model_overrides(model.mj, targets, factors)

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(MujocoTask, method)

    @property
    def _has_controller(self) -> bool:
        """Whether the engine's inputs may depend on the state."""
        return self._overrides("compute_controls") or self._overrides("compute_forces")

    @property
    def _keeps_derived_fields(self) -> bool:
        return self._has_controller or self._overrides("update_curriculum")

    @property
    def _randomised_targets(self) -> tuple[randomisation.Target, ...]:
        return tuple(bounds.target for bounds in self.randomisation_ranges)

    @property
    def _keyframe_fields(self) -> dict[str, Any]:
        keyframe = self.initial_keyframe
        return {} if keyframe is None else self._model.get_keyframe(keyframe)

    @property
    def _substep_count(self) -> int:
        return self.substeps

    @property
    def _unbounded_mask(self) -> np.ndarray:
        """The entries of the state vector that `unbounded` selects."""
        mask = np.zeros(self._model.state_size, bool)
        mask[self._model.state_slices["qpos"]][list(self.unbounded)] = True
        return mask

    @property
    def _model(self) -> Model:
        return self._model_snapshot or load_model(self.mjcf)

    @property
    def _engine(self) -> Engine:
        model = randomisation.enable_offset_fields(self._model, self._randomised_targets)
        if self.engine == "warp":
            randomisation.check_static_geoms(model.mj, self._randomised_targets)
        if self.engine != "native" or self._keeps_mjx_options:
            model = replace_options(model, tuple(self.mjx_options.items()))
        if "energy" in self.reads:
            flags = model.mj.opt.enableflags | int(mujoco.mjtEnableBit.mjENBL_ENERGY)
            model = replace_options(model, (("enableflags", flags),))
        return build_engine(self.engine, model, self.reads)
