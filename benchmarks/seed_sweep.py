"""A cold-start sweep of PPO over 16 seeds on gymnax's CartPole, against rejax at equal sizes.

Both libraries get one JAX device per core, and evaluate their final policies on 128 episodes.
`--seeds` is the number of sweeps.
"""

import importlib.util
import os

import harness

RUN_COUNT, STEP_COUNT, EPISODE_COUNT = 16, 200_000, 128


def run_mosopi_sweep(clock, seed):
    import mosopi_jax as mosopi

    env = mosopi.make("gymnax:CartPole-v1")
    result = mosopi.sweep(
        mosopi.presets.ppo(env),
        env,
        steps=STEP_COUNT,
        seed=harness.FIRST_SEED + RUN_COUNT * (seed - harness.FIRST_SEED),  # disjoint sweeps
        seeds=RUN_COUNT,
        eval_every=STEP_COUNT,
        eval_episodes=EPISODE_COUNT,
        progress=False,
    )
    returns = [round(run.eval_return) for run in result.runs]
    return {"seconds": round(clock(), 1), "returns": returns}


def run_rejax_sweep(clock, seed):
    import jax
    from gymnax.environments.environment import Environment
    from rejax import PPO

    def step_with_done_flag(*arguments, step=Environment.step):
        """rejax expects `done` where gymnax returns `terminated` and `truncated`."""
        *outputs, terminated, truncated, info = step(*arguments)
        return *outputs, terminated | truncated, info

    Environment.step = step_with_done_flag
    algo = PPO.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "tanh"},
        total_timesteps=STEP_COUNT,
        eval_freq=STEP_COUNT,
        skip_initial_evaluation=True,
        num_envs=32,
        num_steps=64,
        num_epochs=10,
        num_minibatches=8,
        learning_rate=5e-4,
        ent_coef=0.0,
        normalize_observations=True,
        normalize_rewards=True,
    )
    device_count = jax.device_count()
    keys = jax.random.split(jax.random.key(seed), (device_count, RUN_COUNT // device_count))
    returns = jax.pmap(jax.vmap(lambda key: algo.train(key)[1][1].mean()))(keys).ravel().tolist()
    return {"seconds": round(clock(), 1), "returns": list(map(round, returns))}


SWEEPS = {"mosopi-jax": run_mosopi_sweep, "rejax": run_rejax_sweep}


def main():
    args = harness.create_parser(__doc__).parse_args()
    if not (args.report or importlib.util.find_spec("rejax")):
        raise SystemExit("rejax needs `pip install -r benchmarks/requirements.txt`")
    device_count = max(count for count in (1, 2, 4, 8, 16) if count <= harness.count_cores())
    os.environ["JAX_NUM_CPU_DEVICES"] = str(device_count)
    results = harness.Results("seed_sweep")
    results.measure_missing(
        args,
        [{"name": name} for name in SWEEPS],
        lambda name, seed: harness.run_in_subprocess(SWEEPS[name], seed),
    )
    table = [
        [
            name,
            harness.format_column(rows, "seconds"),
            harness.format_median([value for row in rows for value in row["returns"]]),
            len(rows),
        ]
        for (name,), rows in harness.group_rows(results.read(), "name").items()
    ]
    header = ["library", "seconds", "final return", "sweeps"]
    harness.write_table("docs/speed.md", "seed_sweep", header, table, results.read())


if __name__ == "__main__":
    main()
