import csv
import dataclasses

import jax
import numpy as np
import optuna
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.core.config.loading import to_toml
from jaxrl.core.criteria import Criterion
from jaxrl.experiments.searches import studies
from jaxrl.experiments.searches.outputs import Record, best_first
from jaxrl.experiments.searches.ranges import Range
from jaxrl.experiments.searches.trials import Trainer
from tests.helpers import KEY, Constant, assert_close, small
from tests.hosted import Probe

# Its loss is -entropy_coef * log 2, whatever happens.
FLAT = small(jaxrl.a2c, 7, policy_coef=0, value_coef=0, learning_rate=0)
QUIET = {"progress": False, "final_seeds": 0, "eval_episodes": 3}


def kill_after(monkeypatch, rounds):
    advance, calls = Trainer.advance, []

    def dying(self, trials):
        calls.append([len(x.scores) for x in trials])
        if len(calls) == rounds + 1:
            raise KeyboardInterrupt
        advance(self, trials)

    monkeypatch.setattr(studies, "SECONDS_PER_SAVE", 0)
    monkeypatch.setattr(Trainer, "advance", dying)
    return calls


@pytest.mark.slow
def test_pruned_trials_make_room_and_floats_never_compile_again(tmp_path, compiles, monkeypatch):
    rounds = kill_after(monkeypatch, 99)
    options = {
        "trials": 9,
        "rounds": 3,
        "trials_at_once": 3,
        "rank_by": "min:loss",
        "env": Constant(),
    }
    options["pruner"] = optuna.pruners.ThresholdPruner(upper=-np.log(2))
    found = jaxrl.tune(FLAT, tmp_path, {"entropy_coef": "log(0.1, 10)"}, **options, **QUIET)

    for trial in found.trials:
        coefficient = trial.settings["entropy_coef"]
        assert trial.score == pytest.approx(-coefficient * np.log(2), 1e-3)
        assert (trial.state, trial.rounds) == (
            ("complete", 3) if coefficient > 1 else ("pruned", 1)
        )
    assert found.config.entropy_coef == max(x.settings["entropy_coef"] for x in found.trials)
    assert any(len(set(positions)) > 1 for positions in rounds)
    assert sum("_advance_all" in name for name in compiles) == 1
    rows = list(csv.DictReader((tmp_path / "trials.csv").read_text().splitlines()))
    assert [float(row["score"]) for row in rows] == [x.score for x in found.trials]
    assert jaxrl.load_config(tmp_path / "best.toml") == found.config


@pytest.mark.slow
def test_a_trial_is_its_runs_and_the_winner_is_scored_on_other_seeds(tmp_path, capsys):
    config, envs = (
        small(jaxrl.a2c, 7, env_options={"max_steps_in_episode": 30}),
        ["CartPole-v1", "Acrobot-v1"],
    )
    (tmp_path / "a.toml").write_text(to_toml(config))
    flags = "--search learning-rate=uniform(0.01,0.1) gamma=0.5,0.9 --trials 2 --final-seeds 2"
    flags += (
        f" --eval-episodes 3 --envs {' '.join(envs)} --normalize CartPole-v1=0,30 Acrobot-v1=-40,0"
    )
    assert (
        main(["tune", str(tmp_path / "a.toml"), *flags.split(), "--run-dir", str(tmp_path / "s")])
        == 0
    )
    best = next(csv.DictReader((tmp_path / "s/trials.csv").read_text().splitlines()))
    winner = jaxrl.load_config(tmp_path / "s/best.toml")

    def alone(seed):
        key = jax.random.key(seed)
        options = {"num_episodes": 3, "env_options": config.env_options}
        return jaxrl.evaluate(
            train(key).policy, envs[0], jax.random.fold_in(key, 1), **options
        ).returns

    train = jaxrl.a2c.make_train(winner)
    # No policy swings Acrobot up in 30 steps.
    assert float(best["score"]) == pytest.approx((np.mean([alone(0), alone(1)]) / 30 + 0.25) / 2)
    final = jaxrl.load_results(tmp_path / f"s/trial-{best['trial']}", metric="score")
    assert {run.settings["seed"] for run in final.runs} == {2, 3}
    score = (final.scores("a2c")[final.envs.index(envs[0])].mean() / 30 + 0.25) / 2
    assert f"score on 2 fresh seeds: {score:.5g} " in capsys.readouterr().out
    assert (tmp_path / "s/trials.png").stat().st_size > 0


