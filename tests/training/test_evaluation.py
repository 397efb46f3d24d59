import jax
import numpy as np
import pytest

import jaxrl
from tests.helpers import KEY, Constant, ShortOrLong, assert_same, runner_of, small


def untrained(env):
    agent = runner_of(small(jaxrl.a2c), env).algorithm
    return agent.actor.policy(agent.init(KEY).params)


def test_short_episodes_are_not_favoured():
    scores = jaxrl.evaluate(untrained(ShortOrLong()), ShortOrLong(), KEY, num_episodes=2001)
    assert scores.returns.shape == (2001,)
    assert_same(scores.returns, scores.lengths)
    assert np.unique(scores.lengths).tolist() == [1, 20]
    assert (scores.lengths == 1).mean() == pytest.approx(0.5, abs=0.04)


def test_options_apply():
    options = {"max_steps_in_episode": 7, "reward": 0.5}
    scores = jaxrl.evaluate(untrained(Constant()), Constant(), KEY, env_options=options)
    assert (scores.returns.tolist(), scores.lengths.tolist()) == ([3.5] * 100, [7] * 100)


def test_scoring_again_does_not_compile_again(compiles):
    policy = untrained("CartPole-v1")
    keys = map(jax.random.key, (0, 0, 1))  # No other test has compiled this number of episodes.
    a, b, c = (jaxrl.evaluate(policy, "CartPole-v1", key, num_episodes=43) for key in keys)
    assert_same(a, b)
    assert (a.returns != c.returns).any()
    assert compiles.count("jit(_play)") == 1


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("Acrobot-v1", {}, "but the policy trained on"),
        ("CartPole-v1", {"num_episodes": 0}, "num_episodes is 0, but must be at least 1"),
    ],
)
def test_bad_input_is_refused(env, options, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.evaluate(untrained("CartPole-v1"), env, KEY, **options)
