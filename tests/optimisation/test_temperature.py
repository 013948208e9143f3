import jax.numpy as jnp
import pytest

from mosopi_jax import Temperature


def tune_to_convergence(temperature, compute_entropy):
    state = jnp.zeros(())
    for _ in range(100):
        state = temperature.update_state(state, compute_entropy(temperature.get_temperature(state)))
    return temperature.get_temperature(state)


@pytest.mark.parametrize(
    ("initial", "rate", "ceiling", "expected"),
    [(0.01, 0.3, 1.0, 0.2), (0.01, 0.3, 0.1, 0.1), (3.0, 0.0, 1.0, 3.0), (0.0, 0.3, 1.0, 0.0)],
)
def test_temperature_tunes_entropy_to_its_target(initial, rate, ceiling, expected):
    temperature = Temperature(initial, target=0.0, rate=rate, ceiling=ceiling)
    assert tune_to_convergence(temperature, lambda value: jnp.log(value / 0.2)) == pytest.approx(
        expected, 1e-3
    )
