"""What released code has stored opens whole. Nothing in `stored/` is ever written again."""

import dataclasses
import json
import shutil
import tomllib

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.core.config.loading import to_toml
from jaxrl.core.readings import Reading
from jaxrl.runs.store.folder import read_run
from tests.experiments.searches.test_tune import kill_after
from tests.helpers import STORED, assert_same
from tests.runs.folders import contents, read_csv

# What the code that stored each run gave for it: half way, and then trained on to the end.
FIGURES = json.loads((STORED / "format_1_figures.json").read_text())
RUNS = [x.parent for x in sorted(STORED.rglob("run.json")) if x.parent.name != "format_1_own"]


@pytest.mark.parametrize("folder", RUNS, ids=lambda x: x.name)
def test_a_stored_config_keeps_its_settings_and_turns_nothing_new_on(folder):
    stored, config = tomllib.loads((folder / "config.toml").read_text()), read_run(folder)[0]
    now = tomllib.loads(to_toml(config))
    inert = {"format_version", "env_version"} | (
        {"value_range"} if stored.get("num_atoms") == 1 else set()
    )
    assert all(now[name] == stored[name] for name in stored.keys() - inert)
    assert set(Reading._fields) - set(config.env_reading) == (
        {"plain_spaces", "fresh_wrappers", "no_horizons", "no_fire"}
        if "env_version" in stored
        else set()
    )
    assert config.normalize_pixels == config.normalize_observations
    assert now.get("clip_rewards") == now.get("normalize_returns")
    assert not now.get("normalize_rewards")
    assert jaxrl.load_config(folder) == jaxrl.load_config(folder / "config.toml") == config
    assert jaxrl.load_config(now) == config


def test_a_typed_config_gets_todays_defaults_and_a_later_one_is_refused():
    assert jaxrl.load_config({"format_version": 1, "algorithm": "dqn"}) == jaxrl.dqn.Config()
    with pytest.raises(jaxrl.ConfigError, match=r"format_version 3.*upgrade jaxrl"):
        jaxrl.load_config({"format_version": 3, "algorithm": "dqn"})


@pytest.mark.parametrize("name", FIGURES)
def test_a_stored_policy_plays_as_it_did_and_has_values_in_the_tasks_units(name):
    policy = jaxrl.load_policy(STORED / f"format_1_{name}")
    space, carry = policy.spec.observation, policy.initial_carry()
    seen = np.linspace(0, 1e-3, space.size, dtype=np.float32).reshape(space.shape)
    distribution, learned = policy._play(seen, carry, 0.0)[1]
    np.testing.assert_allclose(distribution[0], FIGURES[name]["outputs"], 1e-4, 1e-7)
    assert learned == pytest.approx(FIGURES[name]["value"], 1e-4)
    value = policy.value(seen, carry)
    if name == "normalised":
        assert 0.05 < value / learned < 0.5  # the deviation of a random policy's returns
    elif name == "sac":
        assert 0 < abs(value) < 5  # of a critic that has hardly begun
    else:
        assert value == pytest.approx(learned / (0.1 if name == "pqn" else 1))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning:jaxrl")
