"""Whatever a wrapper does to rewards, the ones that are reported are the environment's own."""

from functools import partial

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import wrappers
from gymnax.wrappers.purerl import GymnaxWrapper, LogWrapper

import jaxrl
from jaxrl.envs.making import make_env
from tests.envs.toys import steps, toy, train
from tests.helpers import KEY, Clock, play


def tenfold():
    return wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda reward: 10 * reward)


def test_gymnasiums_logs_and_scores_are_from_under_its_wrappers():
    result = train(tenfold, rollout_length=64)
    metrics = result.metrics
    np.testing.assert_allclose(metrics["episode_return"], metrics["episode_length"], 1e-5)
    for options, factor in [({}, 1), ({"score_wrappers": True}, 10)]:
        scores = jaxrl.evaluate(result.policy, tenfold, KEY, num_episodes=2, env_options=options)
        assert scores.returns.tolist() == (factor * scores.lengths).tolist()


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_the_rewards_of_skipped_frames_are_added(workers):
    def build():
        skipping = wrappers.MaxAndSkipObservation(gymnasium.make("CartPole-v1"), 3)
        return wrappers.ClipReward(skipping, 0, 1)

    opened, after = steps(build, 1, workers=workers)
    assert opened.raw_reward.tolist() == [0, 0]
    assert (after.reward.tolist(), after.raw_reward.tolist()) == ([1, 1], [3, 3])


def test_a_wrapper_that_joins_the_parts_of_a_reward_defines_it():
    parts = toy(pay=lambda *_: np.array([1.0, 2.0]))
    assert steps(lambda: wrappers.TransformReward(parts(), sum), 1)[1].raw_reward.tolist() == [3, 3]


def test_running_statistics_are_taken_when_they_are_frozen_or_allowed():
    def build(updates=True):
        env = wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))
        env.update_running_mean = updates
        return env

    make_env(build, {"updates": False})
    make_env(build, {"allow_running_statistics": True})


class Skipping(GymnaxWrapper):
    """Takes two steps in a compiled scan, and pays 10 for them."""

    @partial(jax.jit, static_argnums=0)
    def step(self, key, state, action, params):
        def once(state, _):
            result = self._env.step(key, state, action, params)
            return result[1], result

        results = jax.lax.scan(once, state, length=2)[1]
        observation, state, _, *rest = jax.tree.map(lambda x: x[-1], results)
        return observation, state, jnp.float32(10), *rest


@pytest.mark.parametrize(("is_outer", "score"), [(False, 2), (True, 10)])
def test_gymnax_reports_the_reward_from_under_its_wrappers(is_outer, score):
    options = {"terminate_at": 4, "score_wrappers": is_outer}
    rows = play(make_env(LogWrapper(Skipping(Clock())), options), 4)
    assert rows.reward[:, 0].tolist() == [10, 10, 0, 10]
    assert rows.raw_reward[:, 0].tolist() == [score, score, 0, score]


def test_a_gymnax_wrapper_that_hides_the_reward_or_keeps_statistics_is_refused():
    class Branching(GymnaxWrapper):
        def step(self, key, state, action, params):
            step = partial(self._env.step, key, state, action, params)
            return jax.lax.cond(action > 0, step, step)

    class Standardising(GymnaxWrapper):
        def reset(self, key, params):
            observation, state = self._env.reset(key, params)
            return observation, {"mean": 0.0, "var": 1.0, "inner": state}

    with pytest.raises(jaxrl.ConfigError, match=r"within a cond.*score_wrappers"):
        make_env(Branching(Clock()), {})
    make_env(Branching(Clock()), {"score_wrappers": True})
    with pytest.raises(jaxrl.ConfigError, match=r"Standardising.*keeps running statistics"):
        make_env(Standardising(Clock()), {})


@pytest.mark.slow
def test_jumanji_reports_the_reward_from_under_its_wrappers():
    import jumanji.wrappers

    class Bonus(jumanji.wrappers.Wrapper):
        def step(self, state, action):
            state, after = self._env.step(state, action)
            return state, after.replace(reward=after.reward + 10)

    rows = play(make_env(Bonus(jumanji.make("Snake-v1")), {}), 1)
    assert rows.reward - rows.raw_reward == 10
