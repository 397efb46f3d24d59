"""A Gymnasium `VectorEnv`, in each of its modes."""

from functools import partial

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

import jaxrl
from tests.algorithms.off_policy.variants import tiny
from tests.helpers import KEY, assert_close, assert_same, small


class Counting(gymnasium.Env):
    """It shows its time, pays 1, and meets a time limit after `length` steps, or else ends."""

    observation_space = spaces.Dict(time=spaces.Box(0, 1, (8,)))
    action_space = spaces.Discrete(2)

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.look(), {}

    def step(self, action):
        self.time += 1
        ends = self.time == self.length
        return self.look(), 1.0, ends and self.length == 2, ends, {"age": self.time}

    def look(self):
        return {"time": np.eye(8, dtype=np.float32)[self.time]}


def counting(mode, num_envs):
    makers = [partial(Counting, (2, 3, 5, 7)[i % 4]) for i in range(num_envs)]
    return SyncVectorEnv(makers, autoreset_mode=mode, copy=False)


MODES = pytest.mark.parametrize("mode", list(AutoresetMode))


@MODES
def test_every_step_reaches_the_buffer_with_its_true_next_observation(mode):
    config = tiny("dqn", 12, buffer_size=256, n_step=2, gamma=0.5, log_info=["age"], num_logs=1)
    policy, state, metrics = jaxrl.dqn.make_train(config, env=partial(counting, mode))(KEY)
    assert (
        metrics["episode_return"] == metrics["episode_length"] == pytest.approx(metrics["info/age"])
    )
    buffer = jaxrl.feeds.Buffer(64, 0.5, 2, may_wait=mode != AutoresetMode.NEXT_STEP)
    batch = jax.device_get(buffer.sample(state.stored, KEY, 2048))
    batch = jax.tree.map(lambda x: x[batch.valid], batch)
    now, after = (x["time"].argmax(-1) for x in (batch.observation, batch.next_observation))
    lengths, steps = np.array([2, 3, 5, 7])[batch.env], np.where(batch.reward == 1, 1, 2)
    assert {(n, t) for n in (2, 3, 5, 7) for t in range(n)} == set(zip(lengths, now, strict=True))
    ends = (lengths == 2) & (now + steps == 2)
    assert_same((batch.discount, after), (0.5**steps * ~ends, (now + steps) * ~ends))

    scores = jaxrl.evaluate(policy, partial(counting, mode), KEY, num_episodes=64, log_info=["age"])
    assert_same(scores[:2], (np.tile([2, 3, 5, 7], 16),) * 2)
    assert_same(scores.info["age"], scores.lengths)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a2c", "reinforce"])
@MODES
def test_a_time_limit_bootstraps_from_the_final_observation(name, mode):
    def make(num_envs):
        return SyncVectorEnv(
            [partial(Counting, 3 + i % 2) for i in range(num_envs)], autoreset_mode=mode
        )

    changes = {"gamma": 0.5, "normalize_observations": False, "learning_rate": 0.01}
    config = small(getattr(jaxrl, name), 300 if name == "a2c" else 2, rollout_length=6, **changes)
    policy, _, metrics = jaxrl.extend.make_train(config, env=make)(KEY)
    assert 3.3 < np.nanmean(metrics["episode_return"]) < 3.7
    if name == "a2c":  # Time 3 is final for one half, and the other half's steps value it.
        value = partial(policy.value, carry=policy.initial_carry())
        values = [value({"time": x}) for x in np.eye(8, dtype=np.float32)[:5]]
        assert_close(np.array(values[:-1]), 1 + 0.5 * np.array(values[1:]), 0.03)


@pytest.mark.slow
def test_the_usual_mode_trains_as_single_environments_do():
    config = small(jaxrl.a2c, env="gymnasium:CartPole-v1", recurrent="gru")
    alone = jaxrl.a2c.make_train(config)(KEY).policy.params
    make = partial(gymnasium.make_vec, "CartPole-v1", vectorization_mode="sync")
    assert_same(jaxrl.a2c.make_train(config, env=make)(KEY).policy.params, alone)


class Foreign:
    """Another library's array, which can be read only through DLPack."""

    def __init__(self, x):
        self.x = jnp.asarray(x)
        self.__dlpack__, self.__dlpack_device__ = self.x.__dlpack__, self.x.__dlpack_device__


class OnDevice(VectorEnv):
    """As a GPU's simulators are: of one size, and resetting in the same step."""

    metadata = {"autoreset_mode": "SameStep"}  # noqa: RUF012
    num_envs, built = 4, 0
    single_observation_space, single_action_space = spaces.Box(0, 9, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, key="final_observation"):
        self.key, type(self).built = key, self.built + 1

    def reset(self, *, seed=None, options=None):
        self.time = jnp.zeros(4)
        return Foreign(self.time[:, None]), {}

    def step(self, action):
        assert isinstance(action, jax.Array)
        final = self.time + 1
        self.time = final * (goes_on := final < jnp.arange(2, 6))
        signals = map(Foreign, (self.time[:, None], final, goes_on & False, ~goes_on))
        return *signals, {self.key: Foreign(final[:, None])}


def test_a_simulators_arrays_come_through_dlpack_and_it_is_built_once():
    before = OnDevice.built
    policy, state, _ = jaxrl.td3.make_train(tiny("td3"), env=OnDevice)(KEY)
    assert OnDevice.built == before + 1
    assert state.stored.rows.observation.max((1, 2)).tolist() == [2, 3, 4, 5]
    assert jaxrl.evaluate(policy, OnDevice, KEY, num_episodes=6).returns.tolist() == [
        3,
        6,
        10,
        15,
        3,
        6,
    ]


@pytest.mark.parametrize(
    ("env", "changes", "message"),
    [
        (OnDevice, {"num_envs": 8}, "set num_envs = 4, or give the function an argument"),
        (OnDevice, {"num_env_workers": 2}, "num_env_workers cannot reach a VectorEnv"),
        (type("Mute", (OnDevice,), {"metadata": {}}), {}, "does not say when it resets"),
        (partial(OnDevice, "last"), {}, "has no 'final_obs' to bootstrap from"),
        (
            lambda: gymnasium.wrappers.vector.NormalizeReward(counting(AutoresetMode.NEXT_STEP, 4)),
            {},
            "keeps running statistics",
        ),
    ],
)
def test_what_would_go_wrong_is_refused(env, changes, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.a2c.make_train(small(jaxrl.a2c, **changes), env=env)(KEY)
