"""A user's algorithm, network and suites, everywhere that a built-in one works."""

import os
import shutil
import signal
import sys
import zipfile
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import extend
from jaxrl.cli import main
from tests.extend import lab
from tests.helpers import KEY, assert_close, assert_same, member, python, runner_of, small
from tests.runs.folders import after_rows, read_csv

OWN = {"algorithm": "elite", "env": "lab:Corridor", "network": "wide", "num_logs": 4}
OWN |= {"network_options": {"width": 7}}


@pytest.fixture(scope="module")
def result():
    return lab.make_train(OWN)(KEY)


@pytest.mark.slow
def test_they_learn(result):
    assert result.policy.params.weights["torsos_shared"]["Dense_0"]["kernel"].shape == (1, 7)
    assert jaxrl.evaluate(result.policy, "lab:Corridor", KEY).returns.mean() > 9.5
    short = jaxrl.evaluate(
        result.policy, "lab:Corridor", KEY, greedy=True, env_options={"length": 3}
    )
    assert set(short.lengths.tolist()) == {3}


@pytest.mark.slow
def test_two_devices_under_fit_stop_resume_and_export(result, tmp_path, monkeypatch):
    config = jaxrl.load_config(OWN, num_devices=2)
    after_rows(monkeypatch, 2, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        jaxrl.fit(config, tmp_path)
    resumed = jaxrl.fit(config, tmp_path)
    assert_close(resumed.policy.params, result.policy.params, 1e-3)
    assert_same(jaxrl.load_policy(tmp_path).params, resumed.policy.params)

    jaxrl.export(resumed.policy, tmp_path / "policy.zip", greedy=True)
    act = jax.export.deserialize(zipfile.ZipFile(tmp_path / "policy.zip").read("act")).call
    assert act(np.zeros(1, np.float32), (), np.zeros(2, np.uint32))[0] == 1


@pytest.mark.slow
def test_vmap_over_keys_and_settings(result):
    mapped = jax.vmap(lab.make_train(OWN))(jnp.stack([KEY] * 2), learning_rate=np.array([0.03, 0]))
    assert_close(member(mapped.policy.params, 0), result.policy.params, 1e-3)
    assert mapped.metrics["episode_return"][1, -1] == pytest.approx(5, abs=0.6)


def test_a_time_limit_of_an_own_env_bootstraps_and_its_end_does_not():
    config = small(jaxrl.a2c, env="lab:Corridor", env_options={"length": 5}, rollout_length=64)
    runner = runner_of(config)
    rollout = jax.jit(lambda x: runner.collect(x, x.actors).trajectory)(jax.jit(runner.init)(KEY))
    ends = rollout.valid[:-1] & ~rollout.valid[1:]
    places, terminated = rollout.next_observation[:-1, :, 0][ends], rollout.terminated[:-1][ends]
    assert_same(terminated, places == 5)
    assert 0 < terminated.sum() < len(terminated)


@pytest.mark.parametrize(("env", "prize"), [("bank:Any", 1), ("gymnasium:LabCoin-v0", 3)])
def test_own_environments_on_the_host(env, prize):
    metrics = lab.make_train({"env": env, "total_steps": 16})(KEY).metrics
    assert metrics["episode_return"].tolist() == [prize] * 2


@pytest.mark.slow
def test_a_renamed_copy_of_ppo_is_the_same_algorithm(tmp_path, monkeypatch):
    text = Path(jaxrl.ppo.__file__).read_text(encoding="utf-8")
    (tmp_path / "my_ppo.py").write_text(text.replace('"ppo"', '"my_ppo"'), encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    mine = __import__("my_ppo")
    ours, theirs = (x.make_train(small(x))(KEY) for x in (jaxrl.ppo, mine))
    assert_same((ours.policy.params, ours.metrics), (theirs.policy.params, theirs.metrics))
    assert type(jaxrl.load_config("my_ppo")) is mine.Config


@pytest.mark.parametrize("env", ["CartPole-v1", "gymnasium:CartPole-v1"])
def test_no_function_of_an_algorithm_is_traced_twice(env, tmp_path):
    def build(config, context):
        built = jaxrl.a2c.build(config, context)
        built.actor.act = chex.assert_max_traces(built.actor.act, 1)
        return built._replace(learn=chex.assert_max_traces(built.learn, 1))

    name = f"counted_{len(env)}"
    counted = type("Counted", (jaxrl.a2c.Config,), {"algorithm": name})
    extend.register_algorithm(counted, build)
    chex.clear_trace_counter()
    config = counted(env=env, total_steps=2048, hidden_sizes=())
    assert len(jaxrl.fit(config, tmp_path, checkpoint_every_steps=512).metrics["step"]) == 16


@pytest.mark.slow
def test_every_command_takes_a_users_file(tmp_path):
    def jaxrl_(line, code=0):
        done = python("-m", "jaxrl", *line.split(), cwd=tmp_path)
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    shutil.copy(lab.__file__, tmp_path)
    own = "--import lab.py --network wide --env lab:Corridor --num-devices 2 --run-dir a"
    assert "warning" not in jaxrl_(f"train elite {own}")
    assert read_csv(tmp_path / "a")["episode_return"][-1] > 9
    (line,) = jaxrl_("eval a", code=2).splitlines()
    assert "unknown algorithm 'elite'" in line
    assert "--import" in line
    assert jaxrl_("eval a --import lab --greedy").startswith("return 10.00")
    assert "saved" in jaxrl_("export a --import lab.py")
    assert "saved" in jaxrl_("plot a")
    assert "fits" in jaxrl_("check elite --import lab.py --network wide --env lab:Corridor")
    assert {"elite", "wide", "lab", "bank"} < set(jaxrl_("list --import lab.py").split())

    line = "train a2c --import lab.py --env gymnasium:LabCoin-v0 --num-env-workers 2"
    assert "return 3.00" in jaxrl_(f"{line} --total-steps 512")


def test_a_run_folder_imports_nothing(tmp_path, capsys):
    stored = Path(__file__).parents[1] / "runs/stored/format_1_a2c"
    config = shutil.copytree(stored, tmp_path / "run") / "config.toml"
    config.write_text(config.read_text().replace('"a2c"', '"this"'))
    assert main(["eval", str(config.parent)]) == 2
    assert "unknown algorithm 'this'" in capsys.readouterr().err
    assert "this" not in sys.modules
