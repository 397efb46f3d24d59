"""Gymnasium environments with one habit each, and ways to train and score on them."""

import contextlib

import jax
import numpy as np
from gymnasium import spaces

import jaxrl
from jaxrl.envs.making import make_env
from tests.helpers import KEY, small
from tests.hosted import Toy

LEARN = {"updates": 24, "num_envs": 8, "rollout_length": 32, "hidden_sizes": (64,)}
LEARN |= {"gamma": 0.0, "learning_rate": 1e-2}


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
    """Each of its spaces is read otherwise with `plain_spaces`."""

    observation_space = spaces.Dict(
        board=spaces.Box(0, 2, (2, 2), np.uint8),
        cue=spaces.Discrete(3, start=2),
        dials=spaces.MultiDiscrete([2, 3]),
    )
    action_space = spaces.Box(-10, 30, (1,))

    def pay(self, action):
        return -abs(float(action[0]) - self.shown["cue"])
