import atexit
import gc
import importlib.util
import os
import shutil
import tempfile
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from moe.errors import plain_warnings
from moe.runtime import setup
from moe.runtime.hardware import has_nvidia_gpu

# Tests must not read a developer's tile tuning or fill their caches.
# All workers and subprocesses share this one, and with it the native kernels.
if "MOE_TEST_CACHE" not in os.environ:
    os.environ["MOE_TEST_CACHE"] = tempfile.mkdtemp(prefix="moe-tests-")
    atexit.register(shutil.rmtree, os.environ["MOE_TEST_CACHE"], ignore_errors=True)
os.environ["XDG_CACHE_HOME"] = os.environ["MOE_TEST_CACHE"]
os.environ.pop("MOE_TILES", None)
# Nor may they reach a cloud, or look for its credentials.
for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
    del os.environ[name]
os.environ |= {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "no-secret-of-anyone"}
os.environ["AWS_ENDPOINT_URL"] = "http://127.0.0.1:0"
# No test opens a gs:// URL, since Google's client asks a metadata address for a token. This is in case one does.
os.environ["GOOGLE_BASE_URL"] = "http://127.0.0.1:0"
os.environ |= dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP"), "127.0.0.1:0")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("MPLBACKEND", "agg")
jax.config.update("jax_num_cpu_devices", 8)
if not has_nvidia_gpu():
    # Otherwise JAX looks for CUDA's libraries, and on missing them turns off the GPU compiler too.
    jax.config.update("jax_platforms", "cpu")
# The suite's time is nearly all compiling, so CPU code is compiled hastily.
old_emitters = " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
os.environ.setdefault("XLA_FLAGS", f"--xla_cpu_parallel_codegen_split_count=1{old_emitters}")
for name, value in {
    # Kept for the next time, where `--cache-clear` finds it. A program is found by its text, so none is ever stale.
    "jax_compilation_cache_dir": str(Path(__file__).parents[1] / ".pytest_cache/d/programs"),
    "jax_persistent_cache_min_compile_time_secs": 0,
}.items():
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)
if jax.default_backend() == "gpu":
    jax.config.update("jax_default_matmul_precision", "highest")
else:
    jax.config.update("jax_disable_most_optimizations", True)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # For subprocesses.

jax.config.update("jax_traceback_in_locations_limit", 0)  # Pytest's stack is deep, and each operation would record it.
gc.set_threshold(100_000, 50, 100)  # Tracing makes millions of objects, and few cycles.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    has_compiler = importlib.util.find_spec("jax_cuda13_plugin") is not None
    for item in items:
        if item.get_closest_marker("exhaustive"):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("gpu_compiler"):
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.skipif(not has_compiler, reason="needs the plan extra, which is for Linux"))


@pytest.fixture(autouse=True)
def commands_leave_the_allocator_alone(monkeypatch):
    monkeypatch.setattr(setup, "keep_freed_memory", lambda: None)


@pytest.fixture(autouse=True)
def warnings_reach_stderr():
    """Shows them as outside pytest, so that one check of `capsys` serves a command and a call."""
    with plain_warnings():
        yield


@pytest.fixture
def count_compiles():
    """A list that grows by one at each compilation."""
    events = []

    def listener(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield events
    jax.monitoring.unregister_event_duration_listener(listener)


@pytest.fixture
def plant(monkeypatch):
    """Passes a function's result through `damage`."""

    def patch(module, name, damage):
        healthy = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, **kwargs: damage(healthy(*args, **kwargs)))
        jax.clear_caches()

    yield patch
    jax.clear_caches()


@pytest.fixture
def no_races(capsys):
    """Mosaic's interpreter looks for them. On JAX 0.11 it only prints what it finds."""
    yield
    assert "RACE DETECTED" not in capsys.readouterr().out