@pytest.mark.parametrize("name", FIGURES)
def test_naming_a_stored_run_trains_it_on_as_its_own_release_would(name, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxrl.cli.train.tune_cpu_for", lambda configs, num_runs: None)
    folder = shutil.copytree(STORED / f"format_1_{name}", tmp_path / "run")
    config = read_run(folder)[0]
    assert main(["train", str(folder), "--eval-episodes", "0"]) == 0
    assert read_csv(folder)["loss"].tolist() == pytest.approx(FIGURES[name]["losses"], 1e-3)
    assert read_run(folder)[0] == config and not list(folder.glob("replaced"))
    assert jaxrl.fit(folder, folder).metrics["step"][-1] == 256


def test_a_typed_env_version_is_the_reading_that_it_stood_for():
    first, second = (jaxrl.load_config({"algorithm": "ppo", "env_version": x}) for x in (1, 2))
    assert "no_fire" in set(first.env_reading) - set(second.env_reading)
    assert "unscaled_heads" in second.env_reading
    with pytest.raises(jaxrl.ConfigError, match="unknown ppo setting 'env_version'"):
        jaxrl.load_config({"algorithm": "ppo", "env_version": 7})


def test_a_users_algorithm_whose_name_is_now_built_in_opens_under_another(tmp_path):
    config = shutil.copytree(STORED / "format_1_a2c", tmp_path / "run") / "config.toml"
    config.write_text(config.read_text().replace('"a2c"', '"dqn"'))
    with pytest.raises(jaxrl.ConfigError, match="'dqn' is built in; name yours 'own_dqn'"):
        jaxrl.extend.register_algorithm(
            type("Mine", (jaxrl.a2c.Config,), {"algorithm": "dqn"}), jaxrl.a2c.build
        )
    with pytest.raises(jaxrl.ConfigError, match="unknown algorithm 'own_dqn'"):
        jaxrl.load_policy(config.parent)
    mine = type("Mine", (jaxrl.a2c.Config,), {"algorithm": "own_dqn"})
    jaxrl.extend.register_algorithm(mine, jaxrl.a2c.build)
    assert type(read_run(config.parent)[0]) is mine
    assert_same(*(jaxrl.load_policy(x).params for x in (config.parent, STORED / "format_1_a2c")))


def test_a_changed_default_is_refused_with_the_way_to_go_on(tmp_path):
    folder = shutil.copytree(STORED / "format_1_pqn", tmp_path / "run")
    before = contents(folder)
    with pytest.raises(jaxrl.ConfigError, match=f"returns was False.*`jaxrl train {folder}`"):
        jaxrl.fit(jaxrl.load_config(folder, normalize_returns=True), folder)
    assert {name: contents(folder)[name] for name in before} == before


def test_a_named_run_may_not_choose_a_module_to_import(tmp_path, capsys):
    folder = shutil.copytree(STORED / "format_1_pqn", tmp_path / "run")
    text = (folder / "config.toml").read_text()
    (folder / "config.toml").write_text(text.replace("CartPole", "gymnasium:no_such_lab:Rig"))
    for run_dir in (folder, tmp_path / "new"):
        with pytest.raises(jaxrl.ConfigError, match="may not choose a module"):
            jaxrl.fit(folder, run_dir)
    assert main(["train", str(folder)]) == 2
    assert "may not choose a module" in capsys.readouterr().err


@pytest.mark.slow
def test_a_stored_sweep_takes_another_seed_with_its_members_settings(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxrl.cli.sweep.tune_cpu_for", lambda configs, num_runs: None)
    folder = shutil.copytree(STORED / "format_1_sweep", tmp_path / "sweep")
    first, flags = folder / "gamma=0.9,seed=432", ["--seeds", "2", "--vary", "gamma=0.9"]
    assert main(["sweep", str(first), "--run-dir", str(folder), *flags]) == 0
    added = read_run(folder / "gamma=0.9,seed=433")[0]
    assert added == dataclasses.replace(read_run(first)[0], seed=433)


@pytest.mark.slow
def test_a_stored_search_goes_on_with_its_unfinished_trials(tmp_path, monkeypatch):
    folder = shutil.copytree(STORED / "format_1_search", tmp_path / "search")
    with np.load(folder / "unfinished.npz") as arrays:
        begun = {x["number"]: x["scores"] for x in json.loads(arrays["trials"].item())}
    rounds = kill_after(monkeypatch, 99)
    options = {"trials": 4, "seeds": 1, "final_seeds": 0, "rounds": 2, "eval_episodes": 2}
    search = {"learning_rate": "log(1e-3, 1e-1)"}
    found = jaxrl.tune(folder / "base.toml", folder, search, trials_at_once=2, **options)
    assert rounds[0] == [len(x) for x in begun.values()] and min(rounds[0]) > 0
    assert not {"unfinished.npz", "checkpoints"} & {x.name for x in folder.iterdir()}
    assert len(found.trials) == 4 and all(np.isfinite(x.score) for x in found.trials)
    base = jaxrl.load_config(STORED / "format_1_search/base.toml")
    assert dataclasses.replace(found.config, learning_rate=base.learning_rate) == base


@pytest.mark.slow
def test_a_run_that_scales_rewards_starts_from_one_that_did_not(tmp_path):
    source = STORED / "format_1_sac"
    config = jaxrl.load_config(source, normalize_rewards=True, learning_rate=0.0)
    started = jaxrl.fit(config, tmp_path, init_from=source).policy.params
    jax.tree.map(
        np.testing.assert_array_equal, started.weights, jaxrl.load_policy(source).params.weights
    )
    assert 1 < started.reward_unit < 17  # Pendulum's rewards are from -16.3 to 0.
