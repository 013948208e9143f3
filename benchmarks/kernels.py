"""Kernel launches and compilation time of a run on an H100, measured without a GPU.

    pip install --target cuda "jax-cuda13-plugin[with-cuda]==JAX_VERSION"
    PYTHONPATH=cuda python benchmarks/kernels.py

XLA compiles one iteration for a description of the GPU, without autotuning; nothing is executed.
A loop with a data-dependent trip count is counted once. MuJoCo environments use the mjx engine,
because a host callback cannot be compiled without a device.
"""

import collections
import dataclasses
import math
import os
import re
import time
from unittest import mock

import harness

H100_SXM = {
    "name": '"NVIDIA H100 80GB HBM3"',
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    **{f"block_dim_limit_{axis}": n for axis, n in (("x", 2**31 - 1), ("y", 65535), ("z", 65535))},
    **{f"thread_dim_limit_{axis}": n for axis, n in (("x", 1024), ("y", 1024), ("z", 64))},
    **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime", "compile_time_toolkit")},
    "dnn_version": '"9.10.0"',
    "cub_version": '"3.1.2"',
}
_KERNEL = re.compile(r" (fusion|custom-call|copy|sort|cholesky|triangular-solve)\(")
_CALLEES = re.compile(r"(?:body|to_apply|calls|_computations?)=(\{[^}]*\}|%[\w.-]+)")
METRICS_ROW_COUNT = 110  # 100 at fixed steps, and one per evaluation
EPISODE_COUNT = 10


@dataclasses.dataclass
class Launches:
    """Counts for one execution of a program."""

    kernels: int = 0
    waits_in_loops: int = 0
    """Predicates that the host reads inside a loop."""


def count_launches(hlo_text, dynamic_trip_count=1):
    """Count the entry computation. Top-level dynamic loops run `dynamic_trip_count` times."""
    blocks = re.findall(r"(?ms)^(ENTRY )?%([\w.-]+) \(.*?\{$(.*?)^\}", hlo_text)
    computations = {name: body.splitlines() for _, name, body in blocks}

    def count_computation(name, loop_depth):
        total = collections.Counter()
        for line in computations[name]:
            if _KERNEL.search(line):
                total["kernels"] += 1
            elif opcode := re.search(r" (while|conditional|call|async-start)\(", line):
                is_loop = opcode[1] == "while"
                trip_count = re.search(r'known_trip_count":\{"n":"(\d+)', line)
                repeats = int(trip_count[1]) if trip_count else 1
                if is_loop and not trip_count and not loop_depth:
                    repeats = dynamic_trip_count
                callees = re.findall(r"%([\w.-]+)", " ".join(_CALLEES.findall(line)))
                counts = [count_computation(callee, loop_depth + is_loop) for callee in callees]
                costliest = max(counts, key=lambda count: count["kernels"])
                total.update({key: value * repeats for key, value in costliest.items()})
                is_dynamic = not trip_count if is_loop else opcode[1] == "conditional"
                total["waits_in_loops"] += is_dynamic and (is_loop or loop_depth > 0)
        return total

    return Launches(**count_computation(next(name for entry, name, _ in blocks if entry), 0))


def compile_for_h100(function, arguments, options, donated):
    """Return the optimised HLO of `function(*arguments)`, and XLA's CPU seconds."""
    import jax
    from jax.experimental.topologies import get_topology_desc

    fields = " ".join(f"{name}: {value}" for name, value in H100_SXM.items())
    description = (
        f'platform_name: "CUDA" device_description_str: {H100_SXM["name"]}'
        f" dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {fields} }}"
    )
    with mock.patch("jax._src.xla_bridge.canonicalize_platform", return_value="cuda"):
        topology = get_topology_desc(platform="cuda", target_config=description, topology="1x1x1")
    sharding = jax.sharding.SingleDeviceSharding(topology.devices[0])
    types = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(lambda *values: values, *arguments),
    )
    traced = jax.jit(function, donate_argnums=donated).trace(*types)
    lowered = traced.lower(lowering_platforms=("cuda",))
    start_time = time.process_time()
    compiled = lowered.compile(options | {"xla_gpu_autotune_level": 0})
    return compiled.as_text(), time.process_time() - start_time


