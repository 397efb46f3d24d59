import csv
import json

import numpy as np
import pytest

import jaxrl
from jaxrl.cli import main
from tests.helpers import python
from tests.plots.test_plot import legend, write_run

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
    """Two scores 2 apart have a standard error of 1, and Student's factor is then 12.71."""
    assert jaxrl.table(runs, normalize=RANGES).splitlines() == [
        "| Algorithm     | Acrobot-v1          | CartPole-v1        | IQM (normalised score) |",
        "| ------------- | ------------------- | ------------------ | ---------------------- |",
        "| ppo gamma=0.5 | -3.00 ± 12.71 (n=2) | 7.00 ± 12.71 (n=2) | 0.700 (0.600 to 0.800) |",
        "| ppo gamma=0.9 | -7.00 ± 12.71 (n=2) | 3.00 ± 12.71 (n=2) | 0.300 (0.200 to 0.400) |",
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
    write_run(runs / "long", [0, 3, 9], gamma=0.9, seed=2)
    assert main(["table", str(runs)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "differ in length" in line and line.endswith("--until-step 200")
    assert main(["table", str(runs), "--until-step", "200"]) == 0
    assert "3.00 ± 2.48 (n=3)" in capsys.readouterr().out


def test_labels_stay_text(runs):
    labelled = {r"=a_b|c & 5% \x <i>": runs / "CartPole-v1-0.5-0"}
    lines = {x: jaxrl.table(labelled, format=x).splitlines() for x in ("Markdown", "latex", "csv")}
    assert lines["Markdown"][2].startswith(r"| =a\_b\|c \& 5% \\x \<i\> | 6.00 (n=1) ")
    escaped = r"=a\_b\textbar{}c \& 5\% \textbackslash{}x \textless{}i\textgreater{} & 6.00 (n=1)"
    assert lines["latex"][4].startswith(escaped)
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
