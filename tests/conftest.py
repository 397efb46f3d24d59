import gc
import os
import signal
from pathlib import Path

import jax
import pytest
from hypothesis import settings

import jaxrl
from jaxrl.ops.kernels.forms import SWITCH, forced
from jaxrl.training import caching
from tests.quickly import draw_natively

_MAPS = Path("/proc/self/maps")

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_traceback_in_locations_limit", 0)
if jax.__version_info__ < (0, 11):
    # The tests' time is mostly compiling, which the first two of these each nearly halve.
    os.environ["XLA_FLAGS"] = (
        "--xla_cpu_use_fusion_emitters=false --xla_cpu_opt_preset=FAST_COMPILE "
        "--xla_cpu_parallel_codegen_split_count=1"
    )

# So that a suite fails to download its robots or levels without opening a connection.
os.environ.update(GIT_ALLOW_PROTOCOL="file", HF_HUB_OFFLINE="1")

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
gc.set_threshold(100_000)  # Tracing makes many objects, and none in cycles that matter.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="add the tests that are marked slow")


def pytest_configure(config):
    if config.option.markexpr != "accelerator":  # That machine may have no compiler.
        draw_natively()


def pytest_collection_modifyitems(config, items):
    if not (config.option.slow or config.option.markexpr):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("slow")])
        items[:] = [x for x in items if not x.get_closest_marker("slow")]


def pytest_ignore_collect(collection_path, config):
    """The machine with the accelerator may lack the other tests' dependencies."""
    is_wanted = collection_path.is_dir() or collection_path.parent.name == "accelerator"
    return True if config.option.markexpr == "accelerator" and not is_wanted else None


@pytest.fixture
def force(monkeypatch):
    """A function that sets the kernels' switch, for every thread and subprocess of a test."""

    def switch(value):
        monkeypatch.setenv(SWITCH, value)
        forced.set_global(value)

    before = forced.get_global()
    yield switch
    forced.set_global(before)


@pytest.fixture(params=["auto", "accelerator"])
def both_forms(request, force):
    force(request.param)


@pytest.fixture(params=["a2c", "ppo", "impala"])
def algorithm(request):
    """Every algorithm's module. A new algorithm is added here, and gets all of these tests."""
    return getattr(jaxrl, request.param)


@pytest.fixture(autouse=True)
def _compile_quickly(request, monkeypatch):
    """Without LLVM's optimisations, compiling takes a third of the time.

    A test marked `optimized` has them, and the processes that it starts have all users' defaults.
    """
    is_quick = request.node.get_closest_marker("optimized") is None
    jax.config.update("jax_disable_most_optimizations", is_quick)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(int(is_quick)))
    yield
    jax.config.update("jax_disable_most_optimizations", True)  # for wider fixtures


@pytest.fixture(autouse=True, scope="session")
def _own_compilation_cache(tmp_path_factory):
    """Many tests compile the same small programs, so the workers share them."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    os.environ["XDG_CACHE_HOME"] = str(shared / "cache")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    jax.config.update("jax_compilation_cache_dir", str(shared / "programs"))


@pytest.fixture
def compiles():
    """A list that grows by one for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True)
def _free_compiled_programs():
    """Every kernel holds memory maps, and Linux allows a process only 65,530 of them."""
    yield
    caching._kept.clear()  # The next test may patch what those were built from.
    if _MAPS.exists() and _MAPS.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
