import pytest


@pytest.fixture(autouse=True)
def enable_double_precision(double_precision):
    """Exact results are compared at tolerances that need float64."""
