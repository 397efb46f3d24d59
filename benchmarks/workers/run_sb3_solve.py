"""Stable-Baselines3 or SBX at the Zoo's settings, until its policy reaches a score."""

import importlib
from functools import partial

import sb3_model
import solving
from common import variant
from solving import seed, settings
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

PACKAGES = ["stable-baselines3", "gymnasium", "sbx-rl" if variant() == "sbx" else "torch"]

own, make_env = dict(settings["published"]), partial(sb3_model.make_env, settings["env"])
kind, total = getattr(importlib.import_module(variant()), own.pop("algorithm")), own.pop("steps")
env = make_vec_env(make_env, own.pop("n_envs", 1), seed=seed)
if own.pop("normalize", False):
    env = VecNormalize(env)
for name in own.pop("linear", []):
    own[name] = lambda remaining, first=own[name]: first * remaining
model, due = kind("MlpPolicy", env, seed=seed, device="cpu", **own), settings["every"]


def evaluate() -> float:
    played = make_vec_env(make_env, solving.EPISODES, seed=2**31 + model.num_timesteps)
    if isinstance(env, VecNormalize):
        played = VecNormalize(played, training=False, norm_reward=False)
        played.obs_rms = env.obs_rms
    return evaluate_policy(model, played, solving.EPISODES, deterministic=False)[0]


def watch(*_: object) -> bool:
    global due
    if model.num_timesteps > due:  # by a step, so that an update at that point has been made
        due += settings["every"]
        solving.judge(model.num_timesteps, evaluate, PACKAGES)
    return True


model.learn(total, watch)
solving.judge(model.num_timesteps, evaluate, PACKAGES)
solving.end(PACKAGES)
