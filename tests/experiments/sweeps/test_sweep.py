import csv
import dataclasses
import itertools
import math
import shutil
import signal

import jax
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.experiments.sweeps import grid
from jaxrl.experiments.sweeps import outputs as results
from jaxrl.networks import MLP
from jaxrl.runs.store import checkpoints
from tests.helpers import STORED, Constant, Poisoned, assert_close, assert_same, small
from tests.hosted import Probe
from tests.runs.folders import after_rows, contents, read_csv

CONFIG = small(jaxrl.a2c, 12, num_logs=4)
GRID = {"seeds": 3, "vary": {"learning_rate": [0.01, 1e30]}, "eval_episodes": 5}


def stored(folder):
    return {x.parent.name: x.read_text() for x in folder.glob("*/metrics.csv")}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    return folder, jaxrl.sweep(CONFIG, folder, **GRID)


@pytest.mark.slow
def test_a_member_is_the_run_made_alone_whatever_the_others_do(finished, tmp_path):
    folder, found = finished
    assert [x.diverged_at for x in found.members] == [None] * 3 + [128] * 3
    assert [x.score for x in found.members[:3]] == sorted(x.score for x in found.members[:3])[::-1]
    member = next(x for x in found.members if x.seed == 2)
    alone = jaxrl.fit(dataclasses.replace(CONFIG, seed=2, learning_rate=0.01), tmp_path)
    assert member.run_dir == folder / "learning_rate=0.01,seed=2"
    assert_close(jaxrl.load_policy(member.run_dir), alone.policy, 1e-4)
    assert_close(read_csv(member.run_dir), alone.metrics, 1e-4)
    key = jax.random.fold_in(jax.random.key(2), 1)
    scores = jaxrl.evaluate(alone.policy, CONFIG.env, key, num_episodes=5)
    assert member.score == pytest.approx(scores.returns.mean())

    _, first, second = (line.split() for line in str(found).splitlines())
    assert first[:3] == ["1", "0.01", f"{np.mean([x.score for x in found.members[:3]]):.2f}"]
    assert second == ["2", "1e+30", "-", "-", "3", "(3", "diverged)", "-"]
    with (folder / "results.csv").open() as file:
        assert [row["run"] for row in csv.DictReader(file)] == [
            x.run_dir.name for x in found.members
        ]


