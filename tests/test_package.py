import ast
import importlib
import json
import re

import pytest

import jaxrl
from benchmarks.report import tables
from jaxrl.core.registry import ALGORITHMS
from tests.helpers import ROOT, python


def test_importing_and_listing_load_no_jax():
    code = "import sys, jaxrl.cli; jaxrl.cli.main(['list']); assert 'jax' not in sys.modules"
    assert python("-c", code).returncode == 0


@pytest.mark.slow
def test_importing_an_algorithm_leaves_jax_alone():
    code = """
import os, sys, jax
before = dict(jax.config.values), dict(os.environ)
import jaxrl.a2c, jaxrl.ppo, jaxrl.impala, jaxrl.amigo, jaxrl.reinforce
jaxrl.load_config("ppo/cartpole"), jaxrl.evaluate, jaxrl.map_runs, jaxrl.tune_cpu
assert not {"orbax.checkpoint", "matplotlib", "gymnax", "envpool", "optuna"} & set(sys.modules)
assert not {"brax", "mujoco", "craftax", "jumanji"} & set(sys.modules)
assert not jax._src.xla_bridge.backends_are_initialized()
assert before[0].items() <= jax.config.values.items() and before[1] == os.environ
"""
    done = python("-c", code)
    assert done.returncode == 0, done.stderr


def test_every_public_name_exists_and_is_documented():
    for module in (
        jaxrl,
        jaxrl.a2c,
        jaxrl.ppo,
        jaxrl.impala,
        jaxrl.amigo,
        jaxrl.reinforce,
        *(jaxrl.pqn, jaxrl.dqn, jaxrl.sac, jaxrl.td3, jaxrl.crossq),
        *(jaxrl.bc, jaxrl.iql, jaxrl.td3_bc),
        jaxrl.extend,
        jaxrl.feeds,
        jaxrl.ops,
        jaxrl.networks,
    ):
        for name in module.__all__:
            assert getattr(module, name).__doc__, name


WRITTEN_WITH_THE_KIT = [
    *(ROOT / "examples").glob("*.py"),
    *(x for name in ALGORITHMS.built_in for x in (ROOT / "jaxrl").glob(f"{name}.py")),
    *(x for x in (ROOT / "jaxrl/amigo").glob("*.py") if x.stem != "plotting"),
]


@pytest.mark.parametrize("path", WRITTEN_WITH_THE_KIT, ids=lambda x: f"{x.parent.name}/{x.name}")
def test_algorithms_and_examples_use_only_public_names(path):
    """import-linter sees which modules they import, but not which names they take from them."""
    modules = {name: getattr(jaxrl, name) for name in ("extend", "feeds", "networks", "ops")}
    modules |= {"jaxrl": jaxrl, "impala": jaxrl.impala, "sac": jaxrl.sac, "td3": jaxrl.td3}
    modules["playground"] = importlib.import_module("jaxrl.suites.playground")
    used = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and not node.module.startswith("jaxrl.amigo"):
            if node.module.startswith("jaxrl"):
                used += [(node.module.rpartition(".")[2], x.name) for x in node.names]
        elif isinstance(node, ast.Attribute):
            owner = getattr(node.value, "id", "")
            used += [(owner, node.attr)] * (owner in modules)
            assert owner == "self" or not re.match("_(?!_|replace)", node.attr), ast.unparse(node)
    assert used
    assert [x for x in used if x[1] not in modules[x[0]].__all__] == []


@pytest.mark.slow
def test_the_benchmark_reports_a_table_and_json(tmp_path):
    options = "--no-peers --cases a2c-cartpole --repeats 1 --steps 5000 --output".split()  # noqa: SIM905
    done = python(ROOT / "benchmarks/run.py", *options, tmp_path / "out.json")
    assert "| a2c-cartpole | jaxrl " in done.stdout, done.stderr
    results = json.loads((tmp_path / "out.json").read_text())
    assert results["settings"]["a2c-cartpole"]["total_steps"] == 4608
    assert results["hardware"]["cores"] >= 1
    assert results["runs"][0]["versions"]["jaxrl"] == jaxrl.__version__


def test_speed_ups_are_ratios_within_a_repeat():
    shared = {"case": "c", "compile_seconds": None, "peak_mib": 1, "returns": [5]}
    speeds = [("jaxrl", 100), ("peer", 50), ("jaxrl", 60), ("peer", 10)]
    runs = [shared | {"library": name, "steps_per_second": speed} for name, speed in speeds]
    assert "4.0 (2.0 to 6.0)" in tables(runs).splitlines()[-1]


def test_a_seed_that_misses_its_score_counts_as_a_failure():
    seconds = {"jaxrl": [2, 4, None], "peer": [10, 12, 14], "other": [1, None, None]}
    runs = [
        {"case": "c", "library": name, "seconds_to_score": x, "steps": 1, "returns": []}
        for name, each in seconds.items()
        for x in each
    ]
    rows = [[x.strip() for x in row.split("|")[3:6]] for row in tables(runs).splitlines()[2:]]
    assert rows == [
        ["4.0", "-", "2.0, 4.0, failed"],
        ["12.0", "3.00", "10.0, 12.0, 14.0"],
        ["failed", "-", "1.0, failed, failed"],
    ]


@pytest.mark.slow
def test_training_loads_no_plotting_library_and_gymnax_still_renders():
    code = """
import sys, jax, jaxrl
jaxrl.a2c.make_train("a2c/cartpole")
assert not {"matplotlib", "seaborn", "pandas"} & set(sys.modules)
import gymnax
env, params = gymnax.make("Catch-bsuite")
figure, _ = env.render(env.reset(jax.random.key(0), params)[1], params)
assert isinstance(figure, sys.modules["matplotlib"].figure.Figure)
env, params = gymnax.make("Pong-misc")
assert env.render(env.reset(jax.random.key(0), params)[1], params)  # with seaborn's colours
"""
    done = python("-c", code)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_the_gpu_benchmark_is_rehearsed_without_one(tmp_path):
    options = "--no-peers --cases gpu-cartpole-1024 gpu-nature-cnn --output".split()  # noqa: SIM905
    done = python(ROOT / "benchmarks/run.py", *options, tmp_path / "out.json")
    runs = json.loads((tmp_path / "out.json").read_text())["runs"]
    assert [run["library"] for run in runs] == ["jaxrl", "nested scans", "jaxrl"], done.stderr
    assert ("rehearsal" in done.stdout) == (runs[0]["device"] == "cpu")
    assert all(sum(run["returns"]) / len(run["returns"]) > 30 for run in runs[:2])  # chance is 22


@pytest.mark.slow
def test_the_exchange_benchmark_counts_each_product_once():
    done = python(ROOT / "benchmarks/exchange.py", "a2c/atari")
    row = done.stdout.splitlines()[-1]
    assert row in (ROOT / "docs/benchmarks.md").read_text(), done.stderr
