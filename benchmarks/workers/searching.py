"""What every entrant of the search benchmark shares."""

from collections.abc import Callable
from typing import Any

import optuna
from common import finish, peak_mib, timed

TRIALS, ROUNDS, EPISODES = 64, 5, 20
LOW, HIGH = 1e-5, 1e-1  # of the learning rate


def sampler_and_pruner(seed: int) -> dict[str, Any]:
    sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True, constant_liar=True)
    return {"sampler": sampler, "pruner": optuna.pruners.MedianPruner()}


def steps_per_round(settings: dict[str, Any]) -> int:
    per_update = settings["num_envs"] * settings["rollout_length"]
    assert settings["total_steps"] % (ROUNDS * per_update) == 0
    return settings["total_steps"] // ROUNDS


def optimize(train: Callable[[float, Callable[[float], bool]], Any], seed: int) -> list[Any]:
    """Each trial's score and rounds. `train(rate, goes_on)` calls `goes_on` with each score."""

    def objective(trial: optuna.Trial) -> float:
        scores = []

        def goes_on(score: float) -> bool:
            scores.append(score)
            trial.report(score, len(scores))
            return len(scores) < ROUNDS and not trial.should_prune()

        train(trial.suggest_float("learning_rate", LOW, HIGH, log=True), goes_on)
        if len(scores) < ROUNDS:
            raise optuna.TrialPruned
        return scores[-1]

    study = optuna.create_study(direction="maximize", **sampler_and_pruner(seed))
    study.optimize(objective, TRIALS)
    return [(x.value, len(x.intermediate_values)) for x in study.trials]


def report(packages: list[str], search: Callable[[], list[Any]], settings: dict[str, Any]) -> None:
    """The speed counts every trial as whole, so that a ratio of speeds is one of times."""
    trials, seconds = timed(search)
    finish(
        [*packages, "optuna"],
        device="cpu",
        steps_per_second=TRIALS * settings["total_steps"] / seconds,
        seconds=seconds,
        rounds=sum(rounds for _, rounds in trials),
        peak_mib=peak_mib(),
        returns=[max(score for score, rounds in trials if rounds == ROUNDS)],
    )
