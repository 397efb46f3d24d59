"""`log_info`. Each episode's number is its own length, so the two means must be equal."""

import numpy as np
import pytest
from gymnax.wrappers import FlattenObservationWrapper

import jaxrl
from jaxrl.cli import main
from tests.helpers import KEY, ShortOrLong, assert_close, small
from tests.hosted import Probe, Toy
from tests.runs.folders import read_csv


class Telling(ShortOrLong):
    def step_env(self, key, state, action, params):
        *others, _ = super().step_env(key, state, action, params)
        return *others, {"age": others[1].time, "image": np.zeros((2, 2))}


class TellingOnHost(Probe):
    def step(self, action):
        *others, _ = super().step(action)
        return *others, {"age": np.int64(self.time), "note": "x"} if others[2] else {}


CASES = {
    "gymnax": (jaxrl.a2c, Telling(), {}),
    "wrapped": (jaxrl.a2c, FlattenObservationWrapper(Telling()), {}),
    "gymnasium": (jaxrl.a2c, TellingOnHost, {"test_env": "same", "num_actor_threads": 2}),
    "whole episodes": (jaxrl.reinforce, TellingOnHost, {}),
    "subprocesses": (jaxrl.a2c, TellingOnHost, {"num_env_workers": 1}),
}


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[pytest.mark.slow] * (x != "gymnax")) for x in CASES]
)
def test_the_last_steps_number_is_logged_and_evaluated(case):
    algorithm, env, changes = CASES[case]
    config = small(algorithm, log_info=["age"], num_logs=2, **changes)
    policy, _, metrics = algorithm.make_train(config, env=env)(KEY)
    for split in ["", "test/"][: 1 + bool(config.test_env)]:
        assert_close(metrics[f"{split}info/age"], metrics[f"{split}episode_length"])
    scores = jaxrl.evaluate(policy, env, KEY, num_episodes=40, log_info=["age"])
    assert scores.info["age"].tolist() == scores.lengths.tolist()
    assert len(set(scores.lengths.tolist())) > 1


@pytest.mark.slow
def test_envpools_numbers_reach_the_files_and_the_commands(tmp_path, capsys):
    flags = "--env envpool:CartPole-v1 --total-steps 1024 --log-info elapsed_step --eval-episodes 4"
    flags += " --eval-every-steps 512 --rank-by min:eval/info/elapsed_step"
    assert main(["train", "a2c/cartpole", *flags.split(), "--run-dir", str(tmp_path)]) == 0
    metrics, scored = read_csv(tmp_path), read_csv(tmp_path, "evaluations.csv")
    assert_close(metrics["info/elapsed_step"], metrics["episode_length"])
    least = scored["eval/info/elapsed_step"].min()
    capsys.readouterr()
    assert main(["eval", str(tmp_path), "--num-episodes", "4", "--checkpoint", "best"]) == 0
    assert capsys.readouterr().out.endswith(f"\ninfo/elapsed_step {least:.4g}\n")


@pytest.mark.parametrize(
    ("env", "name", "known"),
    [
        (Telling(), "image", "'age'"),
        (TellingOnHost, "note", "'age'"),
        (Toy, "is_success", "none"),
        ("grid:KeyCorridorS3R3", "is_success", "none"),
    ],
)
def test_a_key_that_never_appears_is_refused_before_compiling(env, name, known):
    with pytest.raises(jaxrl.ConfigError, match=f"log_info has '{name}'.* are: {known}; name one"):
        jaxrl.a2c.make_train(small(jaxrl.a2c, log_info=[name]), env=env)


class Forgetful(TellingOnHost):
    def step(self, action):
        *others, info = super().step(action)
        return *others, info if self.np_random_seed == 0 else {}  # as when it is first tried


def test_an_episode_that_ends_without_the_number_is_an_error():
    train = jaxrl.a2c.make_train(small(jaxrl.a2c, log_info=["age"]), env=Forgetful)
    with pytest.raises(jaxrl.ConfigError, match="an episode ended without that number"):
        train(KEY)
