import dataclasses
import shutil
import signal

import filelock
import jax
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.networks import MLP
from jaxrl.runs.store import checkpoints
from tests.helpers import KEY, STORED, Poisoned, Structured, assert_close, assert_same, only, small
from tests.runs.folders import after_rows, contents, logged_losses, read_csv


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    config, folder = small(jaxrl.a2c, 24, num_logs=6), tmp_path_factory.mktemp("finished")
    return config, folder, jaxrl.fit(config, folder)


@pytest.mark.slow
@pytest.mark.optimized  # Unoptimised programs round differently from each other.
@only("impala")
def test_fit_matches_train_and_stores_the_run(algorithm, tmp_path, compiles, capsys):
    config = small(
        algorithm,
        50,
        num_logs=7,
        seed=5,
        recurrent="gru",
        normalize_observations=True,
        normalize_returns=True,
    )
    result = jaxrl.fit(config, tmp_path)
    assert compiles.count("jit(advance)") == 1
    expected = algorithm.make_train(config)(jax.random.key(5))
    assert_same(result.policy, expected.policy)
    assert_same(result.metrics, expected.metrics)

    assert_same(jaxrl.load_policy(tmp_path), expected.policy)
    assert jaxrl.load_config(tmp_path / "config.toml") == config
    assert_same(read_csv(tmp_path), expected.metrics)
    losses = logged_losses(tmp_path)
    assert losses == list(
        zip(*(expected.metrics[n].tolist() for n in ("step", "loss")), strict=True)
    )
    lines = capsys.readouterr().err
    assert "100%  step 3,200" in lines
    assert "\x1b" not in lines


def test_a_finished_run_returns_without_training(finished, compiles):
    config, folder, result = finished
    again = jaxrl.fit(config, folder)
    assert_same((again.state, again.metrics), (result.state, result.metrics))
    assert "jit(advance)" not in compiles


@pytest.mark.parametrize(
    ("number", "default", "error"),
    [
        (signal.SIGINT, signal.default_int_handler, KeyboardInterrupt),
        (signal.SIGTERM, signal.SIG_DFL, SystemExit),
    ],
    ids=["Ctrl-C", "SIGTERM"],
)
def test_a_signal_saves_and_the_run_resumes_exactly(
    number, default, error, finished, tmp_path, monkeypatch
):
    config, folder, expected = finished
    handler = signal.signal(number, default)
    after_rows(monkeypatch, 2, lambda: signal.raise_signal(number))
    with pytest.raises(error):
        jaxrl.fit(config, tmp_path)
    assert signal.signal(number, handler) is default
    assert checkpoints.saved_steps(tmp_path) == [8 * 64]
    assert_same(jaxrl.fit(config, tmp_path).state, expected.state)
    assert (tmp_path / "metrics.csv").read_text() == (folder / "metrics.csv").read_text()


