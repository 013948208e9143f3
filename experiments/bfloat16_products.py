"""Final returns with bfloat16 matrix products, a TPU's default, against float32 ones.

A CPU ignores `--precision default`, so this script emulates it: every dense layer rounds its
operands in the forward and backward passes, and accumulates in float32.
"""

import equinox as eqx
import jax
import trials
from trials import Trial

from mosopi_jax.models.layers import Dense

CASES = [
    ("Reacher-v5", "moppo", 30_000),
    ("HalfCheetah-v5", "mosopi", 30_000),
    ("Hopper-v5", "ppo", 400_000),
]
PRECISIONS = {"float32": "highest", "bfloat16": "default"}
TRIAL_PAIRS = [
    [Trial(*case, {"precision": name}, evaluation_count=3) for name in PRECISIONS.values()]
    for case in CASES
]


def round_to_bfloat16(x):
    return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)


def round_value(x):
    return x + jax.lax.stop_gradient(round_to_bfloat16(x) - x)


@jax.custom_gradient
def round_gradient(x):
    return x, round_to_bfloat16


def emulate_bfloat16_products():
    apply_layer = Dense.__call__

    def apply_rounded_layer(layer, *inputs):
        if jax.config.jax_default_matmul_precision != "default":
            return apply_layer(layer, *inputs)
        rounded = eqx.tree_at(lambda dense: dense.weight, layer, round_value(layer.weight))
        return round_gradient(apply_layer(rounded, *map(round_value, inputs)))

    Dense.__call__ = apply_rounded_layer
    layer, ones = Dense(2, 2, jax.random.key(0)), jax.numpy.ones(2)
    with jax.default_matmul_precision("default"):
        assert (layer(ones + 2**-10) == layer(ones)).all(), "the inputs were not rounded"


def main():
    args = trials.parse_arguments(__doc__)
    all_trials = [trial for pair in TRIAL_PAIRS for trial in pair]
    if not args.report:
        emulate_bfloat16_products()
        trials.run_trials(all_trials, args)
    table = [
        [
            env_name,
            f"`{preset}`",
            f"{steps:,}",
            *(trial.format_final_returns(",.1f") for trial in pair),
            trials.format_seed_count(pair),
        ]
        for (env_name, preset, steps), pair in zip(CASES, TRIAL_PAIRS, strict=True)
    ]
    header = ["environment", "preset", "steps", *PRECISIONS, "seeds"]
    trials.write_table("docs/accelerators.md", "bfloat16", header, table, all_trials)


if __name__ == "__main__":
    main()
