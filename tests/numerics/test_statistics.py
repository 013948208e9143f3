import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mosopi_jax.numerics.statistics import RunningStatistics

update_statistics = jax.jit(RunningStatistics.update_statistics)


@given(st.integers(0, 1000), st.integers(1, 6), st.floats(-100, 100))
def test_running_statistics_match_numpy_on_valid_samples(seed, batches, offset):
    generator = np.random.default_rng(seed)
    data = (generator.normal(size=(batches, 20, 3)) + offset).astype("float32")
    valid = generator.random((batches, 20)) < 0.7
    moments = update_statistics(RunningStatistics.create((3,)), data[0], np.zeros(20, bool))
    for batch, mask in zip(data, valid, strict=True):
        moments = update_statistics(moments, batch, mask)
    np.testing.assert_allclose(moments.mean, data[valid].mean(0), atol=1e-3)
    np.testing.assert_allclose(moments.variance, data[valid].var(0), rtol=1e-3)


@given(st.floats(-1e8, 1e8))
def test_constant_feature_standardises_to_about_zero(constant):
    data = np.full((20, 3), constant, "float32")
    moments = update_statistics(RunningStatistics.create((3,)), data, np.ones(20, bool))
    assert abs(moments.standardise(data[0])).max() < 0.01


def test_standardise_gives_unit_variance_and_damps_rare_spikes():
    generator = np.random.default_rng(0)
    spikes = (generator.random((20_000, 2)) < [0.01, 0.001]) * generator.choice(
        [-7, 7], (20_000, 2)
    )
    data = np.column_stack([generator.normal(5, 3, 20_000), spikes]).astype("float32")
    moments = RunningStatistics.create((3,))
    for batch in np.split(data, 20):
        moments = update_statistics(moments, batch, np.ones(1000, bool))
    standardised = moments.standardise(data)
    np.testing.assert_allclose(standardised[:, 0].std(), 1, atol=0.03)
    assert all(0.2 < peak < 1.3 for peak in abs(standardised[:, 1:]).max(0))