def measure_overheads(algo, env, options):
    """Return the fractions of a default run's kernels and transfers that log and evaluate."""
    import jax

    import mosopi_jax as mosopi
    from mosopi_jax.runs import sweep
    from mosopi_jax.runs.execution import batch, evaluator

    steps = mosopi.presets.default_steps(algo)
    run_batch = batch.RunBatch([algo], [0], env, steps)
    hlo_text, _ = compile_for_h100(
        lambda *arguments: batch._train_runs(run_batch.layout, *arguments),
        (run_batch._get_shared_args(0), run_batch.algos, run_batch._carry_types),
        options,
        donated=2,
    )
    per_call, with_one_iteration = (count_launches(hlo_text, count).kernels for count in (0, 1))
    sum_count = len(jax.tree.leaves(run_batch._carry_types.metric_sums))
    kernels = {
        "training": run_batch.horizon * (with_one_iteration - per_call),
        "logging": METRICS_ROW_COUNT * (per_call + 2 * sum_count),  # each is fetched and zeroed
    }
    state = jax.eval_shape(lambda: mosopi.init(algo, env, jax.random.key(0), steps=1))
    if evaluator.select_host_env(env, EPISODE_COUNT):  # each array is copied to the host
        per_evaluation = 2 * len(jax.tree.leaves(state.select_evaluation_fields()))
    else:
        hlo_text, _ = compile_for_h100(
            lambda state: mosopi.evaluate(algo, env, state, state.key), (state,), options, ()
        )
        per_evaluation = count_launches(hlo_text, env.episode_length).kernels
    interval = sweep._get_default_eval_interval(algo, env, steps, EPISODE_COUNT)
    kernels["evaluation"] = math.ceil(steps / interval) * per_evaluation
    total = sum(kernels.values())
    return {
        f"{name}_fraction": round(kernels[name] / total, 4) for name in ("logging", "evaluation")
    }


def count_kernels(clock, preset, env_name):
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    import mosopi_jax as mosopi
    from mosopi_jax.runs.execution import compilation

    jax.devices()  # loads the CUDA plugin
    options = compilation.COMPILER_OPTIONS["gpu"]
    with mock.patch("jax.default_backend", return_value="gpu"):  # traces the learner's GPU form
        env = mosopi.make(env_name)
        env = mosopi.make(env_name, engine="mjx") if env.engine else env
        algo = mosopi.presets.PRESETS[preset](env, backend="gpu")
        state = jax.eval_shape(lambda: mosopi.init(algo, env, jax.random.key(0), steps=10**6))
        hlo_text, seconds = compile_for_h100(
            lambda state: mosopi.step(algo, env, state), (state,), options, donated=0
        )
        row = {"engine": env.engine, "options": options, "compile_cpu_seconds": round(seconds, 1)}
        return row | vars(count_launches(hlo_text)) | measure_overheads(algo, env, options)


def main():
    parser = harness.create_parser(__doc__, seeds=False)
    parser.add_argument("--preset", default="moppo")
    parser.add_argument("--env", nargs="+", default=["gymnax:Pendulum-v1", "Hopper-v5"])
    args = parser.parse_args()
    results = harness.Results("kernels")
    results.measure_missing(
        args,
        [{"preset": args.preset, "env": env_name} for env_name in args.env],
        lambda preset, env: harness.run_in_subprocess(count_kernels, preset, env),
    )
    table = [
        [
            f"`{row['preset']}`",
            f"{row['env']} on `{row['engine']}`" if row["engine"] else row["env"],
            f"{row['kernels']:,}",
            row["compile_cpu_seconds"],
            f"{row['logging_fraction'] + row['evaluation_fraction']:.1%}",
        ]
        for row in results.read()
    ]
    header = ["preset", "environment", "kernels per iteration", "compilation, CPU seconds"]
    header.append("logging and evaluation")
    harness.write_table("docs/accelerators.md", "kernels", header, table, results.read())


if __name__ == "__main__":
    main()
