"""The adapter for MuJoCo Playground's environments, on any engine."""

import contextlib
import functools
import io
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import mujoco
import mujoco_playground
from mujoco_playground import registry

from mosopi_jax.config.patching import replace_attributes
from mosopi_jax.envs.adapters import brax_api, playground_internals
from mosopi_jax.envs.adapters.base import AdaptedEnvironment
from mosopi_jax.envs.adapters.playground_config import RANDOMISE_ARGUMENT, build_config
from mosopi_jax.envs.adapters.playground_physics import EnginePhysics
from mosopi_jax.envs.adapters.playground_robots import list_robots, provide_robots
from mosopi_jax.envs.adapters.randomisers import RandomisedEnv
from mosopi_jax.envs.error_context import wrap_user_errors
from mosopi_jax.envs.physics.engines.base import choose_engine
from mosopi_jax.envs.physics.mjx_internals import mjx, use_mujoco_contact_frames
from mosopi_jax.envs.physics.model import Model, disable_mujoco_logging
from mosopi_jax.envs.protocol import Scene
from mosopi_jax.errors import InputError, resolve_name
from mosopi_jax.numerics.trace_cache import hash_package


class PlaygroundTask(AdaptedEnvironment):
    """An adapted Playground environment.

    Args:
        playground_env: The original environment, which `replace_engine` adapts again.
        engine: The physics engine that `dynamics` uses.
    """

    playground_env: Any = eqx.field(static=True, default=None)
    engine: str = eqx.field(static=True, default="mjx", kw_only=True)

    def replace_engine(self, engine: str) -> "PlaygroundTask":
        engine = choose_engine(engine)
        dynamics = _wrap_env_cached(self.playground_env, engine).dynamics
        return self.replace_fields(dynamics=dynamics, engine=engine)

    def to_host(self) -> "PlaygroundTask":
        return self.replace_engine("native") if self.engine == "warp" else self


def resolve_task_name(name: str) -> str:
    """Return a task's name as Playground spells it.

    Args:
        name: The name, in any letter case.
    """
    return resolve_name("Playground task", name, registry.ALL_ENVS)


def resolve_engine(name: str | None) -> str:
    """Return the canonical name of a Playground task's engine.

    Args:
        name: An engine's name. None selects warp where `choose_engine` does, and otherwise mjx.
    """
    engine = choose_engine(name)
    return engine if name or engine == "warp" else "mjx"


def make_env(name: str, /, engine: str, **arguments: Any) -> PlaygroundTask:
    """Build and adapt a registered Playground task.

    Args:
        name: From `resolve_task_name`.
        engine: From `resolve_engine`.
        **arguments: Playground's `config_overrides`; and `randomise`, whether the task's own
            domain randomiser samples a model for each episode.
    """
    is_randomised = arguments.pop(RANDOMISE_ARGUMENT, False)
    if not isinstance(is_randomised, bool):
        raise InputError(f"{RANDOMISE_ARGUMENT} must be true or false; got {is_randomised!r}")
    randomiser = _get_randomiser(name) if is_randomised else None
    config = build_config(name, arguments)
    operation = f"building playground:{name}"
    if list_robots(name):
        operation += f" from the robot models in {provide_robots(name)}"
    disable_mujoco_logging()
    with (
        wrap_user_errors(operation),
        warnings.catch_warnings(action="ignore"),
        _disable_simple_bodies() if randomiser else contextlib.nullcontext(),
    ):
        env = registry.load(name, config)
    if randomiser:
        env = _apply_randomiser(env, randomiser)

    def get_fingerprint() -> tuple:
        package_hashes = hash_package(mujoco_playground), hash_package(mjx)
        config_json = playground_internals.get_config(env).to_json_best_effort()
        return name, config_json, is_randomised, Model(env.mj_model).fingerprint, *package_hashes

    return wrap_env(env, engine, get_fingerprint if engine == "mjx" else None)


