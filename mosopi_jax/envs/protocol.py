"""The environment protocol: pure `reset` and `step` functions for a single instance."""

import abc
import contextlib
import copy
import json
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from mosopi_jax.errors import InputError
from mosopi_jax.spaces import ActionSpace, ObservationSpace, Tensor
from mosopi_jax.validation import require_integer


class Outcome(eqx.Module):
    """The result of one call of `Environment.step`.

    Args:
        observation: The observation of the next state, also at the last step of an episode.
        reward: Scalar reward.
        terminated: Whether the next state is terminal, so that its value is zero.
        truncated: Whether the environment ends the episode in a non-terminal state, whose value
            is bootstrapped. The time limit `episode_length` is applied by the caller.
        broken: Whether the simulation failed, which discards the step and ends the episode.
            A non-finite `observation` or `reward` has that effect without this flag.
        metrics: Scalars by name, such as reward terms, with the same names at every step. Each is
            summed over an episode, and logged as `env/NAME` and `eval/NAME`.
    """

    observation: PyTree[Array]
    reward: ArrayLike
    terminated: ArrayLike = False
    truncated: ArrayLike = False
    broken: ArrayLike = False
    metrics: dict[str, ArrayLike] = eqx.field(default_factory=dict)


class Scene(NamedTuple):
    """The MuJoCo model and pose from which an environment is rendered.

    Args:
        model: An `MjModel`.
        dt: Simulated seconds per environment step.
        pose: Maps the environment's state to the `MjData` fields that position the bodies,
            such as `qpos`.
    """

    model: Any
    dt: float
    pose: Callable[[PyTree[Array]], dict[str, Array]]


def require_episode_length(value: Any, name: str = "episode_length") -> int:
    """Return `value` as a time limit, which an int32 step counter must be able to reach.

    Args:
        value: The candidate time limit, in steps.
        name: The parameter's name in the error message.
    """
    return require_integer(value, name, at_least=1, below=2**31)


def _validate_fields(env: "Environment") -> None:
    """Check `name` and `episode_length`, and convert the latter to an `int` in place.

    A converter on the field would be lost in subclasses that redeclare it with another default.
    """
    class_name = type(env).__name__
    if not isinstance(env.name, str):
        raise InputError(f"{class_name}.name must be a str; got {env.name!r}")
    if not isinstance(env.episode_length, jax.core.Tracer):
        length = require_episode_length(env.episode_length, f"{class_name}.episode_length")
        if type(env.episode_length) is not int:
            object.__setattr__(env, "episode_length", length)


