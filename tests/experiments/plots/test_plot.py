import json
import shutil

import numpy as np
import pytest
import scipy.stats

import jaxrl
from jaxrl.cli import main
from jaxrl.core.config.loading import to_toml
from jaxrl.experiments.results import statistics
from tests.helpers import STORED


def write_run(folder, returns, test=None, score=None, **settings):
    """A row for each 100 steps. It is evaluated at its end, by default as its last row."""
    folder.mkdir(parents=True)
    shutil.copy(STORED / "format_1_a2c/run.json", folder)
    sizes = {"num_envs": 4, "rollout_length": 25, "num_minibatches": 1}
    sizes["total_steps"] = 100 * max(len(returns), 1)
    (folder / "config.toml").write_text(to_toml(jaxrl.ppo.Config(**sizes | settings)))

    def write(name, columns):
        rows = [columns, *zip(*columns.values(), strict=True)]
        (folder / name).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))

    steps = 100 * (1 + np.arange(len(returns)))
    tested = {"test/episode_return": test} if test else {}
    write("metrics.csv", {"step": steps, "episodes": 0 * steps, "episode_return": returns} | tested)
    finals = {"eval/episode_return": returns[-1:] if score is None else [score]}
    tested = {"test/eval/episode_return": test[-1:]} if test else {}
    write("evaluations.csv", {"step": steps[-1:]} | finals | tested)
    return folder


def legend(figure):
    return [text.get_text().strip() for text in figure.legends[0].get_texts()]


@pytest.mark.parametrize("sizes", [(1,), (3,), (5, 5), (7, 2, 10)])
def test_the_interquartile_mean_is_scipys_trimmed_mean(sizes):
    scores = [np.random.default_rng(n).exponential(size=n) for n in sizes]
    expected = scipy.stats.trim_mean(np.concatenate(scores), 0.25)
    assert jaxrl.interquartile_mean(scores).value == pytest.approx(expected)


def test_the_interval_is_scipys_bootstrap_within_each_task():
    assert jaxrl.interquartile_mean([[1] * 4, [3] * 4]) == (2, 2, 2)
    scores = np.random.default_rng(0).normal([[0], [1], [5]], size=(3, 10))
    expected = scipy.stats.bootstrap(
        tuple(scores),
        lambda *tasks, axis: scipy.stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis),
        method="percentile",
        rng=0,
    ).confidence_interval
    assert jaxrl.interquartile_mean(scores)[1:] == pytest.approx(tuple(expected), abs=0.06)
    with pytest.raises(jaxrl.ConfigError, match="for one task"):
        jaxrl.interquartile_mean([1, 2])


def test_a_band_is_scipys_bootstrap_of_the_runs_that_have_a_value():
    values = np.random.default_rng(0).exponential(size=12)
    runs = np.stack([values, np.where(values > 1, np.nan, values)], 1)
    for band, seen in zip(np.transpose(statistics.mean_over_runs(runs)), runs.T, strict=True):
        seen = seen[np.isfinite(seen)]
        expected = scipy.stats.bootstrap([seen], np.mean, method="percentile", rng=0)
        assert band == pytest.approx((seen.mean(), *expected.confidence_interval), rel=0.06)


@pytest.mark.parametrize("scores", [[130, 260, 500], [0.1] * 3, [500] * 7 + [308], [9, 500]])
def test_an_interval_stays_within_what_was_seen(scores):
    value, low, high = statistics.mean_over_runs(np.array(scores))
    assert min(scores) <= low <= value <= high <= max(scores)


def test_one_run_has_no_interval(tmp_path):
    for found in (
        jaxrl.interquartile_mean([[1], [2, 3]]),
        jaxrl.performance_profile([[1]], [0, 2]),
        jaxrl.probability_of_improvement([[1]], [[0, 2]]),
        statistics.mean_over_runs(np.ones(1)),
    ):
        assert np.isfinite(found.value).all() and np.isnan(found[1:]).all()
    write_run(tmp_path / "a", [1, 2])
    assert jaxrl.table(tmp_path).splitlines()[2].split()[3:] == ["2.00", "(n=1)", "|", "2.00", "|"]
    assert jaxrl.plot(tmp_path, aggregate=True).axes[2].texts[0].get_text() == "2"
    write_run(tmp_path / "b", [1, 3], seed=1)
    assert "95% bootstrap interval" in jaxrl.plot(tmp_path).legends[0].get_title().get_text()


