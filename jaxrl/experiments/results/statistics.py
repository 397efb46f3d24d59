"""Summaries over seeds and tasks, with 95% bootstrap intervals.

Such an interval stays within the scores that were seen, and one run has none.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.core.errors import ConfigError

INTERVAL = "95% bootstrap interval"  # as captions name it

_RESAMPLES, _ENDS = 2000, (2.5, 97.5)


class Interval(NamedTuple):
    """An estimate, and the ends of its 95% bootstrap interval, which one run leaves NaN."""

    value: Any
    low: Any
    high: Any


def interquartile_mean(scores: Sequence[Any]) -> Interval:
    """The mean of the middle half of all scores, given one list of runs' scores per task.

    The interval is from a stratified bootstrap, which draws each task's runs again separately
    (Agarwal et al., 2021). Its seed is fixed, so the same scores give the same interval. There is
    none if a task has only one run.
    """

    def middle_half(tasks: list[np.ndarray]) -> np.ndarray:
        ordered = np.sort(np.concatenate(tasks))
        return ordered[len(ordered) // 4 : len(ordered) - len(ordered) // 4].mean()

    return Interval(*map(float, _bootstrap(middle_half, _tasks(scores))))


def performance_profile(scores: Sequence[Any], thresholds: Any) -> Interval:
    """For each threshold, the share of runs that score above it, with every task weighing alike.

    `scores` and the interval are as in `interquartile_mean`.
    """
    return mean_over_tasks([task[:, None] > np.ravel(thresholds) for task in _tasks(scores)])


def probability_of_improvement(scores: Sequence[Any], others: Sequence[Any]) -> Interval:
    """The chance that a run of `scores` beats one of `others` on a random task. A tie counts half.

    Each holds one list of runs' scores per task, for the same tasks in the same order.
    """
    ours, theirs = _tasks(scores), _tasks(others)
    if len(ours) != len(theirs):
        raise ConfigError(
            f"scores has {len(ours)} tasks and others {len(theirs)}; give both the same"
        )

    def chance(tasks: list[np.ndarray]) -> Any:
        pairs = zip(tasks[: len(ours)], tasks[len(ours) :], strict=True)
        return np.mean([(np.sign(x[:, None] - y).mean() + 1) / 2 for x, y in pairs])

    return Interval(*map(float, _bootstrap(chance, ours + theirs)))


def mean_over_tasks(tasks: list[np.ndarray]) -> Interval:
    """From each task's `[runs, steps]`, the mean of the tasks' means."""
    return _bootstrap(lambda tasks: np.mean([runs.mean(0) for runs in tasks], 0), tasks)


def mean_over_runs(runs: np.ndarray) -> Interval:
    """From `[runs]` or `[runs, steps]` with NaN for no value, the mean at each step."""
    # Sorting puts the NaNs last, and makes the interval the same for any order of the runs.
    ordered = np.sort(np.reshape(runs, (len(runs), -1)), 0)
    counts, found = np.isfinite(ordered).sum(0), np.full((3, ordered.shape[1]), np.nan)
    for count in set(counts) - {0}:
        values = ordered[:count, counts == count]
        found[:, counts == count] = np.clip(mean_over_tasks([values]), values[0], values[-1])
    return Interval(*found.reshape(3, *np.shape(runs)[1:]))


def _tasks(scores: Sequence[Any]) -> list[np.ndarray]:
    tasks = [np.asarray(task, float) for task in scores]
    if not tasks or not all(x.ndim == 1 and x.size and np.isfinite(x).all() for x in tasks):
        raise ConfigError(
            "scores must hold one list of finite numbers per task; for one task, pass [scores]"
        )
    return tasks


def _bootstrap(statistic: Callable[..., np.ndarray], tasks: list[np.ndarray]) -> Interval:
    value, rng = statistic(tasks), np.random.default_rng(0)
    if min(map(len, tasks)) < 2:  # One run would count as certain.
        return Interval(value, value * np.nan, value * np.nan)
    draws = [
        statistic([runs[rng.integers(len(runs), size=len(runs))] for runs in tasks])
        for _ in range(_RESAMPLES)
    ]
    return Interval(value, *np.percentile(draws, _ENDS, 0))