class Environment(eqx.Module):
    """The base class of environments. Subclasses define `action_space`, `reset` and `step`.

    The methods are pure functions of one instance. The caller applies batching, auto-reset, the
    time limit and normalisation.

    Args:
        name: The name from which `make` rebuilds the environment; empty if `make` did not build it.
        episode_length: The time limit, in steps, at which an episode is truncated.
    """

    name: str = eqx.field(static=True, default="", kw_only=True)
    episode_length: int = eqx.field(static=True, default=1000, kw_only=True)

    _progress: ArrayLike | None = eqx.field(default=None, kw_only=True, repr=False)
    _arguments_json: str = eqx.field(static=True, default="{}", kw_only=True, repr=False)

    def __check_init__(self) -> None:
        _validate_fields(self)
        # `__init__` overwrites an unannotated class attribute with the inherited field's default.
        attribute = getattr(type(self), "episode_length", None)
        default = self.__dataclass_fields__["episode_length"].default
        if type(attribute) is type(self.episode_length) is int and (
            attribute != default == self.episode_length
        ):
            raise InputError(
                f"{type(self).__name__}.episode_length = {attribute} has no effect:"
                f" write episode_length: int = eqx.field(static=True, default={attribute},"
                " kw_only=True)"
            )

    @property
    @abc.abstractmethod
    def action_space(self) -> ActionSpace:
        """The `Box`, `Discrete` or `MultiDiscrete` space of the actions that `step` takes."""

    @abc.abstractmethod
    def reset(self, key: PRNGKeyArray) -> tuple[PyTree[Array], PyTree[Array]]:
        """Sample an initial state, and return it with its observation.

        Args:
            key: Random key of the episode's initial state.
        """

    @abc.abstractmethod
    def step(
        self, state: PyTree[Array], action: Array, key: PRNGKeyArray
    ) -> tuple[PyTree[Array], Outcome]:
        """Apply one action, and return the next state and the step's `Outcome`.

        Args:
            state: From `reset` or `step`. The next state has the same structure, shapes and dtypes.
            action: An element of `action_space`, in its units.
            key: Random key of the transition.
        """

    def reset_from(
        self, previous_state: PyTree[Array], key: PRNGKeyArray
    ) -> tuple[PyTree[Array], PyTree[Array]]:
        """Like `reset`, for a training episode that follows another. Override it for a curriculum.

        An instance's first episode, and every evaluation episode, start with `reset`. So does an
        episode whose predecessor's state has a NaN, or whose predecessor failed at its first step.

        Args:
            previous_state: The last state of the instance's previous episode; after a simulation
                failure, the state before the failed step.
            key: Random key of the episode's initial state.
        """
        return self.reset(key)

    @property
    def keeps_state(self) -> bool:
        """Whether training calls `reset_from`; by default, whether a subclass overrides it."""
        return type(self).reset_from is not Environment.reset_from

    @property
    def progress(self) -> Array:
        """The fraction of the run's horizon that has elapsed, in [0, 1]; 1 outside training.

        It is a traced float32 scalar, which `reset`, `reset_from` and `step` may read.
        """
        return jnp.asarray(1 if self._progress is None else self._progress, "float32")

    @property
    def make_arguments(self) -> dict[str, Any]:
        """The keyword arguments with which `make` rebuilds the environment, as JSON values."""
        return json.loads(self._arguments_json)

    @property
    def observation_space(self) -> ObservationSpace:
        """The space of each observation array; by default inferred by tracing `reset`."""
        _, observation = jax.eval_shape(lambda: self.reset(jax.random.key(0)))
        return jax.tree.map(lambda leaf: Tensor(leaf.shape, leaf.dtype.name), observation)

    @property
    def privileged(self) -> tuple[str, ...]:
        """The keys of a dictionary observation that only the critic receives."""
        return ()

    @property
    def engine(self) -> str | None:
        """The name of the physics engine; None if the environment has no choice of engine."""
        return None

    @property
    def scene(self) -> Scene | None:
        """The model and pose for rendering; None if the environment cannot be rendered."""
        return None

    @property
    def control_timestep(self) -> float | None:
        """Simulated seconds per step, if known. Presets select their n-step return from it."""
        scene = self.scene
        return scene.dt if scene else None

    def replace_fields(self, **fields: Any) -> Self:
        """Return a modified copy. Unlike `dataclasses.replace`, this allows a custom `__init__`.

        Args:
            **fields: The new value of each field, by name.
        """
        env = copy.copy(self)
        for name, value in fields.items():
            object.__setattr__(env, name, value)
        _validate_fields(env)
        return env

    def replace_progress(self, progress: ArrayLike) -> Self:
        """Return a copy with this `progress`, also in the environments that its fields contain.

        Args:
            progress: A scalar in [0, 1].
        """

        def is_inner_env(node: Any) -> bool:
            return isinstance(node, Environment) and node is not self

        def replace_inner(node: Any) -> Any:
            return node.replace_progress(progress) if is_inner_env(node) else node

        env = jax.tree.map(replace_inner, self, is_leaf=is_inner_env)
        return env.replace_fields(_progress=progress)

    def replace_engine(self, engine: str) -> "Environment":
        """Return a copy of this environment on another physics engine.

        Args:
            engine: "native", "warp" or "mjx".
        """
        raise InputError(
            f"{self.name} has no choice of engine: engine applies only to MuJoCo and Playground"
            f" tasks; got {engine!r}"
        )

    def manage_instances(self) -> contextlib.AbstractContextManager[Self]:
        """Return a context that yields this environment, and closes the instances that it creates.

        Only a Gymnasium environment has instances. An exception that one raises inside a compiled
        program leaves the context as an `InputError`.
        """
        return contextlib.nullcontext(self)

    def to_host(self) -> "Environment | None":
        """Return an equivalent environment for the CPU, or None if it needs the accelerator.

        A run on an accelerator evaluates its policy on that environment, while training continues.
        """
        return None
