"""The interface that Brax and Playground share: one `State` holds `obs`, `reward` and `done`."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from brax.envs import Wrapper
from brax.envs.wrappers import training
from jaxtyping import Array, PRNGKeyArray, PyTree

from mosopi_jax.envs.adapters.pruning import PrunedDynamics
from mosopi_jax.envs.adapters.randomisers import convert_randomisation_wrapper
from mosopi_jax.envs.protocol import Outcome, Scene
from mosopi_jax.spaces import Box

# `VectorEnvironment` replaces these. Their auto-reset reuses one initial state for every episode.
_REMOVED_WRAPPERS = {"AutoResetWrapper", "BraxAutoResetWrapper", "EvalWrapper", "VmapWrapper"}
# The key in `info` of the summed metrics of an action's repeats, other than the last.
_REPEAT_METRICS_KEY = "metrics_of_earlier_repeats"
# The entries of `info` that outlast an episode: Playground's convention for curricula, and the
# level of PandaRobotiqPushCube, which relies on upstream's default of never resetting `info`.
_PERSISTENT_KEYS = ("AutoResetWrapper_preserve_info", "curriculum_id")


class _EpisodeCounter(Wrapper):
    """Brax's `EpisodeWrapper` without its time limit, which would count as a termination."""

    def __init__(self, env: Any, episode_length: int, action_repeat: int) -> None:
        super().__init__(env)
        self.episode_length, self.action_repeat = episode_length, action_repeat
        self._counts_steps = True

    def reset(self, rng: Array) -> Any:
        state = self.env.reset(rng)
        self._counts_steps = "steps" not in state.info  # else the task keeps its own count
        counters: dict = dict.fromkeys(("steps", "truncation", "episode_done"), jnp.zeros(()))
        if self.action_repeat > 1:
            counters[_REPEAT_METRICS_KEY] = dict.fromkeys(_get_metrics(state), jnp.zeros(()))
        return state.replace(info=counters | state.info)

    def step(self, state: Any, action: Array) -> Any:
        def step_once(state: Any, _: None) -> tuple[Any, tuple]:
            info = dict(state.info)
            state = self.env.step(state, action)
            state = state.replace(info=info | state.info)  # a task may replace `info`
            return state, (state.reward, state.done, _get_metrics(state))

        if self.action_repeat == 1:  # a scan rejects a state whose dtypes the first step changes
            state, _ = step_once(state, None)
        else:
            state, outputs = jax.lax.scan(step_once, state, length=self.action_repeat)
            rewards, dones, metrics = outputs
            sums = {name: values[:-1].sum(dtype=float) for name, values in metrics.items()}
            info = state.info | {_REPEAT_METRICS_KEY: sums}
            state = state.replace(reward=rewards.sum(), done=dones.max(), info=info)
        increment = self.action_repeat if self._counts_steps else 0
        return state.replace(info=state.info | {"steps": state.info["steps"] + increment})


def _remove_training_wrappers(env: Any) -> tuple[Any, _EpisodeCounter | None]:
    """Return `env` without its training wrappers, and its episode counter, if any."""
    if "env" not in vars(env):
        return env, None
    inner_env, counter = _remove_training_wrappers(env.env)
    if isinstance(env, training.EpisodeWrapper):
        counter = _EpisodeCounter(inner_env, env.episode_length, env.action_repeat)
        return counter, counter
    if type(env).__name__ in _REMOVED_WRAPPERS:
        return inner_env, counter
    if randomised_env := convert_randomisation_wrapper(env, inner_env):
        return randomised_env, counter
    env = copy.copy(env)
    env.env = inner_env
    return env, counter


def _get_observation(state: Any) -> PyTree[Array]:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, "float32"), state.obs)


def _get_metrics(state: Any) -> dict[str, Array]:
    """Return the scalars of `state.metrics`. The keys of nested dictionaries are joined by "/"."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): jnp.asarray(value, "float32").sum()
        for path, value in jax.tree.leaves_with_path(state.metrics)
        if jnp.size(value) == 1
    }


def _get_persistent_info(state: Any) -> list[PyTree]:
    return [state.info.get(key) for key in _PERSISTENT_KEYS]


def build_dynamics(
    env: Any,
    scene: Scene | None,
    get_fingerprint: Callable[[], tuple] | None,
    episode_length: int = 1000,
    action_repeat: int = 1,
    trace_context: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext,
) -> tuple[PrunedDynamics, int]:
    """Return the dynamics of an environment, and their time limit in actions.

    Args:
        env: A Brax or Playground environment, which may be wrapped.
        scene: The scene for rendering, with the `dt` of one step of `env`.
        get_fingerprint: Identifies `env` across processes; see `cache_trace`.
        episode_length: Time limit in steps of `env`, unless a wrapper sets one.
        action_repeat: Steps of `env` per action, unless a wrapper sets them.
        trace_context: Entered around each call of `env`.
    """
    env, counter = _remove_training_wrappers(env)
    if counter is None:  # Brax's trainers add it, so tasks may rely on it
        env = counter = _EpisodeCounter(env, episode_length, action_repeat)
    episode_length, action_repeat = counter.episode_length, counter.action_repeat

    def reset(key: PRNGKeyArray) -> tuple[Any, PyTree[Array]]:
        with trace_context():
            state = env.reset(jax.random.key_data(key))  # tasks keep the key in their state
        return state, _get_observation(state)

    def step(state: Any, action: Array, _: PRNGKeyArray) -> tuple[Any, Outcome]:
        with trace_context():
            state = env.step(state, action)
        reward, done = jnp.asarray(state.reward, "float32"), jnp.asarray(state.done, bool)
        repeat_sums = state.info.get(_REPEAT_METRICS_KEY, {})
        metrics = {
            name: value + repeat_sums.get(name, 0) for name, value in _get_metrics(state).items()
        }
        return state, Outcome(_get_observation(state), reward, done, metrics=metrics)

    scene = scene and scene._replace(dt=float(scene.dt) * action_repeat)
    dynamics = PrunedDynamics(
        reset, step, Box(-1, 1, env.action_size), scene, get_fingerprint, _get_persistent_info
    )
    return dynamics, -(-episode_length // action_repeat)  # rounded up
