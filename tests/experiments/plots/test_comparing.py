import csv
import json
import shutil

import numpy as np
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.experiments.plots.latex import escaped
from tests.experiments.plots.test_plot import legend, write_run
from tests.helpers import python

RANGES = {"CartPole-v1": (0, 10), "Acrobot-v1": (-10, 0)}

RLIABLE = """
import json, sys
import numpy as np
from rliable import library, metrics
np.random.seed(0)
x, y, thresholds = map(np.array, json.loads(sys.argv[1]))
found = [
    library.get_interval_estimates({0: x}, lambda x: metrics.aggregate_iqm(x)[None], reps=2000),
    library.create_performance_profile({0: x}, thresholds, reps=2000),
    library.get_interval_estimates({0: (x, y)}, metrics.probability_of_improvement, reps=1000),
]
print(json.dumps([[np.ravel(value[0]).tolist(), *ends[0].tolist()] for value, ends in found]))
"""


@pytest.mark.slow
def test_the_statistics_agree_with_rliable():
    x, y = np.random.default_rng(0).normal([0, 1, 3], size=(2, 10, 3)).round(1)  # with ties
    thresholds = [-1, 0, x[0, 1], 2.5]
    done = python("-c", RLIABLE, json.dumps([x.tolist(), y.tolist(), thresholds]))
    assert done.returncode == 0, done.stderr
    ours = [
        jaxrl.interquartile_mean(x.T),
        jaxrl.performance_profile(x.T, thresholds),
        jaxrl.probability_of_improvement(x.T, y.T),
    ]
    for (value, *ends), (their_value, *their_ends) in zip(
        ours, json.loads(done.stdout), strict=True
    ):
        np.testing.assert_allclose(np.ravel(value), their_value, 1e-9)
        np.testing.assert_allclose(np.ravel(ends), np.ravel(their_ends), atol=0.04)


def test_tasks_weigh_alike_whatever_their_seeds():
    assert jaxrl.performance_profile([[1], [0, 0, 0, 2]], [0, 1]).value.tolist() == [0.625, 0.125]
    assert jaxrl.probability_of_improvement([[1], [0, 2]], [[0, 1], [3]]).value == 0.375


@pytest.fixture
def runs(tmp_path):
    for env, start in [("CartPole-v1", 0), ("Acrobot-v1", -10)]:
        for gamma, ends in [(0.9, [2, 4]), (0.5, [6, 8])]:
            for seed, end in enumerate(ends):
                folder = tmp_path / "runs" / f"{env}-{gamma}-{seed}"
                write_run(folder, [start, start + end], env=env, gamma=gamma, seed=seed)
    return tmp_path / "runs"


def test_a_table_worked_on_paper(runs):
    """A quarter of the resamples of two scores have the lesser twice, and a quarter the greater."""
    lines = jaxrl.table(runs, normalize=RANGES).splitlines()
    assert [" ".join(line.split()) for line in lines[:1] + lines[2:]] == [
        "| Algorithm | Acrobot-v1 | CartPole-v1 | IQM (normalised score) |",
        "| ppo gamma=0.5 | -3.00 (-4.00 to -2.00) (n=2) | 7.00 (6.00 to 8.00) (n=2) | "
        "0.700 (0.600 to 0.800) |",
        "| ppo gamma=0.9 | -7.00 (-8.00 to -6.00) (n=2) | 3.00 (2.00 to 4.00) (n=2) | "
        "0.300 (0.200 to 0.400) |",
        "",
        r"Mean over n seeds of episode\_return in the final evaluation. "
        "Ranges are 95% bootstrap intervals.",
    ]


