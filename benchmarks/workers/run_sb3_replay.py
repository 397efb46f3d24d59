"""Stable-Baselines3's or SBX's DQN, SAC or TD3, timed once it has compiled all that it needs."""

import importlib
import time
from functools import partial

import sb3_model
from common import EPISODES, finish, peak_mib, read_job, variant
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

UNTIMED_STEPS = 64  # after the warm-up

settings, (seed,) = read_job()
assert settings["activation"] == "relu"  # the default of both
sizes = settings["hidden_sizes"]
if "critic_sizes" in settings:
    sizes = {"pi": sizes, "qf": settings["critic_sizes"]}
make_env = partial(sb3_model.make_env, settings["env"])
env = make_vec_env(make_env, settings["num_envs"], seed=seed)
library = importlib.import_module(variant())
model = sb3_model.build_replay(library, settings, seed, env, {"net_arch": sizes})
starts: list[tuple[float, int]] = []


def start_the_clock(*_: object) -> bool:
    if not starts and model.num_timesteps >= settings["warm_up_steps"] + UNTIMED_STEPS:
        starts.append((time.perf_counter(), model.num_timesteps))
    return True


model.learn(settings["total_steps"], start_the_clock)
((started, first_step),) = starts
speed, peak = (model.num_timesteps - first_step) / (time.perf_counter() - started), peak_mib()
returns = []
if ":" not in settings["env"]:  # A run on MuJoCo is too short to learn anything.
    envs = make_vec_env(make_env, EPISODES, seed=2**31)
    returns = [float(evaluate_policy(model, envs, EPISODES, deterministic=False)[0])]
finish(
    ["stable-baselines3", "gymnasium", *(["sbx-rl", "jax"] if variant() == "sbx" else ["torch"])],
    device="cpu",
    steps_per_second=speed,
    peak_mib=peak,
    returns=returns,
)
