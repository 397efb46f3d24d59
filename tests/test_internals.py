"""What jaxrl relies on in other libraries that they do not promise.

`pyproject.toml` bounds each of them. Run this before raising a bound.
"""

import inspect
import logging
import mmap
import signal
import sys
import tomllib
import warnings
from pathlib import Path

import gymnax
import jax
import numpy as np
import optuna
import pytest
from jax._src import compiler, distributed, xla_bridge
from jax._src.interpreters import mlir
from jax._src.lib import _jax

import jaxrl
from jaxrl.core.exits import STOP_SIGNALS
from jaxrl.core.registry import NETWORKS
from jaxrl.envs.envpool import adapter as envpool_adapter
from jaxrl.envs.envpool import importing as envpool_import
from jaxrl.envs.gymnax import adapter as gymnax_adapter
from jaxrl.runs.store import checkpoints, orbax_use
from tests.helpers import python, small


@pytest.mark.parametrize(
    "library", ["jax", "gymnax", "orbax-checkpoint", "envpool", "optuna", "mujoco-mjx"]
)
def test_it_has_an_upper_bound(library):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    listed = project["dependencies"] + extras["envpool"] + extras["tune"] + extras["brax"]
    assert "<" in next(x for x in listed if x.startswith(f"{library}>="))


def test_jax():
    assert (distributed.global_state.num_processes, distributed.global_state.client) == (1, None)
    assert isinstance(xla_bridge.backends_are_initialized(), bool)
    assert mlir.LoweringParameters().for_export is False
    methods = {"key_value_set", "blocking_key_value_get", "key_value_dir_get"}
    assert methods <= set(dir(_jax.DistributedRuntimeClient))


def test_optuna():
    """A resumed search takes up a running trial by this id."""
    study = optuna.create_study()
    study.ask().suggest_float("x", 0, 1)
    assert optuna.Trial(study, study.trials[0]._trial_id).params.keys() == {"x"}


@pytest.mark.filterwarnings("ignore:PartialFixedSampler is experimental")
def test_optunas_samplers():
    """A search rewrites the values that these hold."""
    grid = optuna.samplers.GridSampler({"y": [1], "x": [2]})
    assert (list(grid._search_space.items()), grid._all_grids) == (
        [("x", [2]), ("y", [1])],
        [(2, 1)],
    )
    assert optuna.samplers.PartialFixedSampler({"x": 2}, grid)._fixed_params == {"x": 2}


def test_gymnax():
    modules = {build.__module__ for build in gymnax.registration._registry.values()}
    assert {*gymnax_adapter._FINITE_HORIZONS, *gymnax_adapter._MOST_PASSES} <= modules


def test_envpool():
    entries = envpool_import.import_envpool().registration.registry.specs.values()
    assert set(envpool_adapter._BYTES_PER_ENV) < {x[0].removeprefix("envpool.") for x in entries}
    assert {x[2].get("task") for x in entries} > envpool_adapter._WITHOUT_FIRE


def test_mjx():
    from mujoco.mjx._src import io

    assert list(inspect.signature(io._resolve_impl_and_device).parameters) == ["impl", "device"]
    names = list(inspect.signature(io._make_data_warp).parameters)
    assert names[:4] == ["m", "device", "naconmax", "naccdmax"]


def test_orbax(tmp_path):
    checkpoints.save(tmp_path, 1, {"x": np.ones(1)}, 1)
    assert (tmp_path / "checkpoints/1" / checkpoints._COMMITTED).exists()
    assert orbax_use.load_orbax().utils.TMP_DIR_SUFFIX == checkpoints._UNFINISHED


def test_a_run_leaves_every_global_hook_as_it_was(tmp_path):
    def hooks():
        filters = [list(logging.getLogger(name).filters) for name in ("absl", "asyncio")]
        handlers = [signal.getsignal(number) for number in STOP_SIGNALS.values()]
        return sys.unraisablehook, warnings.showwarning, list(warnings.filters), filters, handlers

    before = hooks()
    jaxrl.fit(small(jaxrl.a2c, 1), tmp_path)
    assert hooks() == before
    assert not hooks()[0].__module__.startswith("jaxrl") and not any(hooks()[3])


def test_jax_only_warns_of_a_damaged_cache_entry():
    """So `caching.py` listens for that warning while it has the cache on."""
    source = inspect.getsource(compiler._cache_read)
    assert "warnings.warn(" in source and "persistent compilation cache entry for" in source


def test_the_coordinator_still_reports_a_lost_host_in_these_words():
    """It logs them from C++ and aborts, so `native_log.py` reads them in another process."""
    library = Path(_jax.__file__).parent
    with next(library.glob("libjax_common.*")).open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        assert all(data.find(x) > 0 for x in (b"Terminating process", b"JAX distributed service"))


@pytest.mark.slow
def test_gymnax_starts_jax_and_imports_matplotlib():
    """So a command restarts after `--import`, and `import_gymnax` has stand-ins."""
    code = """
import sys, jax
from jaxrl.envs.gymnax.importing import import_gymnax
import_gymnax()
assert jax._src.xla_bridge.backends_are_initialized() and "matplotlib" not in sys.modules
"""
    done = python("-c", code)
    assert done.returncode == 0, done.stderr
    assert "import matplotlib" in "".join(
        x.read_text() for x in Path(gymnax.__file__).parent.rglob("*.py")
    )


def test_only_the_stack_tells_who_registers():
    """Two modules that register a library's function differ only in their frames."""
    code = "extend.register_network('clash', dict)"
    exec(code, {"__name__": "one", "extend": jaxrl.extend})
    with pytest.raises(jaxrl.ConfigError, match="taken by one, and again by other"):
        exec(code, {"__name__": "other", "extend": jaxrl.extend})
    del NETWORKS.added["clash"]


def test_a_failed_trace_does_not_tell_a_check_from_work():
    """So `tracing.py` tries a `__post_init__` with other values to see what follows from one."""
    for use in (lambda x: x > 0 or None, lambda x: 1 if x > 0 else 2):
        with pytest.raises(jax.errors.TracerBoolConversionError):
            jax.eval_shape(use, 1.0)


def test_a_draw_is_a_jitted_function_with_its_name():
    """By which an ONNX export turns it into an input."""
    for name in ("normal", "gumbel", "uniform"):
        (step,) = jax.make_jaxpr(getattr(jax.random, name))(jax.random.key(0)).eqns
        assert step.params["name"] == f"_{name}"
