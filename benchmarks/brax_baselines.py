"""Brax's PPO and SAC, with the hyperparameters that their authors publish."""

import contextlib
import functools
import importlib
import types
import typing

from harness import select_size

# From Brax's training notebook. It has no SAC for Ant, which uses Playground's for CheetahRun.
_ANT_PPO_CONFIG = {
    "num_timesteps": 50_000_000,
    "reward_scaling": 10,
    "episode_length": 1000,
    "normalize_observations": True,
    "unroll_length": 5,
    "num_minibatches": 32,
    "num_updates_per_batch": 4,
    "discounting": 0.97,
    "learning_rate": 3e-4,
    "entropy_cost": 1e-2,
    "num_envs": 4096,
    "batch_size": 2048,
}
_SMOKE_TEST_SIZES = {
    "num_timesteps": 64,
    "num_envs": 4,
    "batch_size": 4,
    "episode_length": 10,
    "num_evals": 3,
}
SMOKE_TEST_OVERRIDES = {
    "ppo": _SMOKE_TEST_SIZES | {"num_minibatches": 1, "num_resets_per_eval": 0},
    "sac": _SMOKE_TEST_SIZES | {"min_replay_size": 8, "max_replay_size": 64},
}


class _StopTrainingError(Exception):
    pass


def get_published_config(env_name, algorithm):
    from mosopi_jax.envs.adapters import playground  # noqa: F401  (silences Playground's import)

    # isort: split
    from mujoco_playground import locomotion
    from mujoco_playground.config import dm_control_suite_params, locomotion_params

    suite, name, *_ = env_name.split(":")
    if (suite, algorithm) == ("brax", "ppo"):
        return dict(_ANT_PPO_CONFIG)
    name = name if suite == "playground" else "CheetahRun"
    module = locomotion_params if name in locomotion.ALL_ENVS else dm_control_suite_params
    return getattr(module, f"brax_{algorithm}_config")(name).to_dict()


def _build_env_arguments(env_name):
    import numpy as np

    from mosopi_jax.envs.physics.model import disable_mujoco_logging

    disable_mujoco_logging()
    suite, name, *backend = env_name.split(":")
    if suite == "brax":
        from brax import envs

        env = envs.get_environment(name, backend=backend[0])
        env.sys = env.sys.replace(mj_model=None)  # Brax's validation fails on current MuJoCo
        return {"environment": env}
    from mujoco_playground import registry, wrapper

    from mosopi_jax.envs.adapters import playground_robots

    if playground_robots.list_robots(name):
        playground_robots.provide_robots(name)
    env = registry.load(name, config_overrides=select_size({}, {"naconmax": 1000}))  # on Warp
    # MJX passes these bitmasks as int32 operands, which overflows for a Python int from 2^31 up.
    # A NumPy integer is truncated instead, and Warp reads the complete value from a static copy.
    masks = ("sensor_plain_types", "sensor_maybe_plain_types", "sensor_delayed_types")
    fields = {f"_impl.{mask}": np.int64(getattr(env.mjx_model._impl, mask)) for mask in masks}
    fields["opt._impl.warn_overflow"] = 0  # else every world prints at the solver's iteration limit
    env._mjx_model = env.mjx_model.tree_replace(fields)
    return {"environment": env, "wrap_env_fn": wrapper.wrap_for_brax_training}


def _device_put_replicated(tree, devices):
    """Replace `jax.device_put_replicated`, which Brax 0.14 calls and JAX has removed."""
    import jax

    # PPO compiles twice unless the axis has the name of its `pmap` axis.
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ("i",)), jax.P("i"))
    return jax.tree.map(
        lambda x: jax.device_put(jax.numpy.stack([x] * len(devices)), sharding), tree
    )


def _import_networks(algorithm):
    return importlib.import_module(f"brax.training.agents.{algorithm}.networks")


def _get_network_factory(env_name, algorithm):
    factory = getattr(_import_networks(algorithm), f"make_{algorithm}_networks")
    options = get_published_config(env_name, algorithm).get("network_factory", {})
    return functools.partial(factory, **options)


def train_agent(env_name, algorithm, seed, overrides, callback):
    """Train, calling `callback(steps, weights)` in place of each of Brax's evaluations.

    Returns:
        Whether `callback` stopped the training, which it does by returning True.
    """
    import jax
    from brax.training import acting

    config = get_published_config(env_name, algorithm) | overrides
    config["network_factory"] = _get_network_factory(env_name, algorithm)
    if algorithm == "sac":
        del config["num_resets_per_eval"]  # Playground lists it, but only PPO accepts it
    jax.device_put_replicated = _device_put_replicated
    # The physics has full precision, as in mosopi-jax; the networks keep Brax's default.
    env_arguments = _build_env_arguments(env_name)
    env = env_arguments["environment"]
    env.step = jax.default_matmul_precision("highest")(env.step)
    # This evaluator returns the weights in place of metrics, so `progress_fn` receives them.
    evaluator = types.SimpleNamespace(run_evaluation=lambda params, *_, **__: params[:2])
    acting.Evaluator = lambda *_, **__: evaluator

    def report_progress(steps, weights):
        if steps and callback(int(steps), weights):
            raise _StopTrainingError

    with contextlib.suppress(_StopTrainingError):
        agent = importlib.import_module(f"brax.training.agents.{algorithm}.train")
        agent.train(**env_arguments, **config, seed=seed, progress_fn=report_progress)
        return False
    return True


def build_policy(env_name, algorithm, env, weights):
    """Return the deterministic policy, with the interface that `evaluate_policy` uses."""
    import jax
    from brax.training.acme.running_statistics import normalize

    observation_size = jax.tree.map(lambda space: space.shape[0], env.observation_space)
    networks = _get_network_factory(env_name, algorithm)(
        observation_size, *env.action_space.shape, preprocess_observations_fn=normalize
    )
    make_policy = _import_networks(algorithm).make_inference_fn(networks)

    class Policy(typing.NamedTuple):
        weights: tuple

        action_space = env.action_space

        def get_normalised_action(self, observation, states, critic_memory):
            return make_policy(self.weights, deterministic=True)(observation, None)[0], states

    return Policy(weights)
