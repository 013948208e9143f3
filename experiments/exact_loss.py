"""The loss of exact MoSoPI against m and the mixture rate, with and without error.

`python experiments/exact_loss.py` plots docs/figures/exact_loss.png and prints its values.
"""

import math
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from jaxtyping import Array, PRNGKeyArray, Scalar

from mosopi_jax import exact
from mosopi_jax.exact import bounds

GAMMA, EVALUATION_ERROR, MDP_COUNT = 0.9, 0.3, 20
EXACT_ITERATIONS, BURN_IN, NOISY_ITERATIONS = 20, 200, 250
M_VALUES = (1, 2, 4, 8, 32, math.inf)
MIXTURE_RATES = (0.03, 0.1, 0.3, 1.0)
FIGURE_PATH = Path(__file__).parents[1] / "docs/figures/exact_loss.png"


@jax.jit
def compute_exact_loss(mdp: exact.Table, rate: float, m: float) -> tuple[Scalar, Array]:
    """Return the final distance to the optimal values, and statement 7's bound on it."""
    values = exact.run(exact.MoSoPI(exact.Mixture(rate), m, GAMMA), mdp, EXACT_ITERATIONS).values
    distance = (exact.optimal_values(mdp, GAMMA) - values).max(-1)
    return distance[-1], bounds.mixture_distance(distance[0], rate, GAMMA, EXACT_ITERATIONS)


@jax.jit
def compute_noisy_loss(
    mdp: exact.Table, rate: float, m: float, key: PRNGKeyArray
) -> tuple[Scalar, Array]:
    """Return the maximum loss of the policies after `BURN_IN`, and statement 3's bound on it.

    Partial evaluation and softness count as errors in that bound, so both errors are measured.
    """
    algo = exact.MoSoPI(exact.Mixture(rate), m, GAMMA, EVALUATION_ERROR)
    history = exact.run(algo, mdp, NOISY_ITERATIONS, key)
    policies, values = history.policy[BURN_IN:], history.values[BURN_IN:]
    true_values = jax.vmap(exact.evaluate, (None, 0, None))(mdp, policies, GAMMA)
    q = jax.vmap(exact.lookahead, (None, 0, None))(mdp, values[:-1], GAMMA)
    greedy_error = (q.max(-1) - (policies[1:] * q).sum(-1)).max()
    bound = bounds.limit_loss(abs(values - true_values).max(), greedy_error, GAMMA)
    return (exact.optimal_values(mdp, GAMMA) - true_values).max(), bound


def compute_losses() -> np.ndarray:
    """Return an array with axes (MDP, mixture rate, m, exact or noisy, loss or bound)."""
    results = np.empty((MDP_COUNT, len(MIXTURE_RATES), len(M_VALUES), 2, 2))
    for seed in range(MDP_COUNT):
        mdp, key = exact.garnet(50, 5, seed=seed), jax.random.key(seed)
        for i, j in np.ndindex(len(MIXTURE_RATES), len(M_VALUES)):
            arguments = mdp, MIXTURE_RATES[i], float(M_VALUES[j])
            results[seed, i, j] = (
                compute_exact_loss(*arguments),
                compute_noisy_loss(*arguments, key),
            )
    return results


def plot_losses(means: np.ndarray) -> None:
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
    titles = (
        (f"No error, after {EXACT_ITERATIONS} iterations", r"$\|v^* - v_k\|$"),
        (
            f"Error {EVALUATION_ERROR}, worst of iterations {BURN_IN} to {NOISY_ITERATIONS}",
            r"$\|v^* - v_{\pi_k}\|$",
        ),
    )
    ticks = [r"$\infty$" if m == math.inf else str(m) for m in M_VALUES]
    for index, (panel, (title, label)) in enumerate(zip(panels, titles, strict=True)):
        for row, rate in enumerate(MIXTURE_RATES):
            loss, bound = means[row, :, index].T
            # The hard step reaches the optimum exactly, which a log scale cannot show.
            panel.plot(ticks, loss.clip(1e-4), f"C{row}o-", label=f"rate {rate:g}")
            panel.plot(ticks, bound, f"C{row}--", linewidth=1)
        panel.plot([], [], "k--", linewidth=1, label="bound")
        panel.set(title=title, xlabel="m", ylabel=label, yscale="log")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks([1e-4, 1e-3, 1e-2, 0.1, 1], ["≤ 0.0001", "0.001", "0.01", "0.1", "1"])
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(FIGURE_PATH, dpi=90)


def main() -> None:
    with jax.enable_x64():
        results = compute_losses()
    means = results.mean(0)
    for index, name in enumerate(("without error", "with error")):
        loss, bound = np.moveaxis(results[..., index, :], -1, 0)
        print(f"{name}: the maximum loss / bound is {(loss / bound).max():.3f}; m = {M_VALUES}")
        for rate, row in zip(MIXTURE_RATES, means[:, :, index, 0], strict=True):
            print(f"  rate {rate:<4}", *(f"{x:9.2g}" for x in row))
    plot_losses(means)


if __name__ == "__main__":
    main()
