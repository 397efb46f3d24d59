"""No command destroys work, a mistake is cheap, and a folder may move and have any name."""

import dataclasses
import os
import shutil

import jax
import pytest

import jaxrl
from jaxrl.runs.store import checkpoints
from jaxrl.runs.store.folder import read_run
from jaxrl.training import caching
from tests.envs.toys import Reread, toy
from tests.helpers import KEY, STORED, assert_same, small
from tests.runs.folders import contents, read_csv

CONFIG = small(jaxrl.a2c, 24, num_logs=6, env_options={"gravity": 9.0, "tau": 0.02})


@pytest.fixture(scope="module")
def _finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    jaxrl.fit(CONFIG, folder, checkpoint_every_steps=512, keep_checkpoints=10)
    return folder


@pytest.fixture
def run(_finished, tmp_path):
    return shutil.copytree(_finished, tmp_path / "project/run")


def assert_refused(folder, config, message):
    before = contents(folder)
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.fit(config, folder)
    assert contents(folder) == before


@pytest.mark.slow
def test_a_run_without_its_config_is_not_written_over(run):
    (run / "config.toml").unlink()
    assert_refused(run, small(jaxrl.ppo), "has no config.toml")


@pytest.mark.parametrize("is_old", [False, True])
def test_a_config_cut_at_any_line_is_damaged(is_old, run, tmp_path):
    folder = shutil.copytree(STORED / "format_1_ppo", tmp_path / "old") if is_old else run
    lines = (folder / "config.toml").read_text().splitlines(True)
    for count in range(len(lines)):
        (folder / "config.toml").write_text("".join(lines[:count]))
        with pytest.raises(jaxrl.ConfigError, match=r"config.toml is (damaged|not valid)"):
            read_run(folder)


def test_logs_outlive_their_checkpoints(run):
    shutil.rmtree(run / "checkpoints")
    logs = (run / "metrics.csv").read_text()
    assert_refused(run, dataclasses.replace(CONFIG, seed=1), "seed was 0")
    with pytest.warns(UserWarning, match="has logs but no checkpoint"):
        jaxrl.fit(CONFIG, run)
    assert [path.read_text() for path in run.glob("replaced/*")] == [logs]


@pytest.mark.slow
def test_checkpoints_that_were_asked_for_stay_when_fewer_are(run):
    for updates in (40, 48):
        longer = dataclasses.replace(CONFIG, total_steps=64 * updates)
        jaxrl.fit(longer, run, checkpoint_every_steps=256, keep_checkpoints=1)
    steps = checkpoints.saved_steps(run)
    assert steps[:3] == [512, 1024, 1536] and len(steps) <= 5


@pytest.mark.slow
def test_a_folder_with_no_progress_takes_corrected_settings(tmp_path):
    with pytest.raises(ZeroDivisionError):
        jaxrl.fit(small(jaxrl.ppo), tmp_path, env=toy(pay=lambda *_: 1 / 0))
    jaxrl.fit(CONFIG, tmp_path)
    assert read_run(tmp_path)[0] == CONFIG


@pytest.mark.slow
def test_total_steps_may_be_lowered_to_the_steps_done(tmp_path, monkeypatch):
    long = dataclasses.replace(CONFIG, total_steps=64 * 60)
    monkeypatch.setattr("jaxrl.training.driver.next_chunk", lambda *_: 1)
    monkeypatch.setattr("jaxrl.runs.progress.Progress.update", lambda _, x, *__: 1 / (x - 64 * 13))
    with pytest.raises(ZeroDivisionError):
        jaxrl.fit(long, tmp_path)
    monkeypatch.undo()
    assert_refused(tmp_path, dataclasses.replace(long, total_steps=64 * 12), "has done 832 already")
    result = jaxrl.fit(dataclasses.replace(long, total_steps=64 * 13), tmp_path)
    assert result.metrics["step"].tolist() == read_csv(tmp_path)["step"].tolist() == [640, 832]


def test_a_project_moves_with_a_run_that_began_from_another(run, tmp_path):
    config = dataclasses.replace(CONFIG, seed=1)
    result = jaxrl.fit(config, run.with_name("second"), init_from=run)
    copy = shutil.copytree(run.parent, tmp_path / "copy")
    assert_same(jaxrl.fit(config, copy / "second", init_from=copy / "run").policy, result.policy)
    with pytest.raises(jaxrl.ConfigError, match="init_from was"):
        jaxrl.fit(config, copy / "second", init_from=run.with_name("second"))
    moved = run.parent.rename(tmp_path / "moved")
    assert_same(jaxrl.fit(config, moved / "second", init_from=moved / "run").policy, result.policy)


@pytest.mark.parametrize("name", ["a[1] *?", "b\\c %41#", "é日", os.fsdecode(b"\xff"), "x:|y"])
def test_checkpoints_work_under_any_name(name, _finished, tmp_path):
    step, arrays = checkpoints.load_latest(_finished)
    (folder := tmp_path / name).mkdir()
    checkpoints.save(folder, step, arrays, 1)
    assert_same(checkpoints.load(folder, step), arrays)
    assert os.listdir(tmp_path) == [name]


@pytest.mark.slow
def test_a_stored_policy_reads_its_spaces_as_it_was_trained_to(tmp_path):
    """`format_1_spaces` was stopped half way, and is never written again."""
    folder = shutil.copytree(STORED / "format_1_spaces", tmp_path / "run")
    config, policy = jaxrl.load_config(folder / "config.toml"), jaxrl.load_policy(folder)
    observation = {"board": [[2, 1], [0, 2]], "cue": 3, "dials": [1, 2]}
    action, _ = policy.act(observation, policy.initial_carry(), KEY, greedy=True)
    assert action.tolist() == pytest.approx([0.11024687], 1e-5)
    assert jaxrl.evaluate(policy, Reread, KEY, num_episodes=2).lengths.tolist() == [8, 8]
    assert jaxrl.fit(config, folder, env=Reread).policy.spec == policy.spec
    started = jaxrl.fit(config, tmp_path / "new", env=Reread, init_from=folder)
    assert started.policy.spec == policy.spec


def test_a_cut_file_in_the_compilation_cache_is_replaced(tmp_path, monkeypatch, recwarn):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    ours = {"jax_persistent_cache_min_compile_time_secs": 0, "jax_compilation_cache_dir": None}
    before = {name: jax.config.values[name] for name in ours}
    caching._apply(ours)
    sizes = []
    for _ in range(2):
        with caching.compilation_cached():
            jax.jit(lambda x: x + 1).lower(1.0).compile()
        (entry,) = tmp_path.glob("jaxrl/*-cache")
        sizes.append(entry.stat().st_size)
        entry.write_bytes(entry.read_bytes()[:20])
    caching._apply(before)
    assert min(sizes) > 20 and not recwarn
