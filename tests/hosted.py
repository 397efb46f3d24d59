"""Host environments for tests. Subprocesses import this, so it imports little."""

import ctypes
import os
import random
import sys
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Probe(gymnasium.Env):
    """Shows the time and its seed's remainder, and pays the action. `fault` strikes at `at`."""

    observation_space = spaces.Dict(
        time=spaces.Box(0, np.inf, (1,), np.float64),
        more=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)]),
    )
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, sleep=0.0, fault="", at=0, log=None):
        self.length, self.sleep, self.fault, self.at, self.log = length, sleep, fault, at, log
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None and self.log is not None:
            self.log.append(seed)
        self.time, self.cue = 0, int(self.np_random.integers(3))
        return self.look(), {}

    def step(self, action):
        self.time, self.steps = self.time + 1, self.steps + 1
        if self.sleep:
            time.sleep(random.random() * self.sleep)
        reward = float(action)
        if self.steps == self.at:
            reward = self.strike()
        return self.look(), reward, self.time >= self.length + self.cue, False, {}

    def look(self):
        return {"time": np.array([self.time], float), "more": (self.cue, np.int8([0, 1]))}

    def strike(self):
        if self.fault == "raise":
            raise KeyError("the probe broke")
        if self.fault == "die":
            os._exit(7)
        if self.fault == "exit":
            sys.exit(0)
        if self.fault in ("hang", "hang-in-C"):
            os.write(1, b"hanging\n")
        if self.fault == "hang-in-C":  # A second lock of a mutex, which no signal interrupts.
            mutex = ctypes.create_string_buffer(64)
            [ctypes.CDLL(None).pthread_mutex_lock(mutex) for _ in range(2)]
        if self.fault == "hang":
            time.sleep(600)
        return np.nan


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


gymnasium.register("HostedProbe-v0", Probe, disable_env_checker=True)
