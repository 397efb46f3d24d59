"""What jaxrl relies on in other libraries that they do not promise.

`pyproject.toml` bounds each of them. Run this before raising a bound.
"""

import inspect
import tomllib
from pathlib import Path

import gymnax
import numpy as np
import optuna
import pytest
from jax._src import distributed, xla_bridge
from jax._src.interpreters import mlir
from jax._src.lib import _jax

from jaxrl.envs import envpool_adapter, envpool_import, gymnax_adapter
from jaxrl.store import checkpoints, orbax_use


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
