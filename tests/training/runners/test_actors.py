"""ActorStates on devices and threads of their own, and sending each frame once."""

import dataclasses
import threading

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.envs.making import make_env
from jaxrl.training.runners.host.acting import ActingPrograms
from tests.helpers import (
    KEY,
    assert_close,
    assert_same,
    full_batch,
    runner_of,
    small,
    trained,
    untimed,
)
from tests.hosted import Probe


@pytest.mark.slow
@pytest.mark.optimized  # Unoptimised programs round differently from each other.
def test_a_split_changes_only_rounding_and_timing_nothing():
    def run(sleep=0.0, **changes):
        config = small(jaxrl.ppo, num_envs=8, policy_lag=1, test_env="same", normalize_returns=True)
        config = dataclasses.replace(full_batch(config), env_options={"sleep": sleep}, **changes)
        result = jaxrl.ppo.make_train(config, env=Probe)(KEY)
        return jax.device_get((result.policy, untimed(result.metrics)))

    split = {"num_devices": 2, "num_actor_devices": 2, "num_actor_threads": 2}
    together, apart = run(), run(**split)
    assert_close(apart, together, 1e-4)
    assert_same(run(0.002, **split), apart)


@pytest.mark.slow
def test_halves_of_whole_episodes_learn_as_the_whole_pool_does():
    config = small(jaxrl.reinforce, total_steps=100, rollout_length=8)
    whole, halves = (
        jaxrl.reinforce.make_train(dataclasses.replace(config, num_actor_threads=n), env=Probe)(KEY)
        for n in (1, 2)
    )
    assert_close((halves.policy, untimed(halves.metrics)), (whole.policy, untimed(whole.metrics)))


def test_actors_keep_off_the_learners_device_and_halves_step_at_once():
    both, seen = threading.Barrier(2, timeout=30), {"act": set(), "update": set()}

    class Meeting(Probe):
        def step(self, action):
            if self.steps == 0:
                both.wait()
            return super().step(action)

    def watched(name, program):
        def call(*arguments):
            results = program(*arguments)
            seen[name].update(*(x.devices() for x in jax.tree.leaves(results)))
            return results

        return call

    split = {"num_envs": 2, "num_actor_devices": 1, "num_actor_threads": 2}
    runner = runner_of(small(jaxrl.impala, 2, **split), Meeting)
    runner.update = watched("update", runner.update)
    runner.acting[0].act = watched("act", runner.acting[0].act)
    trained(runner)
    assert seen == {"update": {jax.devices()[0]}, "act": {jax.devices()[1]}}


@pytest.mark.slow
def test_the_device_rebuilds_ataris_stacks_from_single_frames(monkeypatch):
    options = {"max_episode_steps": 9, "img_height": 12, "img_width": 10, "gray_scale": False}
    config = small(jaxrl.a2c, 3, env="envpool:Seaquest-v5", env_options=options, rollout_length=7)
    config = dataclasses.replace(config, num_devices=2)
    sent, send = set(), ActingPrograms.to_send

    def watched(self, frames):
        sent.add(send(self, frames).shape[1:])
        return send(self, frames)

    once = runner_of(config)
    whole = make_env(config.env, options | {"stack_num": 4})
    monkeypatch.setattr(whole, "frame_stack", 1)
    expected = trained(runner_of(dataclasses.replace(config, env_options={}), whole))
    monkeypatch.setattr(ActingPrograms, "to_send", watched)
    found = trained(once)
    assert sent == {(3, 12, 10)} and np.sum(found.metrics["episodes"]) == 8
    assert_close(
        (found.policy, untimed(found.metrics)), (expected.policy, untimed(expected.metrics))
    )


@pytest.mark.parametrize(
    ("changes", "env", "message"),
    [
        ({"num_actor_devices": 1, "policy_lag": 0}, Probe, "needs policy_lag = 1"),
        ({"num_actor_threads": 3}, Probe, "num_envs = 4 does not divide into 3"),
        ({"num_actor_devices": 4}, Probe, "leaves this one 3; lower"),
        ({"num_actor_threads": 2}, None, "num_actor_threads is for envpool and Gymnasium"),
    ],
)
def test_a_split_that_cannot_work_is_refused(changes, env, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.impala.make_train(small(jaxrl.impala, **changes), env=env)
