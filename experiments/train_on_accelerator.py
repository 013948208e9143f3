"""Physics and learning as one XLA program, on JAX's default device.

python experiments/train_on_accelerator.py [ENV] [STEPS]
"""

import sys

import jax

import mosopi_jax as mosopi


def main(env_name="InvertedPendulum-v5", steps=None):
    env = mosopi.make(env_name, engine="mjx")
    algo = mosopi.presets.ppo(env)  # thousands of environments on a GPU or TPU
    steps = int(steps or 50 * algo.steps_per_iteration)
    train_key, eval_key = jax.random.split(jax.random.key(0))

    state, metrics = mosopi.train(algo, env, train_key, steps=steps)

    mean_return = float(mosopi.evaluate(algo, env, state, eval_key)["eval_return"])
    print(f"trained for {metrics['episodes'].sum()} episodes on {jax.default_backend()}")
    print(f"mean return: {mean_return:.0f}")
    return mean_return


if __name__ == "__main__":
    main(*sys.argv[1:])
