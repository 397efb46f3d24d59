"""A search by Optuna over Stable-Baselines3, with all of a round's episodes played at once."""

from typing import Any

import searching
import torch
from common import read_job
from sb3_model import build
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

settings, (seed,) = read_job()
torch.set_num_threads(1)  # which is faster for so small a network
judge = make_vec_env(settings["env"], searching.EPISODES, seed + 1)


class Judged(BaseCallback):
    def __init__(self, goes_on: Any) -> None:
        super().__init__()
        self.goes_on, self.is_wanted = goes_on, True

    def _on_rollout_start(self) -> None:
        steps = self.model.num_timesteps
        if self.is_wanted and steps and steps % searching.steps_per_round(settings) == 0:
            score, _ = evaluate_policy(self.model, judge, searching.EPISODES, deterministic=False)
            self.is_wanted = self.goes_on(score)

    _on_training_end = _on_rollout_start

    def _on_step(self) -> bool:
        return self.is_wanted


def train(rate: float, goes_on: Any) -> None:
    env = make_vec_env(settings["env"], settings["num_envs"], seed)
    network = {"net_arch": list(settings["hidden_sizes"]), "activation_fn": torch.nn.Tanh}
    model = build(settings | {"learning_rate": rate}, seed, "MlpPolicy", env, network)
    model.learn(settings["total_steps"], Judged(goes_on))


searching.report(["stable-baselines3", "torch"], lambda: searching.optimize(train, seed), settings)