@pytest.mark.parametrize("normalize", [None, RANGES, "none"])
def test_the_figure_the_table_and_the_arrays_have_the_same_scores(runs, normalize):
    rows = list(csv.DictReader(jaxrl.table(runs, format="csv", normalize=normalize).splitlines()))
    figure = jaxrl.plot(runs, normalize=normalize, profile=True, improvement=True)
    results = jaxrl.load_results(runs, normalize=normalize)
    for row, text, label in zip(rows, figure.axes[3].texts, results.labels, strict=True):
        middle = jaxrl.interquartile_mean(results.scores(label, normalized=True))
        assert [float(row[x]) for x in ("iqm", "iqm low", "iqm high")] == list(middle)
        assert text.get_text() == "{:.3g} ({:.3g} to {:.3g})".format(*middle)
    assert figure.axes[4].lines[0].get_ydata()[[0, -1]].tolist() == [1, 0]
    assert figure.axes[5].texts[0].get_text() == "ppo gamma=0.5\nbeats ppo gamma=0.9: 1 (1 to 1)"
    steps, values = results.curves("ppo gamma=0.9", "CartPole-v1")
    assert (steps.tolist(), values.tolist()) == ([100, 200], [[0, 2], [0, 4]])


def test_best_keeps_each_groups_best_setting_and_none_that_diverged(runs):
    assert legend(jaxrl.plot(runs, best=True)) == ["ppo gamma=0.5 (2 runs)"]
    assert jaxrl.load_results({"Ours": runs}, best=True, metric="min:episode_return").labels == [
        "Ours gamma=0.9"
    ]
    (runs / "Acrobot-v1-0.5-1/score.json").write_text('{"score": null, "diverged_at": 250}')
    results = jaxrl.load_results(runs, best=True)
    assert np.array(results.scores("ppo best on each env")).tolist() == [[-8, -6], [6, 8]]
    with pytest.raises(jaxrl.ConfigError, match=r"0\.5-1 diverged at step 250"):
        jaxrl.table(runs)


