"""Stable-Baselines3's PPO on a PettingZoo environment, with its agents batched by SuperSuit."""

import importlib

import sb3_model
import supersuit
import torch
from common import finish, peak_mib, read_job, timed

settings, (seed,) = read_job()
env = importlib.import_module(settings["env"].removeprefix("pettingzoo:")).parallel_env()
count = len(env.possible_agents)
env = supersuit.pettingzoo_env_to_vec_env_v1(env)
env = supersuit.concat_vec_envs_v1(env, settings["num_envs"], base_class="stable_baselines3")
network = {
    "net_arch": {"pi": settings["hidden_sizes"], "vf": settings["hidden_sizes"]},
    "activation_fn": {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[settings["activation"]],
}
# It counts the steps of single agents, and cannot seed this kind of batch.
model = sb3_model.build(settings | {"num_envs": env.num_envs}, None, "MlpPolicy", env, network)
_, seconds = timed(lambda: model.learn(settings["total_steps"] * count))
finish(
    ["stable-baselines3", "torch", "supersuit", "pettingzoo", "mpe2"],
    device="cpu",
    steps_per_second=model.num_timesteps / count / seconds,
    peak_mib=peak_mib(),
)
