"""Each greedy step against a closed form or a dense computation."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import special

import mosopi_jax as mosopi
from mosopi_jax import greedy
from mosopi_jax.greedy import kronecker
from mosopi_jax.greedy.surrogate import AdvantageBatch, Pathwise, Surrogate
from mosopi_jax.models.distributions import Normal
from mosopi_jax.models.networks import MLP

S, A, GAMMA, KEY = 4, 3, 0.5, jax.random.key(0)
CONVERGED = {"epochs": 1500, "learning_rate": 0.02}


def make_problem(seed, hidden=(), features=None):
    """A softmax policy, a table of Q, and their surrogate."""
    generator = np.random.default_rng(seed)
    features = jnp.eye(S) if features is None else features
    actor = mosopi.policies.Categorical(MLP(hidden, "tanh")).build(
        features[0], (), mosopi.Discrete(A), KEY
    )
    actor = jax.tree.map(lambda x: jnp.asarray(generator.normal(size=x.shape) / 2), actor)
    critic = mosopi.critics.Q(MLP(())).build(features[0], mosopi.Discrete(A), KEY)
    critic = eqx.tree_at(
        lambda c: c.heads.weight, critic, jnp.asarray(generator.normal(size=(1, S, A)))
    )
    old = jax.vmap(actor)(features)
    q = features @ critic.heads.weight[0]
    advantages = q - (old.probs * q).sum(1, keepdims=True)
    batch = AdvantageBatch(
        features, old, jnp.tile(jnp.arange(A), (len(q), 1)), old.probs, advantages
    )
    return actor, Surrogate(batch, critic, GAMMA), np.asarray(old.probs), np.asarray(advantages)


@jax.jit
def run_greedy_step(step, actor, surrogate):
    actor = step.wrap_actor(actor, surrogate.critic)
    actor, state = step.improve(actor, step.init(actor), surrogate, KEY)
    return surrogate.policy(actor), state


parametrize_seeds = pytest.mark.parametrize("seed", range(4))


@parametrize_seeds
@pytest.mark.parametrize("safe", [False, True])
def test_distilled_mixture_equals_tabular_mixture(seed, safe):
    actor, surrogate, old, advantages = make_problem(seed)
    best = advantages.max(1)
    rate = (1 - GAMMA) * best.mean() / (4 * GAMMA * best.max()) if safe else 0.4
    new, _ = run_greedy_step(greedy.Mixture(rate=0.4, safe=safe, **CONVERGED), actor, surrogate)
    expected = (1 - rate) * old + rate * np.eye(A)[advantages.argmax(1)]
    np.testing.assert_allclose(new.probs, expected, atol=3e-3)


@parametrize_seeds
def test_entropy_step_converges_to_softmax_of_q(seed):
    actor, surrogate, _, advantages = make_problem(seed)
    soft_surrogate = dataclasses.replace(surrogate, temperature=0.7).standardise_advantages()
    new, _ = run_greedy_step(greedy.Entropy(**CONVERGED), actor, soft_surrogate)
    np.testing.assert_allclose(new.probs, special.softmax(advantages / 0.7, 1), atol=3e-3)


@parametrize_seeds
@pytest.mark.parametrize("classify", [False, True])
def test_hard_step_is_epsilon_greedy_on_q(seed, classify):
    actor, surrogate, _, advantages = make_problem(seed)
    new, _ = run_greedy_step(
        greedy.Hard(epsilon=0.3, classify=classify, **CONVERGED), actor, surrogate
    )
    np.testing.assert_allclose(new.probs, 0.1 + 0.7 * np.eye(A)[advantages.argmax(1)], atol=1e-6)


@parametrize_seeds
def test_kl_penalty_reaches_stationary_point_and_adapts_weight(seed):
    actor, surrogate, old, advantages = make_problem(seed)
    for kl, factor in [(1e-4, 2), (10.0, 0.5)]:
        new, state = run_greedy_step(
            greedy.KLPenalty(kl=kl, weight=3.0, **CONVERGED), actor, surrogate
        )
        assert greedy.KLPenalty(weight=3.0).get_state_metrics(state) == {"kl_weight": 3 * factor}
    multipliers = advantages + 3.0 * old / new.probs  # Lagrange: the same for all actions
    assert np.ptp(multipliers, axis=1).max() < 0.05


@parametrize_seeds
def test_clip_objective_equals_ppo_minimum(seed):
    _, surrogate, old, advantages = make_problem(seed)
    new = make_problem(seed + 10)[1].old
    ratios = new.probs / old
    gains = np.minimum(ratios * advantages, np.clip(ratios, 0.8, 1.2) * advantages)
    actual = greedy.Clip(epsilon=0.2).objective(surrogate, new)
    assert actual == pytest.approx((old * gains).sum(1).mean(), abs=1e-5)


@parametrize_seeds
def test_gradient_step_moves_logits_with_sign_of_advantage(seed):
    actor, surrogate, _, advantages = make_problem(seed)
    step = greedy.Gradient(learning_rate=0.01)
    new, _ = step.improve(actor, step.init(actor), surrogate, KEY)
    moves = new.logits.weight - actor.logits.weight
    np.testing.assert_allclose(moves, 0.01 * np.sign(advantages), rtol=0.01)


def compute_dense_fisher(actor, surrogate):
    weights, unravel = ravel_pytree(actor)
    scores = jax.jacobian(lambda w: surrogate.policy(unravel(w)).log_probs)(weights)
    return np.einsum("sa,sai,saj->ij", surrogate.old.probs, scores, scores) / len(scores)


@parametrize_seeds
def test_conjugate_gradient_matches_dense_natural_gradient(seed):
    actor, surrogate, _, _ = make_problem(seed, hidden=(3,))
    step = greedy.TrustRegion(damping=0.1, iterations=100)
    _, gradient = surrogate.compute_gain_and_gradient(actor)
    fisher = compute_dense_fisher(actor, surrogate)
    expected = np.linalg.solve(fisher + 0.1 * np.eye(len(fisher)), ravel_pytree(gradient)[0])
    direction = jax.jit(type(step).compute_natural_gradient)(step, actor, surrogate, gradient)
    np.testing.assert_allclose(ravel_pytree(direction)[0], expected, atol=1e-4)


@parametrize_seeds
@pytest.mark.parametrize("kl", [1e-3, 0.05, 1.0])
@pytest.mark.parametrize("cls", [greedy.TrustRegion, greedy.Kronecker])
def test_accepted_step_gains_within_kl_bound(cls, kl, seed):
    actor, surrogate, old, advantages = make_problem(seed, hidden=(3,))
    new, _ = run_greedy_step(cls(kl=kl), actor, surrogate)
    assert (new.probs * advantages).sum() > 0
    assert kl / 20 < special.rel_entr(old, new.probs).sum(1).mean() <= kl * 1.001


@pytest.mark.parametrize("cls", [greedy.TrustRegion, greedy.Kronecker])
def test_policy_is_unchanged_when_advantages_are_zero(cls):
    actor, surrogate, old, _ = make_problem(0, hidden=(3,))
    flat = surrogate.with_batch(dataclasses.replace(surrogate.batch, advantages=jnp.zeros((S, A))))
    np.testing.assert_allclose(run_greedy_step(cls(), actor, flat)[0].probs, old, atol=1e-6)


def test_kronecker_factors_equal_dense_fisher_for_one_layer_and_input():
    one_input = jnp.tile(jnp.array([0.5, -1.0, 0.2, 0.8]), (100_000, 1))
    actor, surrogate, _, _ = make_problem(0, features=one_input)
    [block] = jax.jit(kronecker.compute_factors)(actor, surrogate, KEY)
    product = np.kron(block.inputs, block.outputs)
    fisher = compute_dense_fisher(*make_problem(0, features=one_input[:1])[:2])
    np.testing.assert_allclose(product, fisher, atol=3e-3)

    gradient = actor.logits  # any arrays of the right shapes
    solved = greedy.Kronecker(damping=0.2).precondition(gradient, block)
    expected = np.linalg.solve(product + 0.2 * np.eye(len(product)), ravel_pytree(gradient)[0])
    np.testing.assert_allclose(ravel_pytree(solved)[0], expected, rtol=2e-3, atol=2e-3)


class QuadraticCritic(eqx.Module):
    """Q(s, a) = -(a - 0.3)^2."""

    def compute_q_values(self, features, actions):
        return -((actions - 0.3) ** 2).sum(-1)


@pytest.mark.parametrize("cls", [Surrogate, Pathwise])
def test_sampled_and_pathwise_gains_equal_change_in_expected_q(cls):
    n = 50_000
    old, new = (
        Normal(jnp.full((n, 1), mean), jnp.log(jnp.full((n, 1), scale)))
        for mean, scale in [(0.0, 0.2), (0.1, 0.15)]
    )
    actions, weights = jax.vmap(lambda policy, key: policy.quadrature(key, 2))(
        old, jax.random.split(KEY, n)
    )
    advantages = QuadraticCritic().compute_q_values(None, actions) + 0.3**2 + 0.2**2
    surrogate = cls(
        AdvantageBatch(jnp.zeros(n), old, actions, weights, advantages), QuadraticCritic(), GAMMA
    )
    assert surrogate.gain(new) == pytest.approx(0.3**2 + 0.2**2 - 0.2**2 - 0.15**2, rel=0.03)
