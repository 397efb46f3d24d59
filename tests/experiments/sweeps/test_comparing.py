"""Several algorithms and presets in one sweep, watching its members, and scoring it again."""

import csv
import dataclasses
from unittest import mock

import numpy as np
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.core.config.loading import to_toml
from jaxrl.experiments.sweeps.grid import expand
from tests.helpers import assert_same, small
from tests.runs.folders import read_csv


def test_another_algorithm_takes_the_given_settings_and_its_own_defaults():
    source = {"algorithm": "ppo", "learning_rate": 1e-3, "num_epochs": 2, "env": "Acrobot-v1"}
    points = expand(source, 1, {"algorithm": ["ppo", "a2c"], "clip_range": [0.1, 0.3]})
    assert [point.name for point in points] == [
        "algorithm=ppo,clip_range=0.1,seed=0",
        "algorithm=ppo,clip_range=0.3,seed=0",
        "algorithm=a2c,seed=0",
    ]
    assert points[2].config == jaxrl.a2c.Config(learning_rate=1e-3, env="Acrobot-v1")


RIVALS = {"algorithm": ["ppo", "dqn"]}


def test_a_rival_takes_nothing_that_was_tuned_for_another_algorithm(tmp_path):
    for preset in ("ppo/cartpole", "ppo/pendulum", "a2c/salina"):
        config = jaxrl.load_config(preset)
        task = {name: getattr(config, name) for name in ("env", "env_options", "total_steps")}
        (tmp_path / "copy.toml").write_text(to_toml(config))
        for source in (preset, tmp_path / "copy.toml", config):
            rival = expand(source, 1, RIVALS)[1].config
            assert rival == jaxrl.dqn.Config(**task, seed=config.seed)
        changed = dataclasses.replace(config, gamma=0.123, seed=5)
        assert expand(changed, 1, RIVALS)[1].config == jaxrl.dqn.Config(**task, gamma=0.123, seed=5)
    built = jaxrl.ppo.Config(num_envs=12, total_steps=60_000)
    assert expand(built, 1, RIVALS)[1].config == jaxrl.dqn.Config(num_envs=12, total_steps=60_000)


def test_a_rival_takes_the_commands_flags(monkeypatch):
    monkeypatch.setattr("jaxrl.cli.sweep.tune_cpu_for", tune := mock.Mock(side_effect=EOFError))
    line = "sweep ppo/cartpole --vary algorithm=ppo,dqn --gamma 0.5 --total-steps 9000"
    with pytest.raises(EOFError):
        main(line.split())
    assert tune.call_args.args[0][1] == jaxrl.dqn.Config(gamma=0.5, total_steps=9000)


def test_presets_and_a_plain_list_of_settings():
    variants = [{"gamma": 0.9, "num_envs": 2}, {"gamma": "linear(0.9, 1)"}]
    points = expand(["ppo/cartpole", "a2c/cartpole"], [7], None, variants)
    assert [(x.settings["preset"], x.config.num_envs, str(x.config.gamma)) for x in points] == [
        ("ppo/cartpole", 2, "0.9"),
        ("ppo/cartpole", 4, "linear(0.9, 1.0)"),
        ("a2c/cartpole", 2, "0.9"),
        ("a2c/cartpole", 8, "linear(0.9, 1.0)"),
    ]


@pytest.mark.parametrize(
    ("vary", "variants", "message"),
    [
        ({"algorithm": ["ppo", "a2cc"]}, None, "did you mean 'a2c'"),
        ({"algorithm": ["a2c", "impala"], "clip_range": [1]}, None, "setting 'clip_range'"),
        ({"gamma": [1]}, [{"gamma": 0}], "in both vary and variants"),
        (None, {"gamma": 0}, "must be a list of dicts"),
        (None, [{"gamma": 0}, {"gamma": 0.0}], "same value twice"),
    ],
)
def test_wrong_lists_are_refused(vary, variants, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        expand("ppo/cartpole", 1, vary, variants)


@pytest.mark.slow
def test_members_are_watched_evaluated_stopped_and_ranked_by_any_metric(tmp_path):
    config, kept = small(jaxrl.a2c, 8, num_logs=4, learning_rate=0.05), {}

    def watch(row, run):
        if run.config.entropy_coef == 0 and "eval/episode_return" in row:
            kept[run.run_dir] = run.policy
            run.stop()

    options = {
        "callback": watch,
        "eval_every_steps": 256,
        "eval_episodes": 3,
        "rank_by": "min:entropy",
    }
    found = jaxrl.sweep(config, tmp_path, vary={"entropy_coef": [10, 0]}, **options)
    stopped, whole = found.members
    assert stopped.score < whole.score and "entropy  std" in str(found)
    for member, steps in [(stopped, [256]), (whole, [256, 512])]:
        assert read_csv(member.run_dir, "evaluations.csv")["step"].tolist() == steps
        metrics = read_csv(member.run_dir)
        assert (metrics["step"][-1], metrics["entropy"][-1]) == (
            steps[-1],
            np.float32(member.score),
        )
    assert_same(jaxrl.load_policy(stopped.run_dir), kept[stopped.run_dir])


@pytest.mark.slow
def test_from_two_configs_to_a_table(tmp_path, capsys):
    def run(command):
        assert main(command.split()) == 0
        return capsys.readouterr().out

    def scores():
        rows = csv.DictReader((tmp_path / "runs/results.csv").read_text().splitlines())
        return {row["run"]: float(row["score"]) for row in rows}

    for algorithm in (jaxrl.a2c, jaxrl.impala):
        (tmp_path / f"{algorithm.Config.algorithm}.toml").write_text(to_toml(small(algorithm)))
    sources, runs = f"{tmp_path}/a2c.toml {tmp_path}/impala.toml", tmp_path / "runs"
    line = f"sweep {sources} --seeds 2 --variant gamma=0.9 --eval-episodes 3 --run-dir {runs}"
    assert main(f"{line} --plot {tmp_path}/both.doc".split()) and not runs.exists()
    run(f"{line} --plot {tmp_path}/both.svg")
    assert "impala" in (tmp_path / "both.svg").read_text()
    first = scores()
    assert len(first) == 4 and "impala" in run(f"eval {runs} --num-episodes 3 --save")
    assert scores() == first
    run(
        f"eval {runs} --num-episodes 3 --max-steps 9999 --env-options max_steps_in_episode=5 --save"
    )
    rows = run(f"table {runs} --metric score").splitlines()[2:-2]
    assert [row.split("|")[2].strip() for row in rows] == ["5.00 (5.00 to 5.00) (n=2)"] * 2
    assert "5.00 (5.00" not in run(f"table {runs}")
