"""The forms that the learner takes on an accelerator, traced and run on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.extend.core import jaxprs_in_params
from probes import DelayedRewardEnv, TargetTrackingEnv, assert_trees_close, make_small_algorithm

import mosopi_jax as mosopi
from mosopi_jax.numerics.conjugate_gradient import solve_conjugate_gradient
from mosopi_jax.training.loop import run_iteration

KEY = jax.random.key(0)


def iterate_equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from iterate_equations(inner)


def trace_step(algo, env):
    state = jax.eval_shape(lambda: mosopi.init(algo, env, KEY, steps=10**6))
    return run_iteration.trace(algo, env, state).jaxpr.jaxpr


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("moppo", {}),
        pytest.param("ppo", {"greedy": "trust_region", "evaluation.m": 2}, marks=pytest.mark.slow),
        pytest.param("moppo", {"greedy": "kl_penalty"}, marks=pytest.mark.slow),
    ],
)
def test_accelerator_form_trains_as_the_cpu_form(
    preset, overrides, trace_for_accelerator, double_precision
):
    algo = mosopi.configure(make_small_algorithm(preset, TargetTrackingEnv()), overrides)
    expected = mosopi.train(algo, TargetTrackingEnv(), KEY, steps=192)
    cpu_program = str(trace_step(algo, TargetTrackingEnv()))
    trace_for_accelerator()
    assert str(trace_step(algo, TargetTrackingEnv())) != cpu_program
    assert_trees_close(mosopi.train(algo, TargetTrackingEnv(), KEY, steps=192), expected, 1e-6)


def test_learner_has_no_data_dependent_control_flow_on_an_accelerator(trace_for_accelerator):
    def list_control_flow(preset):
        jaxpr = trace_step(preset(DelayedRewardEnv(discrete=True)), DelayedRewardEnv(discrete=True))
        [warmup_branch] = [equation for equation in jaxpr.eqns if equation.primitive.name == "cond"]
        learner = warmup_branch.params["branches"][0].jaxpr
        names = [equation.primitive.name for equation in iterate_equations(learner)]
        assert "dot_general" in names
        return [name for name in names if name in ("cond", "while")]

    assert list_control_flow(mosopi.presets.trpo)
    trace_for_accelerator()
    for name in ("moppo", "mosopi", "ppo", "trpo", "moacktr", "dqn"):
        assert not list_control_flow(mosopi.presets.PRESETS[name]), name


class MatmulEnv(TargetTrackingEnv):
    """Its dynamics have the only products of shape (3, 3)."""

    def reset(self, key):
        state = jnp.eye(3) @ super().reset(key)[0]
        return state, state

    def step(self, state, action, key):
        return super().step(jnp.eye(3) @ state, action, key)


def test_accelerator_presets_lower_the_precision_of_networks_and_not_of_environments():
    algo = mosopi.presets.moppo(MatmulEnv(), "gpu")
    precisions = {True: set(), False: set()}
    for equation in iterate_equations(trace_step(algo, MatmulEnv())):
        if equation.primitive.name == "dot_general":
            is_env_product = any(operand.aval.shape == (3, 3) for operand in equation.invars)
            precisions[is_env_product].update(equation.params["precision"])
    assert precisions == {True: {jax.lax.Precision.HIGHEST}, False: {jax.lax.Precision.DEFAULT}}


@jax.jit
def solve_system(matrix, target):
    return solve_conjugate_gradient(lambda x: matrix @ x, target, max_iterations=20)


@given(st.integers(0, 2**31), st.sampled_from([0, 1e-6, 1, 1e6]))
def test_conjugate_gradient_matches_a_direct_solve(seed, scale):
    generator = np.random.default_rng(seed)
    factor, target = generator.normal(size=(5, 5)), scale * generator.normal(size=5)
    matrix = factor @ factor.T + np.eye(5)
    expected = np.linalg.solve(matrix, target)
    np.testing.assert_allclose(solve_system(matrix, target), expected, atol=1e-4 * scale)
