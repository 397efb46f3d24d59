"""Options that follow a schedule, are drawn, are mapped over, or are set by a callback."""

import json

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnax.wrappers import FlattenObservationWrapper

import jaxrl
from jaxrl import extend
from jaxrl.cli import main
from tests.helpers import KEY, Constant, assert_close, assert_same, small
from tests.hosted import Toy


class Paying(extend.Env):
    """Its episodes have three steps that each pay `reward`."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, reward=1.0):
        self.reward, self.unread, self.steps = reward, 0.0, 3

    def reset(self, key):
        return 0, extend.TimeStep(jnp.zeros(1))

    def step(self, time, action, key):
        return time + 1, extend.TimeStep(
            jnp.zeros(1), self.reward, False, time + 1 == int(self.steps)
        )


class Doubling(Paying):
    def __init__(self, reward=1.0):
        super().__init__(reward)
        self.double = 2 * reward


class Hosted(Toy):
    length, reward = 3, 1.0

    def reset(self, *, seed=None, options=None):
        self.reward = (options or {}).get("pay", self.reward)
        return super().reset(seed=seed)

    def pay(self, action):
        return self.reward


extend.register_suite("paying", lambda name, **options: globals()[name](**options))
ENVS = {
    "gymnax": (Constant(), "reward", {"terminate_at": 3}),
    "own": (Paying(), "reward", {}),
    "attribute": (Hosted, "reward", {}),
    "reset": (Hosted, "reset:pay", {}),
}


def config_for(kind, value, **changes):
    _, name, others = ENVS[kind]
    return small(jaxrl.a2c, env_options={name: value} | others, **changes)


@pytest.mark.parametrize("kind", ENVS)
def test_each_update_has_its_value_and_evaluation_the_last(kind):
    env, name, _ = ENVS[kind]
    train = jaxrl.a2c.make_train(config_for(kind, "linear(0, 8)", num_logs=4), env=env)
    policy, _, metrics = train(KEY)
    assert_close(metrics[f"schedule/env_options.{name}"], np.float32([0, 2, 4, 6]))
    # A reset's option acts from the next episode on, and the first of four has begun.
    late = np.float32([0, 1.5, 1.5, 1.5]) * (kind == "reset")
    assert_close(metrics["episode_return"], np.float32([0, 6, 12, 18]) - late)
    assert jaxrl.evaluate(policy, env, KEY, num_episodes=2).returns.tolist() == [24, 24]


@pytest.mark.parametrize("kind", ENVS)
def test_a_range_is_drawn_once_for_each_episode(kind):
    env = ENVS[kind][0]
    policy, _, metrics = jaxrl.a2c.make_train(config_for(kind, "uniform(2, 4)"), env=env)(KEY)
    assert 8 < metrics["episode_return"].mean() < 10 and np.ptp(metrics["episode_return"]) > 0
    episodes = jaxrl.collect(policy, env, KEY, num_episodes=96)
    paid = np.stack([x["rewards"] for x in episodes])
    assert (paid == paid[:, :1]).all() and len(set(paid[:, 0])) == 96
    assert 2 <= paid.min() < 2.2 and 3.8 < paid.max() <= 4


@pytest.mark.parametrize("kind", ["gymnax", "own"])
def test_train_is_mapped_over_an_option_and_each_policy_is_scored_with_its_own(kind):
    env = ENVS[kind][0]
    train = jaxrl.a2c.make_train(config_for(kind, 1.0), env=env)
    policies, _, metrics = jax.vmap(lambda x: train(KEY, env_options={"reward": x}))(
        jnp.arange(3.0)
    )
    assert metrics["episode_return"][:, -1].tolist() == [0, 3, 6]
    scores = jax.vmap(lambda x: jaxrl.evaluate(x, env, KEY, num_episodes=1))(policies)
    assert scores.returns[:, 0].tolist() == [0, 3, 6]
    told = {"num_episodes": 1, "env_options": {"reward": 7.0} | ENVS[kind][2]}
    assert jaxrl.evaluate(jax.tree.map(lambda x: x[2], policies), env, KEY, **told).returns == 21


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["own", "attribute"])
def test_a_callbacks_change_needs_no_compile_and_outlasts_a_stop(kind, tmp_path, compiles):
    def harder(row, run):
        counts.append(len(compiles))
        if row["step"] in (128, 192) and "loss" in row:
            more = run.values["env_options.reward"] + 1
            run.set(learning_rate=0.0, env_options={"reward": more})

    def stop(row, run):
        policies.append(run.policy)
        if row["step"] == 256:
            run.stop()

    counts, policies, env, config = [], [], ENVS[kind][0], config_for(kind, 1.0, updates=6)
    options = {"env": env, "eval_every_steps": 64, "eval_episodes": 2}
    movable = ["learning_rate", "env_options.reward"]
    jaxrl.fit(config, tmp_path, callback=[harder, stop], movable=movable, **options)
    assert counts[3] == counts[-1]
    resumed = jaxrl.fit(tmp_path, tmp_path, **options)
    assert resumed.metrics["episode_return"].tolist() == [3, 3, 6, 9, 9, 9]
    assert_same(resumed.policy.params.weights, policies[2].params.weights)
    assert (tmp_path / "evaluations.csv").read_text().splitlines()[-1].startswith("384,9.0")
    assert jaxrl.evaluate(jaxrl.load_policy(tmp_path), env, KEY, num_episodes=1).returns == 9
    changes = json.loads((tmp_path / "changes.json").read_text())["changes"]
    assert changes[1] == {"step": 192, "set": {"env_options.reward": 3.0}}


@pytest.mark.slow
def test_the_command_line_takes_a_schedule_for_subprocesses(tmp_path, capsys):
    flags = "--env gymnasium:CartPole-v1 --total-steps 512 --num-env-workers 1 --eval-episodes 8"
    options = ["--env-options", "x_threshold=linear(2.4, 1e-9)", "--run-dir", str(tmp_path)]
    assert main(["train", "a2c/cartpole", *flags.split(), *options]) == 0
    assert "return 1.00 " in capsys.readouterr().out


class Deriving(Hosted):
    def __init__(self, reward=1.0):
        self.reward, self.double = reward, 2 * reward


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPole-v1", {"gravity": "uniform(9, 5)"}, "the lesser first"),
        ("CartPole-v1", {"gravity": "linear(9)"}, "env_options.gravity is 'linear.* 2 to"),
        ("CartPole-v1", {"max_steps_in_episode": "linear(5, 9)"}, "must name a number"),
        ("gymnasium:CartPole-v1", {"gravty": "linear(5, 9)"}, "did you mean 'gravity'"),
        ("grid:Empty-5x5", {"maze_seed": "linear(5, 9)"}, "only when it is built"),
        ("paying:Doubling", {"reward": "linear(5, 9)"}, "works out 'double' from it"),
        (Deriving, {"reward": "linear(5, 9)"}, "works out 'double' from it"),
        (Paying(), {"unread": "linear(5, 9)"}, "neither step nor reset reads it"),
        (Paying(), {"steps": "linear(5, 9)"}, "needs a Python number"),
        (FlattenObservationWrapper(Constant()), {"reward": "uniform(5, 9)"}, "take its wrappers"),
        (lambda: gymnasium.make_vec("CartPole-v1"), {"gravity": 5.0}, "cannot reach a VectorEnv"),
    ],
)
def test_an_option_that_could_not_move_is_refused(env, options, message):
    named, own = ({"env": env}, None) if isinstance(env, str) else ({}, env)
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.a2c.make_train({"env_options": options} | named, env=own)


@pytest.mark.parametrize(
    ("movable", "message"),
    [
        (["env_options.length"], "has no first value"),
        (["env_options.gravity"], r"is linear\(1, 2\) in the config"),
        (["entropy_coef"], "follows linear"),
        (["num_envs"], "shapes the compiled program"),
        (["gama"], "did you mean 'gamma'"),
    ],
)
def test_what_cannot_be_movable_is_refused_before_any_folder(movable, message, tmp_path):
    config = {"algorithm": "a2c", "entropy_coef": "linear(1, 0)"}
    config["env_options"] = {"gravity": "linear(1, 2)"}
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.fit(config, tmp_path / "run", movable=movable)
    assert not (tmp_path / "run").exists()
