"""The pool of simulators that the native and warp engines share."""

import pytest

from mosopi_jax.envs.physics.engines.pool import SimulatorPool


def test_pool_reuses_only_idle_simulators_with_the_same_key():
    pool = SimulatorPool()
    with pool.acquire("a", object) as first, pool.acquire("a", object) as second:
        assert first is not second
    with pool.acquire("a", object) as reused, pool.acquire("b", object) as other:
        assert reused in (first, second)
        assert other not in (first, second)


def test_pool_discards_simulator_after_exception():
    pool = SimulatorPool()
    with pytest.raises(RuntimeError), pool.acquire("a", object) as failed:
        raise RuntimeError
    with pool.acquire("a", object) as simulator:
        assert simulator is not failed
