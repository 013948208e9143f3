"""The disk cache of traces, and the keys that invalidate it."""

import os
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import build_train_argv, get_cpu_environment, read_metrics
from probes import TargetTrackingEnv, make_small_algorithm

import mosopi_jax as mosopi
from mosopi_jax.config.overrides import is_built_in, iterate_fields
from mosopi_jax.numerics import trace_cache
from mosopi_jax.numerics.trace_cache import cache_trace, hash_package


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(trace_cache, "directory", tmp_path / "traces")
    return tmp_path / "traces"


def add_noise(state, key):
    return {"noisy": state @ state + jax.random.normal(key, (2,))}


def call_under_nested_vmap(function):
    states, keys = jnp.arange(12.0).reshape(2, 3, 2), jax.random.split(jax.random.key(0), 4)
    return jax.jit(jax.vmap(jax.vmap(function, (None, 0)), (1, None)))(states, keys)["noisy"]


def test_cache_trace_reuses_stored_trace_until_fingerprint_changes(cache_directory):
    def raise_on_trace(state, key):
        raise RuntimeError("traced again")

    expected = call_under_nested_vmap(add_noise)
    for function in (add_noise, raise_on_trace):
        np.testing.assert_allclose(
            call_under_nested_vmap(cache_trace(function, lambda: (1,))), expected, 1e-6
        )
    with pytest.raises(RuntimeError, match="traced again"):
        call_under_nested_vmap(cache_trace(raise_on_trace, lambda: (2,)))


@pytest.mark.parametrize("fault", ["truncated", "altered", "unwritable"])
def test_cache_trace_retraces_when_cache_is_corrupt_or_unwritable(cache_directory, fault):
    if fault == "unwritable":
        cache_directory.write_text("a file, so no directory can be made")
    expected = call_under_nested_vmap(cache_trace(add_noise, tuple))
    for path in cache_directory.glob("*") if cache_directory.is_dir() else ():
        content = path.read_bytes()
        path.write_bytes(content[:20] if fault == "truncated" else content[:-99] + bytes(99))
    np.testing.assert_array_equal(call_under_nested_vmap(cache_trace(add_noise, tuple)), expected)


def test_package_hash_changes_when_a_file_is_edited(tmp_path):
    def compute_hash():
        return hash_package.__wrapped__(types.SimpleNamespace(__path__=[tmp_path]))

    (tmp_path / "task.py").write_text("reward = 1")
    before = compute_hash()
    assert compute_hash() == before
    (tmp_path / "task.py").write_text("reward = 10")
    assert compute_hash() != before


def test_every_static_field_of_an_algorithm_changes_the_key():
    algo = mosopi.configure(
        make_small_algorithm("moppo", TargetTrackingEnv()), {"critic.loss": "categorical"}
    )
    keys = {str(jax.tree.structure(algo))}
    for path, field, value in iterate_fields(algo):
        if field.metadata.get("static"):
            other_choices = [name for name in field.metadata.get("choices", ()) if name != value]
            changed = (
                not value
                if isinstance(value, bool)
                else (other_choices or [value * 2 or type(value)(1)])[0]
            )
            key = str(jax.tree.structure(mosopi.configure(algo, {path: changed})))
            assert key not in keys, path
            keys.add(key)
    assert len(keys) > 25


def test_algorithm_with_custom_code_is_not_built_in():
    class CustomClip(mosopi.greedy.Clip):
        pass

    algo = make_small_algorithm("moppo", TargetTrackingEnv())
    assert is_built_in(algo)
    for changes in (
        {"greedy": CustomClip()},
        {"critic.network": mosopi.networks.Custom(add_noise)},
    ):
        assert not is_built_in(mosopi.configure(algo, changes))


COUNT_COMPILATIONS_SCRIPT = """
import sys, jax
from mosopi_jax.cli import main
from mosopi_jax.training import learner

events, build_surrogate = [], learner._build_surrogate
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
learner._build_surrogate = lambda *args: events.append("traced") or build_surrogate(*args)
assert main(sys.argv[1:]) == 0
print(events.count("/jax/compilation_cache/cache_misses"), events.count("traced"))
"""


@pytest.mark.parametrize(
    "env_flags",
    [
        ("--env", "InvertedPendulum-v5+mass={}..2"),
        ("--env", "InvertedPendulum-v5", "--engine", "mjx"),
        ("--env", "InvertedPendulum-v5", "--engine", "warp"),
        ("--env", "brax:inverted_pendulum", "--seeds", "4"),
    ],
    ids=["native", "mjx", "warp", "brax sweep"],
)
@pytest.mark.slow
def test_second_command_compiles_nothing_when_only_floats_seed_and_steps_differ(
    env_flags, tmp_path
):
    variables = (
        os.environ | get_cpu_environment(2) | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    )
    variables["JAX_NUM_CPU_DEVICES"] = "2" if "--seeds" in env_flags else "1"
    del variables["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"]

    def count_compilations(seed):
        flags = [flag.format(1 / seed) for flag in env_flags]
        flags += [f"--seed={seed}", f"--gamma={1 - 0.1 * seed}", f"--steps={64 * seed}"]
        argv = build_train_argv("ppo", tmp_path / str(seed), *flags)
        command = [sys.executable, "-c", COUNT_COMPILATIONS_SCRIPT, *argv]
        output = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
        return tuple(map(int, output.stdout.split()[-2:]))

    assert min(count_compilations(1)) > 0
    assert count_compilations(2) == (0, 0)
    assert read_metrics(tmp_path / "2")[-1]["step"] == 128
