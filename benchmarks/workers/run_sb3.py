"""Stable-Baselines3 on the CPU, with the Gymnasium or MinAtar original of the environment."""

import gymnasium
import numpy as np
import torch
from common import EPISODES, finish, peak_mib, read_job, timed
from sb3_model import build
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

settings, (seed,) = read_job()


def make_env() -> gymnasium.Env:
    if not settings["env"].endswith("-MinAtar"):
        return gymnasium.make(settings["env"])
    from minatar.gym import BaseEnv

    # gymnax's port has no sticky actions, and stops at 1,000 steps.
    game = settings["env"].removesuffix("-MinAtar").lower()
    env = BaseEnv(game, use_minimal_action_set=True, sticky_action_prob=0.0)
    return gymnasium.wrappers.TimeLimit(env, 1000)


network = {
    "net_arch": {"pi": settings["hidden_sizes"], "vf": settings["hidden_sizes"]},
    "activation_fn": {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[settings["activation"]],
}
env = make_vec_env(make_env, settings["num_envs"], seed=seed)
model = build(settings, seed, "MlpPolicy", env, network)

_, seconds = timed(lambda: model.learn(settings["total_steps"]))
peak = peak_mib()
score, _ = evaluate_policy(
    model, make_vec_env(make_env, EPISODES, seed=2**31), EPISODES, deterministic=False
)
finish(
    ["stable-baselines3", "torch", "gymnasium", "minatar"],
    device="cpu",
    steps_per_second=model.num_timesteps / seconds,
    peak_mib=peak,
    returns=np.ravel(score).tolist(),
)
