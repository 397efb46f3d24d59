import copy
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.core.config.loading import to_toml
from jaxrl.core.config.schedules import Schedule
from jaxrl.training.learning.scheduling import value_at
from tests.helpers import KEY, Constant, Target, assert_close, assert_same, small
from tests.hosted import Probe
from tests.runs.folders import read_csv

SHARES = jnp.arange(8) / 8


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("linear(8, 0)", [8, 7, 6, 5, 4, 3, 2, 1]),
        (" Linear( 0, 4 , 0, ) ", [0, 1, 2, 3, 4, 3, 2, 1]),
        ("linear(0, 6 at 0.25, 0)", [0, 3, 6, 5, 4, 3, 2, 1]),
        ("linear(1 at 0.25, 3 at 0.5)", [1, 1, 1, 2, 3, 3, 3, 3]),
        ("exponential(1, 256)", [1, 2, 4, 8, 16, 32, 64, 128]),
        ("steps(1, 2, 3, 4)", [1, 1, 2, 2, 3, 3, 4, 4]),
        ("steps(1, 2 at 0.7)", [1, 1, 1, 1, 1, 1, 2, 2]),
        ("cosine(2, 0.5)", optax.cosine_decay_schedule(2, 8, 0.25)(np.arange(8))),
    ],
)
def test_worked_values(text, expected):
    schedule = Schedule("x", text)
    np.testing.assert_allclose(jax.vmap(lambda x: value_at(schedule, x))(SHARES), expected, 1e-5)
    assert copy.deepcopy(schedule) == Schedule("x", str(schedule)) != float(schedule)


def test_a_linear_step_size_is_the_annealed_run_and_replaces_annealing():
    annealed = jaxrl.a2c.make_train(small(jaxrl.a2c, learning_rate=0.04))(KEY)
    scheduled = jaxrl.a2c.make_train(small(jaxrl.a2c, learning_rate="linear(0.04, 0)"))(KEY)
    assert_close(scheduled.policy, annealed.policy)
    assert_close(scheduled.metrics["schedule/learning_rate"], np.array([0.04, 0.03, 0.02, 0.01]))


@pytest.mark.slow
@pytest.mark.parametrize("env", [Constant(), Probe], ids=["compiled", "host"])
def test_each_update_has_its_own_value_beside_a_traced_setting(env):
    config = small(jaxrl.a2c, policy_coef=0, value_coef=0, entropy_coef="steps(1, 2, 3, 4)")
    metrics = jaxrl.a2c.make_train(config, env=env)(KEY, gamma=0.5).metrics
    assert_close(-metrics["loss"] / metrics["entropy"], np.arange(1, 5))


@pytest.mark.slow
def test_acting_follows_a_schedule_too():
    sizes = {"warm_up_steps": 0, "buffer_size": 256, "batch_size": 8, "critic_sizes": (8,)}
    config = small(
        jaxrl.td3,
        exploration_noise="steps(0, 1)",
        learning_rate=0,
        normalize_observations=False,
        **sizes,
    )
    returns = jaxrl.td3.make_train(config, env=Target())(KEY).metrics["episode_return"]
    assert returns[0] == returns[1] and (returns[2:] < returns[0] - 0.3).all()


@pytest.mark.slow
def test_flags_toml_and_python_agree_and_a_run_resumes_exactly(tmp_path):
    config = small(jaxrl.ppo, 6, clip_range="linear(0.2, 0)", entropy_coef="cosine(0.1, 0)")
    (tmp_path / "plain.toml").write_text(to_toml(dataclasses.replace(config, clip_range=0.3)))
    flags = [
        "--clip-range",
        "linear(0.2,0)",
        "--run-dir",
        str(tmp_path / "a"),
        "--eval-episodes",
        "0",
    ]
    assert main(["train", str(tmp_path / "plain.toml"), *flags]) == 0
    assert jaxrl.load_config(tmp_path / "a/config.toml") == config

    jaxrl.fit(config, tmp_path / "b", callback=lambda row, run: row["step"] == 128 and run.stop())
    assert read_csv(tmp_path / "b")["step"].tolist() == [64, 128]
    assert_same(jaxrl.fit(config, tmp_path / "b").policy, jaxrl.load_policy(tmp_path / "a"))
    assert_same(*(read_csv(tmp_path / name) for name in "ab"))
    with pytest.raises(
        jaxrl.ConfigError, match=r"clip_range was 'linear\(0.2, 0.0\)' and is now 0.2"
    ):
        jaxrl.fit(dataclasses.replace(config, clip_range=0.2), tmp_path / "b")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("gamma", "linaer(0.9, 1)", "did you mean 'linear'"),
        ("gamma", "linear(0.9)", "takes 2 to 1,024 finite numbers"),
        ("gamma", "linear(0.9, nan)", "finite numbers"),
        ("gamma", "linear(0.9, 1.1)", "a value of gamma is 1.1, but must be at most 1"),
        ("gamma", "linear(0, 1 at 0.5, 0 at 0.4)", "above the one before"),
        ("gamma", "exponential(1, 0)", "needs values above 0"),
        ("clip_range", "steps(0.2, 0)", "must be above 0"),
        ("stop_at_return", "linear(1, 2)", "cannot follow a schedule"),
        ("num_envs", "linear(4, 8)", "must be a whole number"),
    ],
)
def test_a_wrong_schedule_is_refused(name, text, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.ppo.Config(**{name: text})


def test_train_takes_no_schedule_as_its_first_value():
    with pytest.raises(jaxrl.ConfigError, match="is a schedule, and train takes numbers"):
        jaxrl.a2c.make_train(small(jaxrl.a2c))(KEY, gamma="linear(0.9, 1)")
