"""Stable-Baselines3 with hindsight: until it reaches a score if there is one, or else for speed."""

import time

import gymnasium
import numpy as np
import sb3_model
import stable_baselines3
from common import finish, peak_mib, read_job
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy

PACKAGES = ["stable-baselines3", "torch", "gymnasium"]

settings, (seed,) = read_job(assumed={})
if "score" in settings:
    import solving


def make_env() -> gymnasium.Env:
    if settings["algorithm"] == "sac":
        return gymnasium.make(settings["env"].partition(":")[2], **settings["env_options"])
    return RandomGoal(15, max_steps=15)


class RandomGoal(BitFlippingEnv):
    """Its own goal is always all ones. Hindsight's paper draws it, and so does jaxrl's example."""

    def reset(self, *, seed: int | None = None, options: None = None) -> tuple:
        super().reset(seed=seed)
        self.desired_goal = self._obs_space.sample()
        return self._get_obs(), {}


def evaluate() -> float:
    ends: list[float] = []

    def note(now: dict, _: dict) -> None:
        ends.extend([now["info"].get("is_success", now["info"].get("success"))] * int(now["done"]))

    played = make_vec_env(make_env, 25, seed=2**31 + model.num_timesteps)
    evaluate_policy(model, played, solving.GOALS, callback=note)
    return float(np.mean(ends))


def watch(*_: object) -> bool:
    if not started and model.num_timesteps >= settings["warm_up_steps"]:
        started.extend([time.perf_counter(), model.num_timesteps])
    if "score" in settings and model.num_timesteps % settings["every"] == 0:
        solving.judge(model.num_timesteps, evaluate, PACKAGES)
    return True


sizes, started = settings["hidden_sizes"], []
model = sb3_model.build_replay(
    stable_baselines3,
    settings,
    seed,
    make_vec_env(make_env, settings["num_envs"], seed=seed),
    {"net_arch": sizes},
    "MultiInputPolicy",
    replay_buffer_class=stable_baselines3.HerReplayBuffer,
    replay_buffer_kwargs={"n_sampled_goal": settings["hindsight_goals"]},
)
model.learn(settings["total_steps"], watch)
if "score" in settings:
    solving.end(PACKAGES)
speed = (model.num_timesteps - started[1]) / (time.perf_counter() - started[0])
finish(PACKAGES, device="cpu", steps_per_second=speed, peak_mib=peak_mib())
