"""Gymnasium environments with one habit each, and ways to train and score on them."""

import contextlib

import gymnasium
import jax
import numpy as np
from gymnasium import spaces

import jaxrl
from jaxrl.envs import make_env
from tests.helpers import KEY, small

LEARN = {"updates": 24, "num_envs": 8, "rollout_length": 32, "hidden_sizes": (64,)}
LEARN |= {"gamma": 0.0, "learning_rate": 1e-2}


class Toy(gymnasium.Env):
    """Shows samples of its space, and refuses any action that is outside the other."""

    length = 8
    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward, self.time = self.pay(action), self.time + 1
        return self.show(), reward, self.time == self.length, False, self.info()

    def show(self):
        self.shown = self.observation_space.sample()
        return self.shown

    def pay(self, action):
        return 0.0

    def info(self):
        return {}


def toy(**parts):
    return type("Changed", (Toy,), parts)


def train(env, network=None, updates=1, **settings):
    config = small(jaxrl.ppo, updates, **settings)
    return jaxrl.ppo.make_train(config, env=env, network=network)(KEY)


def reward_per_step(policy, env):
    scores = jaxrl.evaluate(policy, env, jax.random.key(1), num_episodes=32, greedy=True)
    return float(scores.returns.sum() / scores.lengths.sum())


def steps(env, count, seeds=(0, 1), workers=0, action=None):
    """The first timesteps of a pool."""
    action = np.zeros(len(seeds), np.int32) if action is None else action
    with contextlib.closing(make_env(env, {}, workers).open(list(seeds))) as pool:
        return [pool.reset(), *(pool.step(action) for _ in range(count))]


class Reread(Toy):
    """Each of its spaces is read otherwise with `env_version` 1."""

    observation_space = spaces.Dict(
        board=spaces.Box(0, 2, (2, 2), np.uint8),
        cue=spaces.Discrete(3, start=2),
        dials=spaces.MultiDiscrete([2, 3]),
    )
    action_space = spaces.Box(-10, 30, (1,))

    def pay(self, action):
        return -abs(float(action[0]) - self.shown["cue"])
