"""Collection and learning time per iteration, and the learner's rate of matrix multiplication."""

import math
import statistics
import time

import harness

ITERATION_COUNT = 10
MATRIX_SIZE = 2048
COLUMNS = {
    "collect_ms": "collection, ms",
    "learn_ms": "learning, ms",
    "learner_gflops": "learner, GFLOP/s",
    "machine_gflops": "one large matmul, GFLOP/s",
}


def count_matmul_flops(jaxpr):
    from jax.extend.core import jaxprs_in_params

    flop_count = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (contracted_axes, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted_axes)
            flop_count += 2 * depth * equation.outvars[0].aval.size
        body_flop_count = sum(map(count_matmul_flops, jaxprs_in_params(equation.params)))
        flop_count += body_flop_count * equation.params.get("length", 1)
    return flop_count


def time_function(function, *arguments):
    """Return the lower median of the seconds of four calls."""
    import jax

    def time_call():
        start_time = time.monotonic()
        jax.block_until_ready(function(*arguments))
        return time.monotonic() - start_time

    return statistics.median_low(time_call() for _ in range(4))


def profile_iteration(clock, preset, env_name, seed):
    import jax

    import mosopi_jax as mosopi
    from mosopi_jax.numerics.tracing import eliminate_dead_code

    env, key = mosopi.make(env_name), jax.random.key(seed)
    algo = mosopi.presets.PRESETS[preset](env)
    algo = mosopi.configure(algo, {"source.capacity": 4096, "source.warmup": 4096})
    steps = ITERATION_COUNT * algo.steps_per_iteration
    train = jax.jit(lambda state: mosopi.train(algo, env, key, steps, state)[0])
    warmup_state = mosopi.init(algo, env, key, steps=10**6)  # its iterations only collect
    learning_state = train(train(warmup_state))
    collect_seconds = time_function(train, warmup_state) / ITERATION_COUNT
    learn_seconds = time_function(train, learning_state) / ITERATION_COUNT - collect_seconds

    jaxpr = mosopi.step.trace(algo, env, learning_state).jaxpr.jaxpr
    flop_count = count_matmul_flops(eliminate_dead_code(jaxpr)[0])
    matrix = jax.random.normal(key, (MATRIX_SIZE, MATRIX_SIZE))
    matmul_seconds = time_function(jax.jit(jax.numpy.dot), matrix, matrix)
    return {
        "collect_ms": round(1e3 * collect_seconds, 1),
        "learn_ms": round(1e3 * learn_seconds, 1),
        "learner_gflops": round(flop_count / learn_seconds / 1e9),
        "machine_gflops": round(2 * MATRIX_SIZE**3 / matmul_seconds / 1e9),
    }


def main():
    parser = harness.create_parser(__doc__)
    parser.add_argument("--preset", default="mosopi", help="a preset with a replay buffer")
    parser.add_argument("--env", default="Hopper-v5")
    args = parser.parse_args()
    results = harness.Results("learner")
    results.measure_missing(
        args,
        [{"preset": args.preset, "env": args.env}],
        lambda preset, env, seed: harness.run_in_subprocess(profile_iteration, preset, env, seed),
    )
    table = [
        [f"`{preset}`", env_name, *(harness.format_column(rows, key) for key in COLUMNS), len(rows)]
        for (preset, env_name), rows in harness.group_rows(results.read(), "preset", "env").items()
    ]
    header = ["preset", "environment", *COLUMNS.values(), "seeds"]
    harness.write_table("docs/speed.md", "learner", header, table, results.read())


if __name__ == "__main__":
    main()
