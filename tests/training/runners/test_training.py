import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.core.records import Packed
from jaxrl.feeds.feed import EpisodeTotals
from jaxrl.training.runners import streams
from jaxrl.training.runners.summary import Summary
from tests.helpers import KEY, Constant, collect, runner_of, small


@pytest.mark.parametrize(
    ("key", "hyperparameters", "message"),
    [
        (0, {}, r"key is 0.*jax.random.key\(0\)"),
        (jax.random.split(KEY), {}, "must be one key; map with jax.vmap"),
        (KEY, {"gama": 0.9}, "did you mean 'gamma'"),
        (KEY, {"num_envs": 8}, "num_envs shapes the compiled program"),
        (KEY, {"gamma": 2.0}, "gamma is 2.0, but must be at most 1"),
        (KEY, {"gamma": jnp.ones(3)}, r"jax.vmap\(train\)\(keys, gamma=values\)"),
    ],
)
def test_bad_arguments_are_refused_before_compiling(key, hyperparameters, message, compiles):
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.ppo.make_train("ppo/cartpole")(key, **hyperparameters)
    assert "jit(run)" not in compiles


def test_a_learning_rate_is_not_silently_ignored():
    with pytest.raises(jaxrl.ConfigError, match="learning_rate has no effect"):
        jaxrl.a2c.make_train({}, optimizer=optax.sgd(1))(KEY, learning_rate=0.1)


@pytest.mark.parametrize("source", ["ppo/cartpole", jaxrl.ppo.Config()])
def test_another_algorithms_config_is_refused(source):
    with pytest.raises(jaxrl.ConfigError, match="algorithm is 'ppo'"):
        jaxrl.a2c.make_train(source)


@pytest.mark.slow
def test_make_train_can_be_called_inside_a_trace():
    def run(rate):
        config = small(jaxrl.a2c, env="Pendulum-v1", env_options={"g": 9.0})
        return jaxrl.a2c.make_train(config, optimizer=optax.sgd(rate))(KEY).metrics["loss"]

    losses = jax.jit(jax.vmap(run))(jnp.array([0.0, 0.1]))
    assert losses[0, 0] == losses[1, 0]
    assert losses[0, -1] != losses[1, -1]


def test_no_key_is_used_twice_within_a_run_or_by_the_next_seed():
    keys = [
        jax.random.key_data(streams.key_at(origin, kind, jnp.arange(50), position))
        for origin in (streams.origin_of(jax.random.key(seed)) for seed in (0, 1))
        for kind in (streams.WEIGHTS, streams.START, streams.STEP, streams.ACT, streams.LEARN)
        for position in range(5)
    ]
    assert len(np.unique(np.concatenate(keys), axis=0)) == 2 * 5 * 5 * 50


@pytest.mark.slow
def test_every_step_of_every_rollout_gets_fresh_independent_noise():
    class Noise(Constant):
        def pay(self, key, state, action, params):
            return jax.random.uniform(key)

    runner = runner_of(small(jaxrl.a2c, num_envs=16, rollout_length=64, learning_rate=0), Noise())
    first, second = (collect(runner, warm_up)[1] for warm_up in (0, 1))
    rewards = np.concatenate([first.reward, second.reward])
    assert len(np.unique(rewards)) > 0.995 * rewards.size
    for a, b in [
        (rewards[1:], rewards[:-1]),
        (rewards[:, 1:], rewards[:, :-1]),
        (first.reward, first.action),
        (first.action, second.action),
    ]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.1


def test_a_summary_weighs_by_episodes_and_by_rows_and_does_not_drift():
    def add(summary, rows, finished, score, loss):
        episodes = EpisodeTotals(*jnp.float32([rows, finished, score, 0, 0]))
        return summary.add(episodes, Packed.of({"loss": jnp.float32(loss)}))

    empty = Summary.empty(np.int32, ("loss",))
    means = add(add(empty, 30, 1, 10, 1.0), 10, 3, 6, 5.0).report()
    assert (means["episode_return"], means["loss"]) == (4, 2)

    long = jax.lax.fori_loop(0, 10**6, lambda _, s: add(s, 512, 33, 33 * 0.1, 0.1), empty)
    assert long.episodes == 33 * 10**6
    assert long.report()["episode_return"] == pytest.approx(0.1, rel=1e-6)
