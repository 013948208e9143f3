"""Presets and third-party baselines behind one interface.

A trainer is a generator of (environment steps so far, function that returns the current policy).
Its first item follows its first update.
"""

import importlib.util

_STEPS_PER_YIELD = 256
_PPO_OPTIONS = {"n_steps": 64, "batch_size": 256, "n_epochs": 10, "learning_rate": 5e-4}
# Tuned for wall-clock time, where the defaults favour sample efficiency: one update per two steps.
_SAC_OPTIONS = {"gradient_steps": 4, "learning_starts": 4096, "learning_rate": 1e-3}
_CROSSQ_OPTIONS = _SAC_OPTIONS | {"policy_kwargs": {"net_arch": [256, 256]}}

# name: package, class, number of environments, constructor arguments
BASELINES = {
    "SBX PPO": ("sbx", "PPO", 32, _PPO_OPTIONS),
    "SBX SAC": ("sbx", "SAC", 8, _SAC_OPTIONS),
    "SBX CrossQ": ("sbx", "CrossQ", 8, _CROSSQ_OPTIONS),
    "SB3 PPO": ("stable_baselines3", "PPO", 32, _PPO_OPTIONS),
    "SB3 SAC": ("stable_baselines3", "SAC", 8, _SAC_OPTIONS),
    "SBX SAC, defaults": ("sbx", "SAC", 1, {}),
}


def check_installed(names):
    """Exit before anything is measured if a baseline among `names` is not installed."""
    for name in names:
        if name in BASELINES and not importlib.util.find_spec(BASELINES[name][0]):
            raise SystemExit(f"{name} needs `pip install -r benchmarks/requirements.txt`")


def format_name(name):
    return name if name in BASELINES else f"`{name}`"


def create_trainer(name, env_name, seed, **options):
    return (train_baseline if name in BASELINES else train_preset)(name, env_name, seed, **options)


def train_preset(
    preset, env_name, seed, engine=None, overrides=None, horizon=None, run_count=1, finite=False
):
    """Run the programs of `mosopi train`, diagnostics included; if `finite`, to the horizon."""
    import mosopi_jax as mosopi
    from mosopi_jax.cli.jax_setup import enable_compilation_cache
    from mosopi_jax.numerics.trees import index_tree
    from mosopi_jax.runs.execution.batch import RunBatch

    enable_compilation_cache()
    env = mosopi.make(env_name, engine=engine)
    algo = mosopi.configure(mosopi.presets.PRESETS[preset](env), overrides or {})
    horizon = horizon or mosopi.presets.default_steps(algo)
    batch = RunBatch([algo] * run_count, range(seed, seed + run_count), env, horizon)
    batch.init_state()
    while not (finite and batch.iteration >= batch.horizon):
        batch.train_until(batch.iteration + algo.iterations(_STEPS_PER_YIELD))
        steps = batch.iteration * algo.steps_per_iteration
        if steps > algo.source.get_warmup_steps():
            yield steps, lambda: index_tree(batch.get_policies(), 0)


def train_baseline(name, env_name, seed):
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    package, class_name, env_count, options = BASELINES[name]
    env = make_vec_env(env_name.removeprefix("gymnasium:"), env_count, seed=seed)
    is_normalised = class_name == "PPO"
    env = VecNormalize(env) if is_normalised else env
    model_class = getattr(importlib.import_module(package), class_name)
    model = model_class("MlpPolicy", env, seed=seed, **options)

    def select_action(observation):
        features = env.normalize_obs(observation) if is_normalised else observation
        return model.predict(features, deterministic=True)[0]

    while True:
        model.learn(_STEPS_PER_YIELD, reset_num_timesteps=False)
        if model.num_timesteps > options.get("learning_starts", 0):
            yield model.num_timesteps, lambda: select_action


def measure_throughput(clock, trainer, duration):
    """Time the first item of `trainer` as its start-up, and then `duration` seconds of training."""
    next(trainer)
    startup_seconds = clock()
    first_steps, _ = next(trainer)
    start_time = clock()
    for steps, _ in trainer:
        if (elapsed := clock() - start_time) > duration:
            return {
                "steps_per_second": round((steps - first_steps) / elapsed),
                "startup_seconds": round(startup_seconds, 1),
            }
    raise RuntimeError(f"training ended before duration={duration} seconds had elapsed")