def test_seeds_of_any_length_share_a_curve_and_settings_do_not(tmp_path):
    write_run(tmp_path / "a", [1, np.nan, 3, 4], seed=0, gamma=0.99)
    live = write_run(tmp_path / "b", [3, 4], seed=1, gamma=0.99, total_steps=400)
    (live / "metrics.csv").write_text((live / "metrics.csv").read_text() + "300")
    write_run(tmp_path / "deeper/c", [7], gamma=0.5, total_steps=400)
    write_run(tmp_path / "starting", [])
    with pytest.warns(UserWarning, match="starting has logged nothing yet"):
        figure = jaxrl.plot(tmp_path)
    assert legend(figure) == ["ppo gamma=0.99 (2 runs)", "ppo gamma=0.5 (1 run)"]
    mean, ended, *_ = figure.axes[0].lines
    assert mean.get_xydata().tolist() == [[100, 2], [200, 3], [300, 3], [400, 4]]
    assert ended.get_xydata().tolist() == [[200, 3]]
    assert jaxrl.plot(tmp_path / "a", smooth=2).axes[0].lines[0].get_ydata().tolist() == [1, 2, 3.5]


def test_runs_with_their_own_parts_or_another_start_are_not_pooled(tmp_path):
    for name, changes in enumerate([{}, {"own": ["network"]}, {"init_from": "/far/teacher"}]):
        record = write_run(tmp_path / str(name), [1, 2]) / "run.json"
        record.write_text(json.dumps(json.loads(record.read_text()) | changes))
    assert legend(jaxrl.plot(tmp_path)) == [
        "ppo init_from=none network=mlp (1 run)",
        "ppo init_from=none network=own (1 run)",
        "ppo init_from=teacher network=mlp (1 run)",
    ]


@pytest.mark.parametrize("smooth", [1, 20])
def test_smoothing_leaves_the_final_score(smooth, tmp_path):
    write_run(tmp_path / "run", 5 * np.arange(1, 101))
    for metric, score in [(None, "500"), ("episode_return", "478")]:
        figure = jaxrl.plot(tmp_path, smooth=smooth, aggregate=True, metric=metric)
        assert figure.axes[2].texts[0].get_text() == score


def test_procgen_gets_a_grid_with_its_normalised_scores(tmp_path):
    write_run(tmp_path / "a", [2.5, 64], [2.5, 2.5], env="envpool:StarpilotEasy-v0")
    write_run(tmp_path / "b", [4, 7], [4, 7], env="envpool:MazeHard-v0")
    figure = jaxrl.plot(tmp_path)
    assert [panel.get_title() for panel in figure.axes[:2]] == ["StarpilotEasy-v0", "MazeHard-v0"]
    assert legend(figure) == ["ppo (1 run)", "train", "test"]
    ends = [line.get_ydata()[[0, -1]].tolist() for line in figure.axes[2].lines]
    assert ends == [[0, 0.75], [0, 0.25]]
    assert [text.get_text() for text in figure.axes[3].texts] == ["train: 0.75", "test: 0.25"]


def test_the_command_draws_stored_runs_and_keeps_names_plain(tmp_path):
    name = r"_$\nope{$"
    runs = [f"{name}={STORED / 'format_1_a2c'}", str(STORED / "format_1_sweep")]
    assert main(["plot", *runs, "--aggregate", "-o", str(tmp_path / "out.svg")]) == 0
    assert f"{name} (1 run)" in (tmp_path / "out.svg").read_text()


def test_bad_input_is_explained(tmp_path):
    run = write_run(tmp_path / "run", [1, "x"])
    for arguments, options, message in [
        ((tmp_path / "nowhere",), {}, "holds no run"),
        ((run,), {}, r"metrics.csv, line 3, is not a number"),
        ((STORED,), {"metric": "entropie"}, "did you mean 'entropy'"),
        ((STORED, run / "metrics.csv"), {}, r"must end in \.png"),
        ((write_run(tmp_path / "new", [np.nan]),), {}, "no value yet"),
    ]:
        with pytest.raises(jaxrl.ConfigError, match=message):
            jaxrl.plot(*arguments, **options)