def _get_randomiser(name: str) -> Callable:
    with contextlib.redirect_stdout(io.StringIO()):  # Playground prints a notice if there is none
        if randomiser := registry.get_domain_randomizer(name):
            return randomiser
        task_names = list(filter(registry.get_domain_randomizer, registry.ALL_ENVS))
    raise InputError(
        f"{RANDOMISE_ARGUMENT} must be false, as Playground has no domain randomiser for {name};"
        f" it has one for {', '.join(task_names)}"
    )


def _disable_simple_bodies() -> contextlib.AbstractContextManager:
    """Compile models with full mass matrices, so that a randomiser may move any centre of mass.

    MuJoCo stores only the diagonal for a free body with a centred inertia, such as a cube.
    """

    def compile_model(xml: str, assets: dict[str, bytes] | None = None) -> mujoco.MjModel:
        files = assets or {}
        includes = {name: content for name, content in files.items() if name.endswith(".xml")}
        spec = mujoco.MjSpec.from_string(xml, includes, files)
        for body in spec.bodies[1:]:
            body.simple = False
        return spec.compile()

    return replace_attributes({(mujoco.MjModel, "from_xml_string"): compile_model})


def _apply_randomiser(env: Any, randomiser: Callable) -> RandomisedEnv:
    nominal_model, put_model = env.mjx_model, mjx.put_model

    def sample_models(rng: Any) -> tuple[Any, Any]:
        # Some randomisers build their task again to look up names, by default on Warp.
        replacements: dict = {(mjx, "put_model"): lambda model, **_: put_model(model, impl="jax")}
        with replace_attributes(replacements), warnings.catch_warnings(action="ignore"):
            return randomiser(nominal_model, rng[None])

    return RandomisedEnv(env, playground_internals.MODEL_ATTRIBUTE, nominal_model, sample_models)


@contextlib.contextmanager
def _accept_clip_keywords() -> Iterator[None]:
    """Restore `a_min` and `a_max` of `jnp.clip`, which JAX has removed and some tasks use."""
    clip = jnp.clip

    def clip_with_keywords(*args: Any, **kwargs: Any) -> Any:
        return clip(*args, **{name.removeprefix("a_"): value for name, value in kwargs.items()})

    with replace_attributes({(jnp, "clip"): clip_with_keywords}):
        yield


def wrap_env(
    env: Any, engine: str | None = None, get_fingerprint: Callable[[], tuple] | None = None
) -> PlaygroundTask:
    """Adapt a Playground environment.

    Args:
        env: The environment, which may be wrapped.
        engine: The physics engine; by default the one that the `impl` of its configuration names.
        get_fingerprint: Identifies `env` across processes; see `cache_trace`.
    """
    config = playground_internals.get_config(env)
    is_warp_model = config.get("impl", "jax") == "warp"
    engine = engine or ("warp" if is_warp_model else "mjx")
    if engine == "mjx" and is_warp_model:
        raise InputError('for mjx, load the Playground task with config_overrides={"impl": "jax"}')
    patch_physics = (
        use_mujoco_contact_frames
        if engine == "mjx"
        else EnginePhysics(env, engine).redirect_mjx_calls
    )

    @contextlib.contextmanager
    def patch_libraries() -> Iterator[None]:
        with patch_physics(), _accept_clip_keywords():
            yield

    dynamics, episode_length = brax_api.build_dynamics(
        env,
        Scene(env.mj_model, env.dt, _get_pose),
        get_fingerprint,
        config.get("episode_length", 1000),
        config.get("action_repeat", 1),
        patch_libraries,
    )
    return PlaygroundTask(
        dynamics, playground_env=env, engine=engine, episode_length=episode_length
    )


# `PrunedDynamics` compare by identity, so a second instance would recompile.
_wrap_env_cached = functools.cache(wrap_env)


def _get_pose(state: Any) -> dict[str, Any]:
    return {name: getattr(state.data, name) for name in ("qpos", "mocap_pos", "mocap_quat")}
