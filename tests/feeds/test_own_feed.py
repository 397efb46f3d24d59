"""Feeds that a user writes with the public names alone."""

import dataclasses
from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import extend, feeds
from jaxrl.envs.making import make_env
from tests.helpers import KEY, Clock, OnHost, assert_close


class Lessons(NamedTuple):
    observation: jax.Array
    action: jax.Array
    valid: jax.Array


class Logged(feeds.Feed):
    """A controller's log, in which the action says whether the observation is above 0."""

    def serve(self, learn, state, stored, rollout, key):
        seen = jax.random.normal(key, (1, 32, 1))
        batch = Lessons(seen, jnp.int32(seen[..., 0] > 0), jnp.ones((1, 32), bool))
        state, metrics, _ = learn(state, batch, key)
        return state, stored, metrics


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(extend.TorsoConfig, extend.OptimizerConfig):
    algorithm = "cloning"


def build(config, context):
    actor = extend.actor(config, context)
    descent = extend.descent(config, context, actor)

    def loss(policy, batch):
        return {"loss": -policy.look(batch.observation).distribution.log_prob(batch.action)}

    def learn(state, batch, key):
        return descent.step(loss, state, batch)

    init = partial(extend.State.init, actor, descent)
    return extend.Algorithm(Logged(config.rollout_length), actor, init, learn)


make_train = extend.register_algorithm(Config, build)


def test_a_feed_can_bring_its_own_data_and_play_nothing_on_either_runner():
    settings = {"num_envs": 1, "rollout_length": 1, "total_steps": 60, "num_logs": 2}
    config = Config(**settings, hidden_sizes=(), learning_rate=0.1, normalize_observations=False)
    compiled, hosted = (make_train(config, env=x)(KEY) for x in (Clock(), OnHost(Clock(), {})))
    assert_close(compiled.policy.params, hosted.policy.params)
    for result in (compiled, hosted):
        assert result.metrics["episodes"].tolist() == [0, 0]
        assert result.metrics["loss"][1] < result.metrics["loss"][0] < np.log(2)
    chosen = compiled.policy.look(jnp.array([[[-1.0], [1.0]]])).distribution.mode()
    assert chosen.tolist() == [[0, 1]]


@pytest.mark.slow
def test_a_replay_feed_keeps_extras_and_critics_take_a_network_and_need_no_targets():
    class Constant(nn.Module):
        @nn.compact
        def __call__(self, observations, actions):
            return self.param("value", lambda _: jnp.float32(4)) + 0 * actions

    config = jaxrl.td3.Config(gamma=0.5, hidden_sizes=(4,), normalize_rewards=False)
    context = extend.Context(make_env("Pendulum-v1", {}).spec)
    actor = extend.BoundedActor(config, context, critic=Constant())
    critics = extend.Critics(config, context, actor, has_targets=False)
    params = actor.init(KEY)[0]
    state = critics.init(KEY, params)
    assert state.targets is None

    rows, no = jnp.arange(4.0)[:, None], jnp.zeros((4, 1), bool)
    seen, action = jnp.zeros((4, 1, 3)), jnp.zeros((4, 1, 1))
    rollout = feeds.Trajectory(seen, no, action, {"memory": 10 * rows}, rows, no, ~no)
    buffer = feeds.Buffer(8, 0.5, keeps_extras=True)
    batch = buffer.sample(buffer.add(buffer.init(rollout), rollout), KEY, 16)
    assert_close(batch.extras["memory"], 10 * batch.reward)

    metrics = critics.learn(state, actor.policy(params), batch, batch.action)[1]
    assert_close(metrics["loss"], jnp.mean((batch.reward + 0.5 * 4 - 4) ** 2))
