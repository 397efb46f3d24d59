"""Periodic evaluation, and the metrics callback."""

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.runs.store import checkpoints
from tests.helpers import assert_same, small, untimed
from tests.hosted import Probe
from tests.runs.folders import read_csv

CONFIG = small(jaxrl.a2c, 24, num_logs=6)
OPTIONS = {"eval_every_steps": 300, "eval_episodes": 5}


@pytest.mark.slow
@pytest.mark.parametrize("env", [None, Probe], ids=["compiled", "host"])
def test_evaluation_picks_the_best_checkpoint_and_changes_no_training(env, tmp_path):
    plain, seen = jaxrl.fit(CONFIG, tmp_path / "plain", env=env), []
    folder = tmp_path / "watched"
    result = jaxrl.fit(CONFIG, folder, env=env, callback=seen.append, **OPTIONS)
    assert_same((result.state, untimed(result.metrics)), (plain.state, untimed(plain.metrics)))

    rows, scored = ([row for row in seen if ("loss" in row) == kind] for kind in (True, False))
    assert_same({k: np.float32([row[k] for row in rows]) for k in rows[0]}, read_csv(folder))
    logged = read_csv(folder, "evaluations.csv")
    assert_same({k: np.float32([row[k] for row in scored]) for k in scored[0]}, logged)
    assert logged["step"].tolist() == [320, 640, 960, 1216, 1536]

    best = jaxrl.load_policy(folder, checkpoint="best")
    key = jax.random.fold_in(jax.random.key(CONFIG.seed), 1)
    score = jaxrl.evaluate(best, env or CONFIG.env, key, num_episodes=5).returns.mean()
    assert score == pytest.approx(logged["eval/episode_return"].max())


def test_evaluations_outrank_training_returns():
    table = {"metrics.step": [1, 2, 3], "metrics.episode_return": [0, 0, 9]}
    table |= {"evaluations.step": [1, 2], "evaluations.eval/episode_return": [-1.0, -2]}
    assert checkpoints.best_step([1, 2, 3], {k: np.array(x) for k, x in table.items()}) == 1


@pytest.mark.slow
def test_a_failing_callback_loses_nothing(tmp_path):
    def fail_once(row):
        if row["step"] == 768:
            raise ConnectionError

    with pytest.raises(ConnectionError):
        jaxrl.fit(CONFIG, tmp_path / "a", callback=fail_once, **OPTIONS)
    assert checkpoints.saved_steps(tmp_path / "a")[-1] == 768
    for name in "ab":
        jaxrl.fit(CONFIG, tmp_path / name, **OPTIONS)
    for file in ("metrics.csv", "evaluations.csv"):
        assert (tmp_path / "a" / file).read_text() == (tmp_path / "b" / file).read_text()
    with pytest.raises(jaxrl.ConfigError, match="callback is 3, but must be a function"):
        jaxrl.fit(CONFIG, tmp_path / "c", callback=3)


def test_any_metric_can_pick_the_best_checkpoint():
    table = {"metrics.step": [1, 2, 3], "metrics.loss": [5, 2, np.nan], "evaluations.step": [1]}
    table |= {"evaluations.eval/episode_return": [1.0], "keep.rank_by": bytearray(b"min:loss")}
    assert checkpoints.best_step([1, 2], {k: np.array(x) for k, x in table.items()}) == 2


def test_a_callback_sees_the_policy_and_stops_the_run(tmp_path):
    policies = []

    def watch(row, run):
        policies.append(run.policy)
        if row["step"] == 512:
            run.stop()

    result = jaxrl.fit(CONFIG, tmp_path, callback=watch, checkpoint_every_steps=256)
    assert result.metrics["step"].tolist() == checkpoints.saved_steps(tmp_path) == [256, 512]
    assert_same(policies, [jaxrl.load_policy(tmp_path, checkpoint=256), result.policy])

    # Neither an optional second argument nor a result means anything.
    def log(row, step=None):
        assert step is None
        return True

    assert jaxrl.fit(CONFIG, tmp_path, callback=log).metrics["step"][-1] == 1536


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank_by": "entropie"}, "did you mean 'entropy'"),
        ({"rank_by": "info/won"}, "add 'won' to log_info"),
        ({"rank_by": "eval/episode_length"}, "set eval_every_steps"),
        ({"callback": lambda a, b, c: None}, r"must take \(row\) or \(row, run\)"),
    ],
)
def test_a_wrong_metric_or_callback_is_refused_before_a_folder_is_made(options, message, tmp_path):
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.fit(CONFIG, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
