"""Gymnasium environments as people write them."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl.envs.making import make_env
from tests.envs.toys import steps, toy, train
from tests.helpers import KEY, Constant, assert_same
from tests.hosted import Toy


def test_an_info_may_vary_and_a_reward_may_be_an_array():
    def info(self):
        count = int(self.np_random.integers(3))
        return {"contacts": np.zeros(count), "event": "bump" if count else 0}

    rows = steps(toy(info=info, pay=lambda *_: np.array([[0.5]])), 8)
    assert [row.reward.tolist() for row in rows[1:]] == [[0.5, 0.5]] * 8


def test_an_environment_may_reuse_its_buffer_and_change_its_action():
    buffer = np.zeros(2, np.float32)

    def show(self):
        buffer[:] = self.time, self.np_random_seed
        return buffer

    def pay(self, action):
        action -= 1
        return action[0]

    action = np.ones((2, 1), np.float32)
    action.flags.writeable = False  # as JAX's are
    rows = steps(toy(show=show, pay=pay, action_space=spaces.Box(0, 1)), 2, [5, 6], action=action)
    assert [x.observation.tolist() for x in rows] == [[[t, 5], [t, 6]] for t in range(3)]
    assert not rows[2].reward.any()


def test_spaces_are_seeded_alike_in_any_process_and_apart_from_each_other():
    env = toy(pay=lambda self, _: self.action_space.np_random.random() - self.np_random.random())
    here, again, away = (steps(env, 3, workers=count) for count in (0, 0, 2))
    assert_same([here, here], [again, away])
    assert here[1].reward.all() and not np.array_equal(*here[1].observation)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"pay": lambda *_: np.ones(2)}, "one number as the reward"),
        ({"pay": lambda *_: None}, "one number as the reward"),
        ({"show": lambda _: np.zeros(1)}, r"observation is not in its space.*shape is \(1,\)"),
        ({"step": lambda self, _: (self.show(), 0, False, {})}, "terminated, truncated and info"),
    ],
)
def test_what_cannot_work_is_named(parts, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        steps(toy(**parts), 1)


def test_one_shared_instance_is_refused_wherever_two_are_needed():
    one = Toy()
    assert len(steps(lambda: one, 1, [0])) == 2
    with pytest.raises(jaxrl.ConfigError, match="returns the same instance"):
        steps(lambda: one, 1)


@pytest.mark.parametrize(
    ("wrapper", "setting"),
    [("NormalizeObservation", "normalize_observations"), ("NormalizeReward", "normalize_returns")],
)
def test_a_wrapper_with_statistics_is_named_with_its_setting(wrapper, setting):
    with pytest.raises(jaxrl.ConfigError, match=f"{wrapper} keeps running.*set {setting} = true"):
        make_env(lambda: gymnasium.Wrapper(getattr(gymnasium.wrappers, wrapper)(Toy())), {})


@pytest.mark.slow
def test_evaluation_cuts_an_episode_at_its_cap_and_says_so(recwarn):
    policy, pay = train(Toy).policy, lambda *_: -1.0
    with pytest.warns(UserWarning, match="33 of 33 episodes had not ended after max_steps = 50,"):
        scores = jaxrl.evaluate(policy, toy(length=0, pay=pay), KEY, num_episodes=33, max_steps=50)
    assert scores.lengths.tolist() == (-scores.returns).tolist() == [50] * 33
    assert jaxrl.evaluate(policy, Toy, KEY, max_steps=8).lengths.min() == 8
    assert not [x for x in recwarn if "max_steps" in str(x.message)]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["called", "traced"])
def test_a_compiled_episode_is_cut_at_the_default_cap(wrap):
    policy, endless = train(Constant()).policy, {"terminate_at": 1e9, "max_steps_in_episode": 1e9}
    play = wrap(lambda x: jaxrl.evaluate(x, Constant(), KEY, num_episodes=1, env_options=endless))
    with pytest.warns(UserWarning, match="max_steps = 100,000"):
        assert play(policy).lengths.tolist() == [100_000]
        jax.effects_barrier()