@pytest.mark.slow
def test_a_crash_resumes_in_mid_interval_with_no_row_repeated(finished, tmp_path, monkeypatch):
    config, folder, expected = finished
    after_rows(monkeypatch, 2, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        jaxrl.fit(config, tmp_path, checkpoint_every_steps=200)
    assert checkpoints.saved_steps(tmp_path)[-2:] == [7 * 64, 8 * 64]
    shutil.rmtree(tmp_path / "checkpoints/512")  # as a kill would have left it
    monkeypatch.undo()
    assert_same(jaxrl.fit(config, tmp_path).state, expected.state)
    assert (tmp_path / "metrics.csv").read_text() == (folder / "metrics.csv").read_text()


@pytest.mark.slow
def test_a_checkpoint_restores_onto_other_device_counts(finished, tmp_path, monkeypatch):
    config, _, expected = finished
    for num_devices in (2, 4):
        after_rows(monkeypatch, 2, lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            moved = dataclasses.replace(config, num_devices=num_devices)
            jaxrl.fit(moved, tmp_path, checkpoint_every_minutes=1e-9)
        assert jaxrl.load_config(tmp_path / "config.toml") == moved
    result = jaxrl.fit(config, tmp_path)
    assert_close((result.policy, result.metrics), (expected.policy, expected.metrics), 1e-4)


@pytest.mark.slow
@pytest.mark.optimized  # Unoptimised programs round differently from each other.
def test_raising_total_steps_extends_a_run(tmp_path):
    short = small(jaxrl.a2c, 10, num_logs=2, anneal_learning_rate=False)
    long = dataclasses.replace(short, total_steps=30 * 64)
    before, after = jaxrl.fit(short, tmp_path), jaxrl.fit(long, tmp_path)
    whole = jaxrl.a2c.make_train(long)(KEY)
    assert_same(after.policy, whole.policy)
    assert after.metrics["step"].tolist() == [64 * n for n in (5, 10, 15, 30)]
    assert_same({name: x[:2] for name, x in after.metrics.items()}, before.metrics)
    assert after.metrics["episodes"].sum() == whole.metrics["episodes"].sum()
    assert_same(read_csv(tmp_path), after.metrics)
    with pytest.raises(jaxrl.ConfigError, match="total_steps was 1920 and is now 640"):
        jaxrl.fit(short, tmp_path)


@pytest.mark.slow
def test_init_from_starts_a_new_run_from_a_policy(finished, tmp_path):
    config, source, trained = finished
    still = small(jaxrl.impala, learning_rate=0, seed=1)
    result = jaxrl.fit(still, tmp_path / "new", init_from=source)
    assert_same(result.policy.params.weights, trained.policy.params.weights)
    assert_same(result.state.lagged_params.weights, trained.policy.params.weights)
    before, after = (x.policy.params.observation_statistics.num_samples for x in (trained, result))
    assert before < after <= before + still.total_steps
    assert result.metrics["step"][0] == 64
    assert_same(jaxrl.fit(still, tmp_path / "new").state, result.state)

    with pytest.raises(jaxrl.ConfigError, match=r"init_from: .* has activation = 'tanh'"):
        jaxrl.fit(small(jaxrl.a2c, activation="relu"), tmp_path / "no", init_from=source)
    assert not (tmp_path / "no").exists()
    with pytest.raises(jaxrl.ConfigError, match="init_from was None and is now"):
        jaxrl.fit(config, source, init_from=tmp_path / "new")


@pytest.mark.slow
@only("impala")
def test_a_non_finite_loss_stops_fit_and_keeps_the_last_finite_checkpoint(algorithm, tmp_path):
    # Step 150 of each environment is in the tenth rollout of 16.
    config = small(algorithm, 100, num_logs=2, env_options={"terminate_at": 150})
    with pytest.raises(jaxrl.DivergedError, match=r"non-finite .* at step 640 ") as caught:
        jaxrl.fit(config, tmp_path, env=Poisoned(), checkpoint_every_steps=1)
    assert caught.value.step == 640
    assert checkpoints.saved_steps(tmp_path) == [512, 576]
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(jaxrl.load_policy(tmp_path)))


def test_non_finite_weights_are_never_saved(tmp_path):
    with pytest.raises(jaxrl.DivergedError, match="step 64;"):
        jaxrl.fit(small(jaxrl.a2c, 1), tmp_path, optimizer=optax.sgd(np.nan))
    with pytest.raises(jaxrl.ConfigError, match="no checkpoint yet"):
        jaxrl.load_policy(tmp_path)


@pytest.mark.slow
def test_own_objects_are_asked_for_again(tmp_path):
    config = small(jaxrl.a2c, normalize_observations=True)
    result = jaxrl.fit(
        config, tmp_path, env=Structured(), network=MLP((5,)), optimizer=optax.sgd(0.1)
    )
    assert_same(jaxrl.load_policy(tmp_path, network=MLP((5,))), result.policy)
    with pytest.raises(jaxrl.ConfigError, match="trained your own network"):
        jaxrl.load_policy(tmp_path)
    with pytest.raises(jaxrl.ConfigError, match="pass the same env, network and optimizer"):
        jaxrl.load_policy(tmp_path, network=MLP((6,)))
    with pytest.raises(jaxrl.ConfigError, match="list of your own objects"):
        jaxrl.fit(config, tmp_path, env=Structured(), network=MLP((5,)))


def test_a_different_run_is_refused_and_loses_nothing(finished):
    config, folder, _ = finished
    before = contents(folder)
    with pytest.raises(jaxrl.ConfigError, match=r"gamma was 0\.99 and is now 0\.5"):
        jaxrl.fit(dataclasses.replace(config, gamma=0.5), folder)
    with pytest.raises(jaxrl.ConfigError, match="algorithm was 'a2c' and is now 'ppo'"):
        jaxrl.fit("ppo/cartpole", folder)
    with filelock.FileLock(folder / ".lock"), pytest.raises(jaxrl.ConfigError, match="in use"):
        jaxrl.fit(config, folder)
    assert contents(folder) == before


def test_only_a_run_folder_is_written_to(tmp_path):
    (tmp_path / "config.toml").write_text("mine")
    for folder, message in [
        (tmp_path, "is not a run"),
        (tmp_path / "config.toml", "is unusable"),
        ("scheme://bucket", "local folder"),
    ]:
        with pytest.raises(jaxrl.ConfigError, match=message):
            jaxrl.fit("a2c/cartpole", folder)
    with pytest.raises(jaxrl.ConfigError, match="unknown env"):
        jaxrl.fit({"algorithm": "a2c", "env": "Nope"}, tmp_path / "new")
    with pytest.raises(jaxrl.ConfigError, match="is not a run"):
        jaxrl.load_policy(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["config.toml"]


def test_damage_and_newer_formats_are_reported(finished, tmp_path):
    folder = shutil.copytree(finished[1], tmp_path / "copy")
    for path in (folder / "checkpoints").rglob("_METADATA"):
        path.write_text("{")
    with pytest.raises(jaxrl.ConfigError, match="cannot be read"):
        jaxrl.load_policy(folder)
    for text, message in [("{", "is damaged"), ('{"format_version": 3}', "upgrade jaxrl")]:
        (folder / "run.json").write_text(text)
        with pytest.raises(jaxrl.ConfigError, match=message):
            jaxrl.load_policy(folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["format_1_amigo", "format_1_reinforce_attention"])
def test_a_stored_teacher_queue_and_workers_open_and_resume(name, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    before = read_csv(folder)
    metrics = jaxrl.fit(folder / "config.toml", folder).metrics
    assert_same({name: metrics[name][:2] for name in before}, before)
    assert np.isfinite(metrics["loss"]).tolist() == [True] * 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["format_1_a2c", "format_1_ppo", "format_1_impala_host"])
def test_a_run_stored_by_an_earlier_release_opens_and_resumes(name, tmp_path):
    """These folders were stopped half way. Never write them again: add new ones."""
    folder = shutil.copytree(STORED / name, tmp_path / name)
    config, before = jaxrl.load_config(folder / "config.toml"), read_csv(folder)
    policy = jaxrl.load_policy(folder)
    score = jaxrl.evaluate(policy, config.env, KEY).returns.mean()
    assert score > (150 if "CartPole" in config.env else -600)

    metrics = jaxrl.fit(config, folder).metrics
    assert_same({name: metrics[name][:2] for name in before}, before)
    assert metrics["step"].tolist() == [config.total_steps * i // 4 for i in (1, 2, 3, 4)]
    assert np.isnan(metrics["running_return"]).tolist() == [True, True, False, False]
    assert metrics["episode_return"][2:].min() > before["episode_return"].mean()
