"""Stable-Baselines3 on the CPU, with the Gymnasium or MinAtar original of the environment."""

import gymnasium
import numpy as np
import stable_baselines3
import torch
from common import EPISODES, finish, peak_mib, read_job, timed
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


shared = {
    "policy": "MlpPolicy",
    "env": make_vec_env(make_env, settings["num_envs"], seed=seed),
    "seed": seed,
    "device": "cpu",
    "n_steps": settings["rollout_length"],
    "learning_rate": lambda remaining: settings["learning_rate"] * remaining,
    "max_grad_norm": settings["max_grad_norm"],
    "gamma": settings["gamma"],
    "gae_lambda": settings["gae_lambda"],
    "ent_coef": settings["entropy_coef"],
    "policy_kwargs": {
        "net_arch": {"pi": settings["hidden_sizes"], "vf": settings["hidden_sizes"]},
        "activation_fn": {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[settings["activation"]],
        "optimizer_kwargs": {"eps": settings["optimizer_eps"]},
    },
}
if settings["algorithm"] == "a2c":
    model = stable_baselines3.A2C(**shared, vf_coef=settings["value_coef"], use_rms_prop=False)
else:
    model = stable_baselines3.PPO(
        **shared,
        n_epochs=settings["num_epochs"],
        batch_size=settings["num_envs"] * settings["rollout_length"] // settings["num_minibatches"],
        clip_range=settings["clip_range"],
        clip_range_vf=settings["value_clip_range"],
        vf_coef=settings["value_coef"] / 2,  # It weighs the whole squared error.
    )

_, seconds = timed(lambda: model.learn(settings["total_steps"]))
peak = peak_mib()
score, _ = evaluate_policy(
    model, make_vec_env(make_env, EPISODES, seed=2**31), EPISODES, deterministic=False
)
finish(
    ["stable-baselines3", "torch", "gymnasium", "minatar"],
    device="cpu",
    compile_seconds=None,
    steps_per_second=model.num_timesteps / seconds,
    peak_mib=peak,
    returns=np.ravel(score).tolist(),
)
