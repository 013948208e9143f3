"""Single tracing and dead-code elimination."""

import jax
import jax.numpy as jnp
import numpy as np

from mosopi_jax.numerics.tracing import eliminate_dead_code, trace_once


def test_trace_once_reuses_full_precision_trace_without_dead_code():
    traces = []

    def square(x):
        traces.append(x.shape)
        jnp.tanh(x)
        return {"square": x @ x}

    traced_square, x = trace_once(square), np.arange(4, dtype="float32").reshape(2, 2)
    np.testing.assert_array_equal(traced_square(x)["square"], x @ x)
    with jax.default_matmul_precision("bfloat16"):
        program = str(jax.make_jaxpr(jax.vmap(traced_square))(x[None]))
    assert traces == [(2, 2)]
    assert "HIGHEST" in program
    assert "tanh" not in program
    assert traced_square(np.eye(3))["square"].shape == (3, 3)


def test_eliminate_dead_code_reports_inputs_of_used_outputs():
    jaxpr = jax.make_jaxpr(lambda x, y, unused: (jnp.sin(x), jnp.cos(y)))(1.0, 1.0, 1.0).jaxpr
    assert eliminate_dead_code(jaxpr)[1] == [True, True, False]
    pruned_jaxpr, used_inputs = eliminate_dead_code(jaxpr, [False, True])
    assert used_inputs == [False, True, False]
    assert [equation.primitive.name for equation in pruned_jaxpr.eqns] == ["cos"]
    assert len(eliminate_dead_code(jaxpr, [False, True], keep_inputs=True)[0].invars) == 3
