"""Jobs of accelerator.py: time to a target return against Brax's PPO and SAC, with compilation.

Each trainer stores snapshots of its policy. After training, one evaluator runs all of them on the
same episodes.
"""

import contextlib
import math

import brax_baselines
import harness
import trainers
from harness import select_size

BASELINES = {"Brax PPO": "ppo", "Brax SAC": "sac"}
EPISODE_COUNT = 32
SNAPSHOT_INTERVAL_SECONDS = 1
# The higher of Brax's two final returns, as published in results/ of cvoelcker/reppo.
PUBLISHED_RETURNS = {
    "playground:CheetahRun": 905.2,
    "playground:WalkerWalk": 974.0,
    "playground:HumanoidWalk": 892.7,
}


class PolicySnapshots(contextlib.ExitStack):
    """Rows of (seconds, steps, policy) on the host. The first acquires the timing lock."""

    def __init__(self, clock):
        super().__init__()
        self.clock, self.rows = clock, []

    def add(self, steps, get_policy, is_last=False):
        import jax

        now = self.clock()
        if not self.rows:
            self.enter_context(self.clock.acquire_timing_lock())
        if is_last or not self.rows or now > self.rows[-1][0] + SNAPSHOT_INTERVAL_SECONDS:
            with self.clock.pause():
                self.rows.append((round(now, 1), steps, jax.device_get(get_policy())))

    def compute_curve(self, env_name, wrap_policies=lambda env, policies: policies):
        """Return [seconds, steps, mean return] for each snapshot."""
        import jax
        import numpy as np

        import mosopi_jax as mosopi
        from mosopi_jax.runs.execution.compilation import trace_function
        from mosopi_jax.training.scoring import evaluate_policy

        episode_length = select_size(None, 10)
        env = mosopi.make(env_name, engine=select_engine(env_name), episode_length=episode_length)
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *(row[2] for row in self.rows))
        policies = wrap_policies(env, stacked)

        def compute_mean_return(policy):
            result = evaluate_policy(policy, env, jax.random.key(0), EPISODE_COUNT)
            return jax.numpy.nan_to_num(result.compute_mean(result.episode_return))

        executable = trace_function(jax.vmap(compute_mean_return), (), policies).lower().compile()
        pairs = zip(self.rows, executable(policies).tolist(), strict=True)
        return [[seconds, steps, round(value, 1)] for (seconds, steps, _), value in pairs]


def select_engine(env_name):
    return "warp" if env_name.startswith("playground:") else None


def train_preset(clock, env_name, preset, seed, timeout):
    trainer = trainers.train_preset(
        preset,
        env_name,
        seed,
        engine=select_engine(env_name),
        overrides=select_size({}, {"num_envs": 2, "source.warmup": 0}),
        horizon=select_size(None, 512),
        finite=True,
    )
    with PolicySnapshots(clock) as snapshots:
        for steps, get_policy in trainer:
            snapshots.add(steps, get_policy)
            if timed_out := clock() > timeout:
                break
        snapshots.add(steps, get_policy, is_last=True)
        return {"curve": snapshots.compute_curve(env_name), "timed_out": timed_out}


def _get_callback_overrides(env_name, algorithm):
    """Call back as often as the published schedule allows without changing the training."""
    config = brax_baselines.get_published_config(env_name, algorithm)
    if algorithm == "sac":
        return {"num_evals": config["num_timesteps"] // (256 * config["num_envs"])}
    if reset_count := config.get("num_resets_per_eval"):  # keep the total number of resets
        return {"num_evals": (config["num_evals"] - 1) * reset_count + 1, "num_resets_per_eval": 1}
    steps_per_batch = config["batch_size"] * config["unroll_length"] * config["num_minibatches"]
    return {"num_evals": math.ceil(config["num_timesteps"] / (3 * steps_per_batch)) + 1}


def train_baseline(clock, env_name, name, seed, timeout):
    algorithm, latest_snapshot = BASELINES[name], []

    def record_weights(steps, weights):
        latest_snapshot[:] = steps, lambda: weights
        snapshots.add(*latest_snapshot)
        return clock() > timeout

    def wrap_policies(env, weights):
        return brax_baselines.build_policy(env_name, algorithm, env, weights)

    overrides = select_size(
        _get_callback_overrides(env_name, algorithm), brax_baselines.SMOKE_TEST_OVERRIDES[algorithm]
    )
    with PolicySnapshots(clock) as snapshots:
        timed_out = brax_baselines.train_agent(env_name, algorithm, seed, overrides, record_weights)
        snapshots.add(*latest_snapshot, is_last=True)
        return {"curve": snapshots.compute_curve(env_name, wrap_policies), "timed_out": timed_out}


def compute_target_return(env_name, rows):
    """Return 90% of the best final return of a baseline; after a timeout, published ones count."""
    baseline_rows = [row for row in rows if row["name"] in BASELINES]
    returns = [row["curve"][-1][2] for row in baseline_rows]
    if len({row["name"] for row in baseline_rows if not row["timed_out"]}) < len(BASELINES):
        returns.append(PUBLISHED_RETURNS.get(env_name, -math.inf))
    return 0.9 * max(returns)


def print_report(rows):
    table = []
    for (env_name,), env_rows in harness.group_rows(rows, "env").items():
        target_return = compute_target_return(env_name, env_rows)
        for row in env_rows:
            curve = row["curve"]
            end_time, steps, final_return = curve[-1]
            times = (seconds for seconds, _, value in curve if value >= target_return)
            labels = [env_name, f"{target_return:.0f}", row["name"], row["seed"], row["cache"]]
            ending = f"{final_return:,} at {end_time} s, {steps:,} steps"
            ending += ", timed out" * row["timed_out"]
            table.append([*labels, curve[0][0], next(times, f">{end_time}"), ending])
    header = ["environment", "target return", "trainer", "seed", "cache"]
    header += ["first update, s", "time to target, s", "final return"]
    print(harness.format_table(header, table), harness.format_caption(rows), sep="\n\n")
