"""Stable-Baselines3 on the CPU, with its own Atari preprocessing and Nature CNN.

The tuned variant steps envpool, and keeps its network's channels last.
"""

from typing import Any

import ale_py
import gymnasium
import torch
from common import WARM_UP, finish, peak_mib, read_job, timed, variant
from pools import make_pool
from sb3_model import build
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack


class Pooled(VecEnv):
    """Only its speed matters, so the rows on which envpool resets are learned from as well."""

    step_async = close = set_attr = env_method = env_is_wrapped = step_wait = lambda *_: None

    def __init__(self, pool: Any, count: int) -> None:
        super().__init__(count, pool.observation_space, pool.action_space)
        self.pool, self.infos = pool, [{}] * count

    def get_attr(self, *_: Any) -> list[None]:
        return [None] * self.num_envs

    def reset(self) -> Any:
        return self.pool.reset()[0]

    def step(self, actions: Any) -> Any:
        frames, rewards, terminated, truncated, _ = self.pool.step(actions)
        return frames, rewards, terminated | truncated, self.infos


settings, (seed,) = read_job(assumed={"network": "nature_cnn", "shared_network": True})
if variant() == "tuned":
    env = Pooled(make_pool(settings, seed), settings["num_envs"])
else:
    gymnasium.register_envs(ale_py)
    game = settings["env"].removeprefix("envpool:").removesuffix("-v5")
    env = VecFrameStack(make_atari_env(f"{game}NoFrameskip-v4", settings["num_envs"], seed), 4)
model = build(settings, seed, "CnnPolicy", env, {})
if variant() == "tuned":
    model.policy.to(memory_format=torch.channels_last)

model.learn(WARM_UP * settings["num_envs"] * settings["rollout_length"])
_, seconds = timed(lambda: model.learn(settings["total_steps"], reset_num_timesteps=False))
finish(
    ["stable-baselines3", "torch", "gymnasium", "ale-py", "envpool"],
    device="cpu",
    steps_per_second=settings["total_steps"] / seconds,
    peak_mib=peak_mib(),
)
