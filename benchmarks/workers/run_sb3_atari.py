"""Stable-Baselines3 on the CPU, with its own Atari preprocessing and Nature CNN."""

import ale_py
import gymnasium
from common import WARM_UP, finish, peak_mib, read_job, timed
from sb3_model import build
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

settings, (seed,) = read_job(assumed={"network": "nature_cnn", "shared_network": True})
gymnasium.register_envs(ale_py)
game = settings["env"].removeprefix("envpool:").removesuffix("-v5")
env = VecFrameStack(make_atari_env(f"{game}NoFrameskip-v4", settings["num_envs"], seed), 4)
model = build(settings, seed, "CnnPolicy", env, {})

model.learn(WARM_UP * settings["num_envs"] * settings["rollout_length"])
_, seconds = timed(lambda: model.learn(settings["total_steps"], reset_num_timesteps=False))
finish(
    ["stable-baselines3", "torch", "gymnasium", "ale-py"],
    device="cpu",
    steps_per_second=settings["total_steps"] / seconds,
    peak_mib=peak_mib(),
)