@pytest.mark.slow
def test_a_stopped_sweep_resumes_exactly_with_one_compile(
    finished, tmp_path, monkeypatch, compiles
):
    after_rows(monkeypatch, 5, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        jaxrl.sweep(CONFIG, tmp_path, **GRID)
    assert compiles.count("jit(_advance_all)") == 1
    assert checkpoints.saved_steps(tmp_path / "learning_rate=0.01,seed=0") == [6 * 64]
    # As if it had been killed before it saved this one.
    shutil.rmtree(tmp_path / "learning_rate=0.01,seed=1/checkpoints")
    with pytest.warns(UserWarning, match="starts again"):
        found = jaxrl.sweep(CONFIG, tmp_path, **GRID)
    assert [x.score for x in found.members[:3]] == [x.score for x in finished[1].members[:3]]
    assert stored(tmp_path) == stored(finished[0])


@pytest.mark.slow
@pytest.mark.optimized  # which is when a program's rounding follows the number of its runs
def test_a_member_left_behind_by_a_kill_ends_bit_for_bit_the_same(tmp_path):
    config = small(jaxrl.ppo, 6, num_logs=2, hidden_sizes=(32,))
    found = jaxrl.sweep(config, tmp_path, seeds=8, eval_episodes=1)
    member = tmp_path / "seed=5"
    expected = checkpoints.load_latest(member)
    shutil.rmtree(member)
    assert str(jaxrl.sweep(config, tmp_path, seeds=8, eval_episodes=1)) == str(found)
    assert_same(checkpoints.load_latest(member), expected)


@pytest.mark.slow
def test_runs_that_were_stopped_at_a_return_go_on_without_it(tmp_path):
    config = small(jaxrl.a2c, 40, env_options={"terminate_at": 3})
    for stop, steps in ((2.0, 128), (math.inf, 2560)):
        jaxrl.sweep(dataclasses.replace(config, stop_at_return=stop), tmp_path, env=Constant())
        assert checkpoints.saved_steps(tmp_path / "seed=0")[-1] == steps


def test_each_environment_is_ranked_apart(tmp_path):
    scores = [("Acrobot-v1", 0.9, -500), ("CartPole-v1", 0.9, 16), ("Acrobot-v1", 0.99, -80)]
    found = results.ranked(
        [jaxrl.Member(tmp_path, {"env": e, "gamma": g}, 0, x, None) for e, g, x in scores]
    )
    assert [x.score for x in found.members] == [-80, -500, 16]
    ranks = [[x.split()[0] for x in table.splitlines()] for table in str(found).split("\n\n")]
    assert ranks == [["rank", "1", "2"], ["rank", "1"]]


def test_a_finished_sweep_trains_nothing_and_refuses_changes(finished, compiles):
    folder, found = finished
    before = contents(folder)
    assert str(jaxrl.sweep(CONFIG, folder, **GRID)) == str(found)
    with pytest.raises(jaxrl.ConfigError, match=r"gamma was 0\.99 and is now 0\.5"):
        jaxrl.sweep(dataclasses.replace(CONFIG, gamma=0.5), folder, **GRID)
    with pytest.raises(jaxrl.ConfigError, match="is not a sweep"):
        jaxrl.sweep(CONFIG, found.members[0].run_dir)
    assert contents(folder) == before
    assert not [name for name in compiles if "_all" in name]


@pytest.mark.slow
def test_batches_fit_in_memory_and_share_a_program(tmp_path, monkeypatch, compiles, capsys):
    monkeypatch.setattr("jaxrl.training.groups.memory_per_device", lambda count: 1)
    config = dataclasses.replace(CONFIG, env_options={"terminate_at": 150})
    found = jaxrl.sweep(config, tmp_path, seeds=7, env=Poisoned())
    assert "batch 2 of 2" in capsys.readouterr().err
    assert compiles.count("jit(_advance_all)") == 1
    for member in found.members:
        assert member.diverged_at == 640
        assert checkpoints.saved_steps(member.run_dir) == [576]


@pytest.mark.slow
def test_other_settings_and_host_environments_take_turns(tmp_path):
    found = jaxrl.sweep(CONFIG, tmp_path, vary={"env_options.length": [2, 40]}, env=Probe)
    assert [x.settings for x in found.members] == [{"env_options.length": n} for n in (40, 2)]
    assert read_csv(found.members[0].run_dir)["episode_length"].min() >= 40


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:tune_cpu")
def test_the_command_extends_a_stored_sweep(tmp_path, capsys):
    """`format_1_sweep` is never written again."""
    source = STORED / "format_1_sweep"
    folder = shutil.copytree(source, tmp_path / "sweep")
    before = stored(folder)
    (first,) = (x.parent for x in folder.glob("*/run.json"))
    line = f"sweep {first} --vary gamma=0.9 --seeds 2 --run-dir"
    assert main([*line.split(), str(folder)]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[4] == "2"
    assert len(before) == 1 and before.items() < stored(folder).items()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": 10**12}, "over 4,096 members"),
        ({"seeds": itertools.count()}, "over 4,096 members"),
        ({"seeds": 100, "vary": {"gamma": np.linspace(0, 1, 50)}}, "over 4,096 members"),
        ({"seeds": 0}, "seeds is 0, but must be at least 1"),
        ({"seeds": [1, 1]}, "same value twice"),
        ({"vary": {"gama": [0.5]}}, "did you mean 'gamma'"),
        ({"vary": {"gamma": 0.5}}, "needs a list of values"),
        ({"vary": {"gamma": [0.5, 2]}}, "gamma is 2, but must be at most 1"),
        ({"vary": {"seed": [1]}}, "give those as seeds"),
        ({"vary": {"env": ["CartPole-v1", "Nope"]}}, "unknown env 'Nope'"),
        ({"vary": {"env": ["CartPole-v1"]}, "env": Probe}, "you passed your own"),
        ({"vary": {"hidden_sizes": [[4]]}, "network": MLP()}, "hidden_sizes has no effect"),
        ({"vary": {"anneal_learning_rate": [True]}, "optimizer": optax.sgd(1)}, "has no effect"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(options, message, tmp_path):
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.sweep(CONFIG, tmp_path / "sweep", **options)
    assert not list(tmp_path.iterdir())


def test_names_are_safe_distinct_and_plain(tmp_path):
    values = ["../up", "a", "A", "=1+1", "\x1b[2J\n", "x" * 300]
    points = grid.expand(CONFIG, 1, {"env_options.note": values, "gamma": np.float32([0.9])})
    assert len({point.name.lower() for point in points}) == len(values)
    assert all(len(x.name) < 200 and "/" not in x.name and x.config.gamma == 0.9 for x in points)
    found = results.ranked(
        [jaxrl.Member(tmp_path / x.name, x.settings, 0, math.nan, 1) for x in points]
    )
    results.write_table(tmp_path, found)
    text = (tmp_path / "results.csv").read_text()
    assert ",'=1+1," in text
    assert "\x1b" not in text + str(found)
    assert_same(len(str(found).splitlines()), 1 + len(values))
