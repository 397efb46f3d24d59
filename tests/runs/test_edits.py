"""What a run does when the user's code or environment is no longer the one that it began with."""

import dataclasses

import gymnasium
import jax
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl import extend
from jaxrl.runs.store.folder import read_info
from tests.helpers import KEY, small
from tests.hosted import Probe

pytestmark = pytest.mark.slow
CONFIG = small(jaxrl.a2c, 2, num_logs=2)


class Paying(extend.Env):
    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, pay):
        self.pay, self.notes = pay, []

    def reset(self, key):
        return (), extend.TimeStep(jax.numpy.ones(1))

    def step(self, state, action, key):
        return (), extend.TimeStep(jax.numpy.ones(1), self.pay, terminated=True)


def test_a_finished_run_is_not_passed_off_as_that_of_another_env(tmp_path, capsys):
    jaxrl.fit(CONFIG, tmp_path, env=Paying(1.0))
    assert jaxrl.fit(CONFIG, tmp_path, env=Paying(1.0)).metrics["episode_return"][-1] == 1
    with pytest.raises(jaxrl.ConfigError, match="finished run, and your env has changed"):
        jaxrl.fit(CONFIG, tmp_path, env=Paying(2.0))
    longer = dataclasses.replace(CONFIG, total_steps=256)
    for _ in range(2):
        metrics = jaxrl.fit(longer, tmp_path, env=Paying(2.0)).metrics
        assert metrics["episode_return"].tolist() == [1, 1, 2]
    assert capsys.readouterr().err.count("with your changed env") == 1
    assert read_info(tmp_path).fingerprints["env"].count("Paying") == 2


def test_nor_is_a_sweep_or_a_run_of_registered_code(tmp_path):
    jaxrl.sweep(CONFIG, tmp_path / "sweep", env=Paying(1.0))
    with pytest.raises(jaxrl.ConfigError, match="your env has changed"):
        jaxrl.sweep(CONFIG, tmp_path / "sweep", env=Paying(2.0))
    env = Paying(1.0)
    extend.register_suite("edited", lambda name: env)
    jaxrl.fit(config := dataclasses.replace(CONFIG, env="edited:x"), tmp_path / "run")
    env.pay = 2.0
    with pytest.raises(jaxrl.ConfigError, match="your env has changed"):
        jaxrl.fit(config, tmp_path / "run")


def test_nor_is_a_run_on_an_env_registered_with_gymnasium(tmp_path, monkeypatch):
    class Own(Probe):
        pay = 1

    monkeypatch.setitem(
        gymnasium.registry, "Own-v0", gymnasium.envs.registration.EnvSpec("Own-v0", Own)
    )
    for _ in range(2):
        jaxrl.fit(config := dataclasses.replace(CONFIG, env="gymnasium:Own-v0"), tmp_path)
    Own.pay = 2
    with pytest.raises(jaxrl.ConfigError, match="your env has changed"):
        jaxrl.fit(config, tmp_path)


def test_train_follows_an_edit_between_two_calls(compiles):
    train = jaxrl.a2c.make_train(CONFIG, env=(env := Paying(1.0)))
    assert train(KEY).metrics["episode_return"][-1] == 1
    compiles.clear()
    train(KEY)
    assert not compiles
    env.pay = 2.0
    assert train(KEY).metrics["episode_return"][-1] == 2


def test_a_callback_may_change_only_what_the_compiled_env_does_not_read(tmp_path):
    env = Paying(1.0)
    jaxrl.fit(CONFIG, tmp_path / "a", env=env, callback=env.notes.append)
    with pytest.raises(jaxrl.ConfigError, match="callback changed env"):
        jaxrl.fit(CONFIG, tmp_path / "b", env=env, callback=lambda row: setattr(env, "pay", 2.0))
    assert jaxrl.fit(CONFIG, tmp_path / "b", env=env).metrics["episode_return"].tolist() == [1, 2]


def test_a_policy_is_scored_with_the_options_that_its_env_had(tmp_path):
    config = dataclasses.replace(CONFIG, env_options={"max_steps_in_episode": 3})
    policies = [jaxrl.a2c.make_train(config)(KEY).policy, jaxrl.fit(config, tmp_path).policy]
    for policy in (*policies, jaxrl.load_policy(tmp_path)):
        assert jaxrl.evaluate(policy, config.env, KEY).lengths.max() == 3
    assert jaxrl.evaluate(policy, config.env, KEY, env_options={}).lengths.min() > 3