@pytest.mark.slow
def test_a_killed_search_resumes_and_takes_more_trials(tmp_path, monkeypatch):
    def tune(search="log(1e-3, 1e-1)", trials=2):
        options = {"trials": trials, "trials_at_once": 2, "rounds": 3}
        return jaxrl.tune(
            small(jaxrl.a2c, 7), tmp_path, {"learning_rate": search}, **options, **QUIET
        )

    rounds = kill_after(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        tune()
    with (tmp_path / "optuna.log").open("a") as file:
        file.write('{"op_code": 4, "wor')
    with pytest.raises(jaxrl.ConfigError, match=r"holds a different search \(search was"):
        tune("log(1e-4, 1e-1)")
    found = tune(trials=3)
    assert rounds[2:5] == [[2, 2], [2, 2], [0]]
    assert len({x.settings["learning_rate"] for x in found.trials if x.state == "complete"}) == 3


@pytest.mark.slow
def test_a_population_resumes_and_its_schedule_repeats_the_winner(tmp_path, monkeypatch):
    config = small(jaxrl.a2c, 9)
    options = {"trials": 4, "seeds": 1, "rounds": 4, "population": True, "rank_by": "min:entropy"}
    search = {"learning_rate": "log(1e-3, 2e-2)", "entropy_coef": [0.0, 0.01, 0.02]}
    whole = jaxrl.tune(config, tmp_path / "a", search, **options, **QUIET)
    kill_after(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        jaxrl.tune(config, tmp_path / "b", search, **options, **QUIET)
    assert jaxrl.tune(config, tmp_path / "b", search, **options, **QUIET).trials == whole.trials

    changed = next(x for x in whole.trials if len(set(x.settings["learning_rate"].values)) > 1)
    again = dataclasses.replace(whole.config, num_logs=9, **changed.settings)
    metrics = jaxrl.a2c.make_train(again)(jax.random.key(0)).metrics
    assert_close(metrics["entropy"][6:].mean(), changed.score, 1e-3)
    assert "steps(" in (tmp_path / "a/best.toml").read_text()


@pytest.mark.slow
def test_a_population_on_two_devices_trains_the_schedule_that_it_reports(tmp_path):
    options = {"trials": 4, "seeds": 1, "rounds": 4, "population": True, "rank_by": "min:entropy"}
    config, search = small(jaxrl.a2c, 7, num_devices=2), {"learning_rate": "log(1e-2, 1e-1)"}
    found = jaxrl.tune(config, tmp_path, search, **options, **QUIET)
    changed = next(x for x in found.trials if len(set(x.settings["learning_rate"].values)) > 1)
    train = jaxrl.a2c.make_train(dataclasses.replace(found.config, num_logs=1, **changed.settings))
    last_round = train(KEY, state=train(KEY, until_step=3 * config.steps_per_update).state)
    assert_close(last_round.metrics["entropy"][0], changed.score, 1e-4)


@pytest.mark.slow
def test_host_environments_other_shapes_and_divergence(tmp_path, compiles):
    search = {"hidden_sizes": [[4], [8]], "learning_rate": [0.05, 1e38]}
    texts = {"hidden_sizes": ["[4]", "[8]"], "learning_rate": ["0.05", "1e+38"]}
    options = {
        "trials": 9,
        "seeds": 1,
        "rounds": 2,
        "sampler": optuna.samplers.GridSampler(texts, 0),
    }
    found = jaxrl.tune(small(jaxrl.a2c), tmp_path, search, env=Probe, **options, **QUIET)
    assert [(x.state, x.settings["learning_rate"]) for x in found.trials] == [
        *[("complete", 0.05)] * 2,
        *[("diverged", 1e38)] * 2,
    ]
    for program in ("_open_and_update", "_act_and_record"):
        assert sum(program in name for name in compiles) == 2  # one for each shape


@pytest.mark.slow
def test_trials_stay_on_all_devices_and_a_host_trial_has_its_own_floats(tmp_path, monkeypatch):
    advance, places = Trainer.advance, []

    def watched(self, trials):
        advance(self, trials)
        places.extend(len(x.state.updates.devices()) for trial in trials for x in trial.states)

    monkeypatch.setattr(Trainer, "advance", watched)
    options = {"trials": 2, "trials_at_once": 2, "rounds": 2, "rank_by": "min:loss"} | QUIET
    for name, env in (("compiled", Constant()), ("host", Probe)):
        search = {"entropy_coef": "log(0.1, 10)"}
        for trial in jaxrl.tune(FLAT, tmp_path / name, search, env=env, **options).trials:
            assert trial.score == pytest.approx(-trial.settings["entropy_coef"] * np.log(2), 1e-2)
    assert places == [4] * 8 + [1] * 8


@pytest.fixture
def untrained(monkeypatch, tmp_path):
    """`tune`, with trials that score their `gamma` and train nothing."""

    def advance(self, trials):
        for trial in trials:
            trial.scores.append(trial.settings["gamma"])

    monkeypatch.setattr(Trainer, "advance", advance)
    monkeypatch.setattr("jaxrl.experiments.searches.outputs.draw_trials", lambda *_: None)
    return lambda search, **options: jaxrl.tune(
        FLAT, tmp_path, search, rounds=1, **options, **QUIET
    )


@pytest.mark.filterwarnings("ignore:.*not supported by `GridSampler`")
def test_a_grid_takes_the_values_of_settings(untrained):
    search = {"gamma": [0.5, 1], "hidden_sizes": [[4], [8]], "entropy_coef": "uniform(0, 1)"}
    grid = {"gamma": [0.5, 1], "hidden_sizes": [[8]], "entropy_coef": [0]}
    for wrong, message in [
        (grid | {"gamma": [0.5, 0.7]}, r"gamma = 0.7, but search has list\(0.5, 1.0\)"),
        (grid | {"entropy_coef": [2]}, "entropy_coef = 2.0, but search has uniform"),
        ({"gamma": [0.5]}, "give both the same settings"),
    ]:
        with pytest.raises(jaxrl.ConfigError, match=message):
            untrained(search, sampler=optuna.samplers.GridSampler(wrong))
    found = untrained(search, sampler=optuna.samplers.GridSampler(grid), trials_at_once=1)
    assert [x.settings for x in found.trials] == [
        {"gamma": gamma, "hidden_sizes": (8,), "entropy_coef": 0} for gamma in (1, 0.5)
    ]


@pytest.mark.filterwarnings("ignore:PartialFixedSampler is experimental")
def test_a_fixed_setting_takes_its_value(untrained):
    sampler = optuna.samplers.PartialFixedSampler({"gamma": 0.5}, optuna.samplers.RandomSampler(0))
    found = untrained({"gamma": [0.5, 0.6, 0.7]}, sampler=sampler, trials=4)
    assert {x.settings["gamma"] for x in found.trials} == {0.5}


def test_a_damaged_journal_is_named_and_loses_nothing(untrained, tmp_path):
    search, journal = {"gamma": "uniform(0, 1)"}, tmp_path / "optuna.log"
    untrained(search, trials=3)
    lines = journal.read_bytes().splitlines(True)
    for damaged, message in [
        ([*lines[:4], b"\0\xff\n", *lines[5:]], "at line 5"),
        ([*lines, b"{\n"], f"at line {len(lines) + 1}"),
        ([*lines[:4], b"[]\n", *lines[5:]], "at line 5"),
        ([*lines[:4], b'{"op_code": 5}\n', *lines[5:]], "restore it"),
        ([x for x in lines if b"param_name" not in x], "restore it"),
    ]:
        journal.write_bytes(b"".join(damaged))
        with pytest.raises(jaxrl.ConfigError, match=f"optuna.log is damaged.*{message}"):
            untrained(search, trials=4)
        assert journal.read_bytes().startswith(b"".join(damaged))
    journal.write_bytes(b"".join(lines[:4]))
    assert [x.state for x in untrained(search, trials=4).trials] == ["complete"] * 4


def test_a_finished_trial_outranks_a_pruned_one_and_a_tie_goes_to_the_quicker():
    rows = [("pruned", 900, 4, 900), ("complete", 500, 5, 300), ("complete", 500, 5, 400)]
    records = [Record(i, state, {}, *others) for i, (state, *others) in enumerate(rows)]
    assert [x.number for x in best_first(records, Criterion())] == [2, 1, 0]


def test_a_nudge_stays_in_its_range():
    assert [Range("log", (1, 2)).nudged(x, way) for x, way in [(1, 1), (1, -1), (2, 1)]] == [
        1.25,
        1,
        2,
    ]
    assert Range("uniform", (0, 10)).nudged(5, -1) == 4
    assert [Range("list", (3, 1, 2)).nudged(x, 1) for x in (1, 3)] == [2, 3]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "search is empty"),
        ("--search learning_rat=log(1e-5,1)", "did you mean 'learning_rate'"),
        ("--search gamma=uniform(0.9,1.5)", "must be at most 1; narrow the range"),
        ("--search gamma=log(0,1)", "both above 0"),
        ("--search gamma=uniform(1,0)", "the lesser first"),
        ("--search gamma=normal(0,1)", "a range is log(LOW, HIGH)"),
        ("--search gamma=0.5,2", "gamma is 2, but must be at most 1"),
        ("--search num_envs=log(4,64)", "list its values"),
        ("--search num_minibatches=4,7", "does not divide"),
        ("--search seed=1,2", "set seeds"),
        ("--search num_envs=4,8 --population", "search only numbers for float settings"),
        ("--search gamma=0,1 --rank-by entropie", "did you mean 'entropy'"),
        ("--search gamma=0,1 --rounds 999", "a run has 976 updates"),
        ("--search gamma=0,1 --envs CartPole-v1 Acrobot-v1", "--normalize ENV=LOW,HIGH"),
        ("--search gamma=0,1 --envs CartPol-v1", "did you mean 'CartPole-v1'"),
    ],
)
@pytest.mark.filterwarnings("ignore:tune_cpu has no effect")
def test_a_wrong_search_gets_one_line_and_no_folder(flags, message, tmp_path, capsys):
    assert main(["tune", "ppo/cartpole", *flags.split(), "--run-dir", str(tmp_path / "s")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "s").exists()
