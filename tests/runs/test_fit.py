import csv
import dataclasses
import shutil
import signal
import struct
from pathlib import Path

import filelock
import jax
import numpy as np
import optax
import pytest
from tensorboardX.proto.event_pb2 import Event

import jaxrl
from jaxrl.networks import MLP
from jaxrl.runs import checkpoints, fitting, logs
from tests.helpers import KEY, Poisoned, Structured, assert_close, assert_same, small

STORED = Path(__file__).parent / "stored"


def read_csv(folder):
    with (folder / "metrics.csv").open() as file:
        header, *rows = csv.reader(file)
    return dict(zip(header, np.float32(rows).T, strict=False))


def read_events(folder):
    (path,) = folder.glob("events.*")
    data = path.read_bytes()
    while data:
        (size,) = struct.unpack("<Q", data[:8])
        yield Event.FromString(data[12 : 12 + size])
        data = data[16 + size :]


def contents(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def after_rows(monkeypatch, count, action):
    """Call `action` once `count` rows have been logged."""
    add = logs.Logs.add

    def hooked(self, row):
        add(self, row)
        if len(self.rows) == count:
            monkeypatch.setattr(logs.Logs, "add", add)
            action()

    monkeypatch.setattr(logs.Logs, "add", hooked)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    config, folder = small(jaxrl.a2c, 24, num_logs=6), tmp_path_factory.mktemp("finished")
    return config, folder, jaxrl.fit(config, folder)


def test_fit_matches_train_and_stores_the_run(algorithm, tmp_path, compiles, capsys):
    config = small(
        algorithm,
        50,
        num_logs=7,
        seed=5,
        recurrent="lstm",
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
    losses = [
        (e.step, v.simple_value)
        for e in read_events(tmp_path)
        for v in e.summary.value
        if v.tag == "loss"
    ]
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


def test_ctrl_c_saves_and_the_run_resumes_exactly(finished, tmp_path, monkeypatch):
    config, folder, expected = finished
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    after_rows(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        jaxrl.fit(config, tmp_path)
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert checkpoints.saved_steps(tmp_path) == [8 * 64]
    assert_same(jaxrl.fit(config, tmp_path).state, expected.state)
    assert (tmp_path / "metrics.csv").read_text() == (folder / "metrics.csv").read_text()


def test_a_crash_resumes_in_mid_interval_with_no_row_repeated(finished, tmp_path, monkeypatch):
    config, folder, expected = finished
    monkeypatch.setattr(fitting, "CHUNK_SECONDS", 0)
    monkeypatch.setattr(fitting, "CHECKPOINT_SECONDS", 0)
    after_rows(monkeypatch, 2, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        jaxrl.fit(config, tmp_path)
    assert checkpoints.saved_steps(tmp_path) == [6 * 64, 7 * 64]
    monkeypatch.undo()
    assert_same(jaxrl.fit(config, tmp_path).state, expected.state)
    assert (tmp_path / "metrics.csv").read_text() == (folder / "metrics.csv").read_text()


def test_fit_resumes_on_several_devices(finished, tmp_path, monkeypatch):
    config, _, expected = finished
    config = dataclasses.replace(config, num_devices=2)
    monkeypatch.setattr(fitting, "CHECKPOINT_SECONDS", 0)
    after_rows(monkeypatch, 2, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        jaxrl.fit(config, tmp_path)
    monkeypatch.undo()
    assert_close(jaxrl.fit(config, tmp_path).policy, expected.policy, 1e-4)


def test_a_non_finite_loss_stops_fit_at_its_step(algorithm, tmp_path):
    # Step 150 of each environment is in the tenth rollout of 16.
    config = small(algorithm, 100, num_logs=2, env_options={"terminate_at": 150})
    with pytest.raises(jaxrl.DivergedError, match="non-finite at step 640;") as caught:
        jaxrl.fit(config, tmp_path, env=Poisoned())
    assert caught.value.step == 640
    assert checkpoints.saved_steps(tmp_path) == []


def test_non_finite_weights_are_never_saved(tmp_path):
    with pytest.raises(jaxrl.DivergedError, match="step 64;"):
        jaxrl.fit(small(jaxrl.a2c, 1), tmp_path, optimizer=optax.sgd(np.nan))
    with pytest.raises(jaxrl.ConfigError, match="no checkpoint yet"):
        jaxrl.load_policy(tmp_path)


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
    for text, message in [("{", "is damaged"), ('{"format_version": 2}', "upgrade jaxrl")]:
        (folder / "run.json").write_text(text)
        with pytest.raises(jaxrl.ConfigError, match=message):
            jaxrl.load_policy(folder)


@pytest.mark.parametrize("name", ["format_1_a2c", "format_1_ppo"])
def test_a_run_stored_by_an_earlier_release_opens_and_resumes(name, tmp_path):
    """These folders were stopped half way. Never write them again: add new ones."""
    folder = shutil.copytree(STORED / name, tmp_path / name)
    config, before = jaxrl.load_config(folder / "config.toml"), read_csv(folder)
    policy = jaxrl.load_policy(folder)
    score = jaxrl.evaluate(policy, config.env, KEY).returns.mean()
    assert score > {"CartPole-v1": 150, "Pendulum-v1": -600}[config.env]

    metrics = jaxrl.fit(config, folder).metrics
    assert_same({name: metrics[name][:2] for name in before}, before)
    assert metrics["step"].tolist() == [config.total_steps * i // 4 for i in (1, 2, 3, 4)]
    assert metrics["episode_return"][-1] > before["episode_return"][-1]
