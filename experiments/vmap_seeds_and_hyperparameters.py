"""A grid of seeds and clip ranges in one compiled program, using only `jax.vmap`.

`mosopi.sweep(algo, env, seeds=2, grid={"greedy.epsilon": [0.01, 0.3]})` also logs the runs.
"""

import equinox as eqx
import jax
import jax.numpy as jnp

import mosopi_jax as mosopi


def main():
    env = mosopi.make("garnet:20x4")
    algo = mosopi.presets.ppo(env)

    def compute_final_return(epsilon, key):
        variant = eqx.tree_at(lambda algo: algo.greedy.epsilon, algo, epsilon)
        _, metrics = mosopi.train(variant, env, key, steps=20_000)
        return metrics["return_sum"][-2:].sum() / metrics["episodes"][-2:].sum()

    epsilons, keys = jnp.array([0.01, 0.3]), jax.random.split(jax.random.key(0), 2)
    train_seeds = jax.vmap(compute_final_return, in_axes=(None, 0))
    returns = jax.jit(jax.vmap(train_seeds, in_axes=(0, None)))(epsilons, keys)

    for epsilon, seed_returns in zip(epsilons, returns, strict=True):
        print(f"epsilon {epsilon:.2f}: returns {seed_returns.round(1)}")
    return returns


if __name__ == "__main__":
    main()
