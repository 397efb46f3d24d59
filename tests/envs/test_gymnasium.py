import contextlib
import threading
import weakref

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl.core.spaces import Box, Discrete
from jaxrl.envs.gymnasium.group import Group
from jaxrl.envs.making import make_env
from tests.helpers import KEY, assert_same, small
from tests.hosted import Probe


def play(env, seeds, actions):
    with contextlib.closing(env.open(seeds)) as pool:
        return [pool.reset(), *map(pool.step, actions)]


def test_the_final_observation_has_its_own_row():
    env = make_env("gymnasium:Pendulum-v1", {"max_episode_steps": 2})
    rows = play(env, [5], np.ones((3, 1, 1), np.float32))
    assert [(x.first[0], x.terminated[0], x.truncated[0]) for x in rows] == [
        (True, False, False),
        (False, False, False),
        (False, False, True),
        (True, False, False),
    ]
    alone = gymnasium.make("Pendulum-v1")
    expected = [alone.reset(seed=5)[0], *(alone.step([1.0])[0] for _ in range(2)), alone.reset()[0]]
    np.testing.assert_allclose([x.observation[0] for x in rows], expected, 1e-6)
    assert rows[3].reward == 0
    assert env.spec.action == Box((1,), "float32", (-2,), (2,))


def test_termination_wins_over_a_time_limit():
    env = make_env(lambda: gymnasium.wrappers.TimeLimit(Probe(length=-2), 1), {})
    _, last = play(env, [0], np.zeros((1, 1), np.int32))
    assert (last.terminated[0], last.truncated[0]) == (True, False)


def test_subprocesses_play_an_env_registered_here_and_keep_its_order(monkeypatch):
    entry = gymnasium.envs.registration.EnvSpec("Probe-v0", lambda: Probe(length=2))
    monkeypatch.setitem(gymnasium.registry, "Probe-v0", entry)
    here, away = (make_env("gymnasium:Probe-v0", {}, workers) for workers in (0, 2))
    assert here.spec.observation == {
        "time": Box((1,)),
        "more": (Discrete(3), Box((2,), "int8", holds="bits")),
    }
    actions = np.random.default_rng(0).integers(2, size=(9, 5))
    assert_same(play(away, [*range(5)], actions), play(here, [*range(5)], actions))


@pytest.mark.slow
def test_evaluation_plays_whole_episodes_without_favouring_short_ones():
    class ShortOrLong(Probe):
        def step(self, action):
            self.time += 1
            return self.look(), 2.0, self.time >= (20 if self.cue else 1), False, {}

    policy = jaxrl.a2c.make_train(small(jaxrl.a2c, 1, recurrent="gru"), env=Probe)(KEY).policy
    scores = jaxrl.evaluate(policy, ShortOrLong, KEY, num_episodes=601)
    assert set(scores.lengths.tolist()) == {1, 20}
    assert_same(scores.returns, 2 * scores.lengths)
    assert len(scores.lengths) == 601
    assert (scores.lengths == 1).mean() == pytest.approx(1 / 3, abs=0.06)


def with_spaces(**replaced):
    return type("Odd", (Probe,), replaced)


@pytest.mark.parametrize(
    ("env", "fields", "message"),
    [
        (None, {"env": "gymnasium:Cartpole-v1"}, "did you mean 'CartPole-v1'"),
        (None, {"env": "gymnasium:no_such_module:X-v0"}, "names the module 'no_such_module'"),
        (None, {"env": "gymnasium:CartPole-v1", "env_options": {"x": 1}}, "x is no argument"),
        (None, {"env": "gymnasium:CartPole-v1", "env_options": {"x": "a"}}, "check env_options"),
        (Probe(), {}, "pass a function"),
        (lambda: gymnasium.make_vec("CartPole-v1"), {}, "give the function an argument num_envs"),
        (lambda: 3, {}, "must return one gymnasium.Env"),
        (with_spaces(action_space=spaces.Discrete(2, start=2**40)), {}, "goes past 32 bits"),
        (with_spaces(action_space=spaces.Box(2**40, 2**41, (), int)), {}, "leave no int32 value"),
        (lambda one=Probe(): gymnasium.Wrapper(one), {}, "returns the same instance"),  # noqa: B008
        (Probe, {"num_envs": 100_000, "rollout_length": 1}, "the most is 65,536"),
        (
            with_spaces(observation_space=spaces.Dict(mission=spaces.Text(5))),
            {},
            r"observation\['mission'\] is in the unsupported space Text",
        ),
        (with_spaces(lock=threading.Lock()), {"num_env_workers": 1}, "cannot be sent"),
    ],
)
def test_bad_environments_are_explained(env, fields, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.a2c.make_train(fields, env=env)


def test_a_closed_environment_is_freed_without_waiting_for_the_collector():
    group = Group(lambda: gymnasium.make("CartPole-v1"), 1)
    inner = weakref.ref(group.envs[0].unwrapped)
    group.close()
    del group
    assert inner() is None
