import os
import tempfile

import hypothesis
import pytest

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """Workers and subprocesses share their compilations, through a cache that starts empty."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="mosopi-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache.name
    if not hasattr(config, "workerinput"):  # the record of trusted code starts empty too
        data_directory = tempfile.TemporaryDirectory(prefix="mosopi-tests-")
        config.add_cleanup(data_directory.cleanup)
        os.environ["XDG_DATA_HOME"] = data_directory.name
    if config.option.markexpr == "not slow":  # quick tests take longer to optimise than to run
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # they may share a GPU too


def pytest_sessionstart():
    """On an accelerator too, tests take the presets at the sizes of a CPU."""
    from mosopi_jax import presets

    presets.get_platform = lambda: "cpu"


@pytest.fixture(autouse=True)
def disable_trace_cache(monkeypatch):
    """A command that runs in this process enables it, and later tests patch what it would store."""
    from mosopi_jax.numerics import trace_cache

    monkeypatch.setattr(trace_cache, "directory", None)


@pytest.fixture
def trace_for_accelerator(monkeypatch):
    """Return a function after which programs take the form that they have on a GPU."""
    import jax

    def enable():
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        jax.clear_caches()

    yield enable
    jax.clear_caches()


@pytest.fixture
def double_precision(monkeypatch):
    """For comparing two programs, here or in subprocesses: learning magnifies their rounding."""
    import jax

    monkeypatch.setenv("JAX_ENABLE_X64", "1")
    with jax.enable_x64():
        yield


@pytest.fixture
def compiled():
    """The names of the programs that JAX compiles, or fetches from its cache, from here on."""
    import jax

    names = []

    def note(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)
