"""Summaries over seeds and tasks, with 95% intervals."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from jaxrl.core.errors import ConfigError

_RESAMPLES = 2000

# The least and greatest returns in easy and then in hard mode, as in OpenAI's train-procgen.
_PROCGEN = {
    "Bigfish": (1, 40, 0, 40),
    "Bossfight": (0.5, 13, 0.5, 13),
    "Caveflyer": (3.5, 12, 2, 13.4),
    "Chaser": (0.5, 13, 0.5, 14.2),
    "Climber": (2, 12.6, 1, 12.6),
    "Coinrun": (5, 10, 5, 10),
    "Dodgeball": (1.5, 19, 1.5, 19),
    "Fruitbot": (-1.5, 32.4, -0.5, 27.2),
    "Heist": (3.5, 10, 2, 10),
    "Jumper": (1, 10, 1, 10),
    "Leaper": (1.5, 10, 1.5, 10),
    "Maze": (5, 10, 4, 10),
    "Miner": (1.5, 13, 1.5, 20),
    "Ninja": (3.5, 10, 2, 10),
    "Plunder": (4.5, 30, 3, 30),
    "Starpilot": (2.5, 64, 1.5, 35),
}


class Interval(NamedTuple):
    """An estimate, and the ends of its 95% confidence interval."""

    value: Any
    low: Any
    high: Any


def interquartile_mean(scores: Sequence[Any]) -> Interval:
    """The mean of the middle half of all scores, given one list of runs' scores per task.

    The interval is from a stratified bootstrap, which draws each task's runs again separately
    (Agarwal et al., 2021). Its seed is fixed, so the same scores give the same interval.
    """
    tasks = [np.asarray(task, float) for task in scores]
    if not tasks or not all(x.ndim == 1 and x.size and np.isfinite(x).all() for x in tasks):
        raise ConfigError(
            "scores must hold one list of finite numbers per task; for one task, pass [scores]"
        )

    def middle_half(tasks: list[np.ndarray]) -> np.ndarray:
        ordered = np.sort(np.concatenate(tasks))
        return ordered[len(ordered) // 4 : len(ordered) - len(ordered) // 4].mean()

    return Interval(*map(float, _bootstrap(middle_half, tasks)))


def mean_over_tasks(tasks: list[np.ndarray]) -> Interval:
    """From each task's `[runs, steps]`, the mean of the tasks' means."""
    return _bootstrap(lambda tasks: np.mean([runs.mean(0) for runs in tasks], 0), tasks)


def mean_over_runs(runs: np.ndarray) -> Interval:
    """From `[runs, steps]` with NaN for no value, the mean and Student's interval."""
    count = np.isfinite(runs).sum(0)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.nansum(runs, 0) / count
        error = np.sqrt(np.nansum((runs - mean) ** 2, 0) / (count - 1) / count)
    margin = stdtrit(count - 1, 0.975) * error
    return Interval(mean, mean - margin, mean + margin)


def procgen_range(env: str) -> tuple[float, float] | None:
    match = re.fullmatch(r"envpool:(\w+)(Easy|Hard)-v0", env)
    if not match or match[1] not in _PROCGEN:
        return None
    return _PROCGEN[match[1]][:2] if match[2] == "Easy" else _PROCGEN[match[1]][2:]


def _bootstrap(statistic: Callable[..., np.ndarray], tasks: list[np.ndarray]) -> Interval:
    rng = np.random.default_rng(0)
    draws = [
        statistic([runs[rng.integers(len(runs), size=len(runs))] for runs in tasks])
        for _ in range(_RESAMPLES)
    ]
    return Interval(statistic(tasks), *np.percentile(draws, [2.5, 97.5], 0))