def test_runs_of_unequal_length_are_refused_with_the_fix(runs, capsys):
    write_run(runs / "long", [0, 3, 9], gamma=0.9, seed=2, total_steps=200)
    assert main(["table", str(runs)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "differ in length" in line and line.endswith("--metric episode_return --until-step 200")
    assert main(["table", str(runs), "--until-step", "200"]) == 2
    assert "no checkpoint or evaluation at step 200" in capsys.readouterr().err
    assert main(["table", str(runs), *line.split()[-4:]]) == 0
    assert "3.00 (2.00 to 4.00) (n=3)" in capsys.readouterr().out


def test_labels_stay_text(runs):
    labelled = {r"=a_b|c & 5% \x <i>": runs / "CartPole-v1-0.5-0"}
    lines = {x: jaxrl.table(labelled, format=x).splitlines() for x in ("Markdown", "latex", "csv")}
    assert lines["Markdown"][2].startswith(r"| =a\_b\|c \& 5% \\x \<i\> | 6.00 (n=1) ")
    shown = r"=a\_b\textbar{}c \& 5\% \textbackslash{}x \textless{}i\textgreater{} & 6.00 (n=1)"
    assert lines["latex"][4].startswith(shown)
    assert lines["csv"][1].startswith(r"'=a_b|c & 5% \x <i>,6.0,,,1,")


def test_a_scale_comes_from_flags_or_a_file_as_people_type_it(runs, capsys):
    file = runs.parent / "scale.toml"
    file.write_bytes(
        '\r\n"cartpole-V1" = [0, 10]\r\n\r\nAcrobot-v1 = [-10.0, 0]\r\n'.encode("utf-8-sig")
    )
    for words in ([str(file)], ["CartPole-v1=0,10", "Acrobot-v1=-10,0"]):
        assert main(["table", str(runs), "--normalize", *words]) == 0
        assert capsys.readouterr().out == jaxrl.table(runs, normalize=RANGES)
    for normalize, message in [
        ({"CartPole-v1": (0, 1)}, "0 entries for 'Acrobot-v1'"),
        (RANGES | {"Acrobot-v1": (0, -10)}, "put the lesser score first"),
        ("nowhere.toml", "is no file"),
    ]:
        with pytest.raises(jaxrl.ConfigError, match=message):
            jaxrl.table(runs, normalize=normalize)


def test_a_label_may_hold_what_a_path_does(tmp_path, capsys):
    run = write_run(tmp_path / "gamma=0.9,seed=0", [1, 2])
    for label in ("lr=0.1", "PPO w/ noise", "a/b=c"):
        assert main(["table", f"{label}={run}", str(run), "--format", "csv"]) == 0
        rows = csv.DictReader(capsys.readouterr().out.splitlines())
        assert [row["algorithm"] for row in rows] == [label, "ppo"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a--b---c", "a-{}-b-{}-{}-c"),
        ("\"a\" 'b'", r"\texttt{\char34}a\texttt{\char34} \textquotesingle{}b\textquotesingle{}"),
        ("!`", r"!\textasciigrave{}"),
        ("TD(\u03bb) \u03a3\u0391\u03c9", r"TD($\lambda$) $\Sigma$A$\omega$"),
        ("\u00b5 \u03b2\u2081 \u2264 -1", r"$\mu$ $\beta$\textsubscript{1} $\leq$ $-$1"),
    ],
)
def test_latex_shows_a_label_as_it_was_typed(text, expected):
    assert escaped(text) == expected


def test_a_copy_of_a_run_is_no_further_seed(tmp_path):
    shutil.copytree(write_run(tmp_path / "run", [1, 2]), tmp_path / "backup")
    assert "(n=1)" in jaxrl.table(tmp_path)
    assert legend(jaxrl.plot(tmp_path)) == ["ppo (1 run)"]
    other = write_run(tmp_path / "other", [1, 3])
    for show in (jaxrl.table, jaxrl.plot):
        with pytest.raises(jaxrl.ConfigError, match="same settings and seed, but different logs"):
            show(tmp_path)
    assert jaxrl.load_results({"a": tmp_path / "run", "b": other}).labels == ["a", "b"]


def test_a_seed_that_is_repeated_on_more_devices_has_its_own_row(tmp_path):
    write_run(tmp_path / "a", [1, 2])
    write_run(tmp_path / "b", [1, 3], seed=1, num_devices=2)
    assert jaxrl.load_results(tmp_path).labels == ["ppo"]
    write_run(tmp_path / "c", [1, 4], num_devices=2)
    assert jaxrl.load_results(tmp_path).labels == ["ppo num_devices=1", "ppo num_devices=2"]


def test_a_given_label_pools_no_settings(runs):
    results = jaxrl.load_results({"Ours": runs})
    assert results.labels == ["Ours gamma=0.5", "Ours gamma=0.9"]
    assert np.shape(results.scores("Ours gamma=0.5")) == (2, 2)
    with pytest.raises(jaxrl.ConfigError, match="differ in gamma would share the label"):
        jaxrl.table({"Ours": runs, "Ours gamma=0.5": runs / "CartPole-v1-0.9-0"})


def test_a_run_that_has_not_finished_has_no_score(tmp_path):
    run = write_run(tmp_path / "run", [1, 2], total_steps=6000)
    for options in ({}, {"metric": "episode_return"}, {"best": True}, {"until_step": 3000}):
        with pytest.raises(jaxrl.ConfigError, match="only 200 of its 6,000 steps"):
            jaxrl.table(run, **options)
    with pytest.raises(jaxrl.ConfigError, match="only 200 of"):
        jaxrl.plot(run, profile=True)
    (note,) = jaxrl.plot(run, aggregate=True).axes[2].texts
    assert note.get_text().startswith("No final score")
    assert "2.00 (n=1)" in jaxrl.table(run, until_step=200)


def test_a_metric_that_is_lost_early_is_not_scored_there(tmp_path):
    write_run(tmp_path / "a", [1] * 10, gamma=0.5)
    write_run(tmp_path / "b", [9] + [np.nan] * 9, gamma=0.9)
    with pytest.raises(jaxrl.ConfigError, match="b has no finite episode_return in the last tenth"):
        jaxrl.table(tmp_path, metric="episode_return")
    assert jaxrl.load_results(tmp_path, metric="episode_return", best=True).labels == [
        "ppo gamma=0.5"
    ]
