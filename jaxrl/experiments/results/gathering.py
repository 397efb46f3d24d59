"""The scores that figures and tables share: which runs count, each one's score, and the scale."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections import defaultdict
from typing import Any

import numpy as np

from jaxrl.core.config.settings import checked
from jaxrl.core.criteria import RETURN, Criterion
from jaxrl.core.errors import ConfigError, unknown
from jaxrl.core.records import UserObjects
from jaxrl.core.text import assignments, plain
from jaxrl.experiments.results.metric_files import column_name
from jaxrl.experiments.results.reading import read_runs
from jaxrl.experiments.results.scales import Ranges, given_ranges, published_ranges
from jaxrl.experiments.results.scores import (
    SAME_LENGTH,
    Scorer,
    can_score,
    check_finished,
    evaluated_names,
    is_evaluated,
    until_fix,
)
from jaxrl.experiments.results.stored import StoredRun


@dataclasses.dataclass(frozen=True, repr=False)
class Results:
    """Runs, by label and environment. `metric` names their curves, and `scored_by` their scores."""

    runs: list[StoredRun]
    metric: str
    scored_by: str
    scale: str  # the name of the normalisation
    sign: int  # -1 where less is better
    _ranges: Ranges | None  # unless they are those of the values seen
    _scorer: Scorer

    def __repr__(self) -> str:
        return f"Results of {len(self.runs)} runs: {self.labels} on {self.envs}"

    @functools.cached_property
    def envs(self) -> list[str]:
        """The environments, in the order of every array."""
        return list(dict.fromkeys(x.env for x in self.runs if can_score(x, self.scored_by)))

    @functools.cached_property
    def labels(self) -> list[str]:
        """One for each group of runs that differ only in seed and environment."""
        return list(dict.fromkeys(x.label for x in self.runs if can_score(x, self.scored_by)))

    @functools.cached_property
    def ranges(self) -> Ranges:
        """The scores that count as 0 and 1 in each environment."""
        if self._ranges is not None:
            return self._ranges
        seen: dict[str, list[float]] = {env: [] for env in self.envs}
        for run in (run for run in self.runs if run.has(self.metric)):
            seen[run.env].extend(run.curve(self.metric)[1])
        with contextlib.suppress(ConfigError):  # Runs without a score still have curves to draw.
            for scores in [self.scores(label) for label in self.labels]:
                for values, own in zip(seen.values(), scores, strict=True):
                    values.extend(own)
        ends = {env: (min(x, default=0), max(x, default=0)) for env, x in seen.items()}
        return {env: (low, high if high > low else low + 1) for env, (low, high) in ends.items()}

    def scores(self, label: str, *, normalized: bool = False, metric: str = "") -> list[np.ndarray]:
        """An array over seeds for each environment. `np.stack(scores, 1)` is rliable's form."""
        self._check()
        ranges = self.ranges if normalized else dict.fromkeys(self.envs, (0, 1))
        return [
            (np.array([self._score(x, metric) for x in self._seeds(label, env)]) - low)
            / (high - low)
            for env, (low, high) in ranges.items()
        ]

    def curves(self, label: str, env: str, metric: str = "") -> tuple[np.ndarray, np.ndarray]:
        """The steps, and any metric as `[seeds, steps]`, with NaN where a run has no value."""
        metric = metric or self.metric
        curves = [x.curve(metric) for x in self._seeds(label, env) if x.has(metric)]
        if not curves:
            raise ConfigError(f"no run of {label!r} on {env!r} has {metric}; see {self}")
        steps = np.unique(np.concatenate([steps for steps, _ in curves]))
        values = np.full((len(curves), len(steps)), np.nan)
        for row, (own_steps, own) in zip(values, curves, strict=True):
            row[np.searchsorted(steps, own_steps)] = own
        return steps.astype(np.int64), values

    def whole_labels(self) -> list[str]:
        """Those that have runs on every environment, with a warning of any others."""
        whole = [x for x in self.labels if all(self._seeds(x, env) for env in self.envs)]
        if partial := [x for x in self.labels if x not in whole]:
            warnings.warn(f"the aggregates leave out {partial}, which lack some env", stacklevel=3)
        return whole

    def _seeds(self, label: str, env: str) -> list[StoredRun]:
        if label not in self.labels:
            raise unknown("label", label, self.labels)
        return [run for run in self.runs if (run.label, run.env) == (label, env)]

    def _score(self, run: StoredRun, metric: str) -> float:
        metric = metric or self.scored_by
        if not math.isfinite(score := self._scorer(run, metric)):
            when = "" if is_evaluated(metric) else f" in the last tenth of its {run.length:,} steps"
            raise ConfigError(
                f"{plain(str(run.run_dir))} has no finite {metric}{when}; leave that run out, or "
                "compare at an earlier step (--until-step)"
            )
        return score

    def _check(self) -> None:
        """That every run has a score that can stand beside the others'."""
        for env in dict.fromkeys(run.env for run in self.runs):
            _check_alike([run for run in self.runs if run.env == env], self.scored_by)


def load_results(
    runs: Any,
    *,
    metric: str | None = None,
    best: bool = False,
    normalize: Any = None,
    until_step: int | None = None,
    env: Any = None,
    network: Any = None,
) -> Results:
    """The metrics and scores of run or sweep folders, as `table` and `plot` see them.

    `runs` is a folder, a list of them, or a dict of either by label. A run's score is the return
    of its last policy, as in a sweep, and its curve is its training return. `metric` names another
    for both, after `min:` if less is better: one that starts with `eval/` is measured on the last
    policy, "score" is a sweep's own, and any other counts as its mean over the last tenth of
    training. `best` keeps each algorithm's or label's best setting on each environment.
    `normalize` maps each environment to the two scores that count as 0 and 1; it may be a TOML file
    of those, or "none". Rows after `until_step` are left out. Runs must have finished or reached
    that step, and those on one environment must be equally long.

    A run that has not been evaluated is when its score is first needed, which its folder then
    keeps. If it trained with your own `env` or `network`, pass that again.
    """
    own = UserObjects(env=env, network=network)
    results = gather(runs, metric, best, normalize, until_step, own)
    results._check()
    return results


def gather(
    runs: Any, metric: Any, best: Any, normalize: Any, until_step: Any, own: UserObjects
) -> Results:
    """`load_results`, for runs of any lengths."""
    criterion, found = Criterion.of(RETURN if metric is None else metric, "metric"), read_runs(runs)
    if until_step is not None:
        end = checked("until_step", until_step, int, at_least=1)
        found = [_cut(run, end) for run in found]
    if not any(can_score(run, criterion.metric) for run in found):
        raise no_values(found, criterion.metric)
    scorer = Scorer(found, own)
    found = _best(found, criterion, scorer) if checked("best", best, bool) else found
    ranges, scale = _scale(found, criterion.metric, normalize)
    drawn = "episode_return" if metric is None else criterion.metric
    return Results(found, drawn, criterion.metric, scale, criterion.sign, ranges, scorer)


def no_values(runs: list[StoredRun], metric: str) -> ConfigError:
    known = dict.fromkeys(name for run in runs for name in run.curves)
    if column_name(metric) in known or not known:
        return ConfigError(f"{metric} has no value yet in these runs; wait for an episode's end")
    if metric in (evaluated := [name for run in runs for name in evaluated_names(run)]):
        return ConfigError(f"{metric} has no curve in these runs; train with --eval-every-steps")
    return unknown("metric", metric, [*known, *evaluated])


def _cut(run: StoredRun, end: int) -> StoredRun:
    return dataclasses.replace(
        run,
        curves={name: (x[x <= end], y[x <= end]) for name, (x, y) in run.curves.items()},
        diverged_at=run.diverged_at if (run.diverged_at or 0) <= end else None,
        is_finished=run.is_finished or run.length >= SAME_LENGTH * end,
        cut_at=end,
    )


def _best(runs: list[StoredRun], criterion: Criterion, scorer: Scorer) -> list[StoredRun]:
    def merit(seeds: list[StoredRun]) -> tuple[float, float]:
        return criterion.merit_of_seeds([scorer(run, criterion.metric) for run in seeds])

    rivals: Any = defaultdict(lambda: defaultdict(list))
    for run in runs:
        rivals[run.group, run.env][tuple(assignments(run.varied))].append(run)
    kept = [run for settings in rivals.values() for run in max(settings.values(), key=merit)]
    for group in {run.group for run in kept}:
        own = [run for run in kept if run.group == group]
        chosen = {tuple(assignments(run.varied)) for run in own}
        for run in own:
            run.label = " ".join(
                [group, *(min(chosen) if len(chosen) == 1 else ["best on each env"])]
            )
    return kept


def _scale(runs: list[StoredRun], metric: str, normalize: Any) -> tuple[Ranges | None, str]:
    envs = list(dict.fromkeys(run.env for run in runs if can_score(run, metric)))
    raw = plain(metric).removeprefix("eval/").replace("_", " ")
    if normalize is not None:
        ranges = given_ranges(normalize, envs)
        return ranges, raw if set(ranges.values()) == {(0, 1)} else "normalised score"
    if published := published_ranges(envs, metric):
        return published, "Procgen's normalised score"
    return (
        (dict.fromkeys(envs, (0, 1)), raw) if len(envs) == 1 else (None, "share of the range seen")
    )


def _check_alike(runs: list[StoredRun], metric: str) -> None:
    short, long = (pick(runs, key=lambda run: run.length) for pick in (min, max))
    for run in (run for run in runs if run.diverged_at is not None):
        raise ConfigError(
            f"{plain(str(run.run_dir))} diverged at step {run.diverged_at:,}, and has no score; "
            "keep only the best settings (--best), or compare at an earlier step (--until-step)"
        )
    if metric == "score" and len(kinds := sorted({run.ranked_by for run in runs} - {""})) > 1:
        raise ConfigError(
            f"runs on {short.env} were ranked by {plain(' and '.join(kinds))}, so their scores "
            "differ in kind; name one of those as the metric"
        )
    fix = until_fix(short.length, metric)
    if short.length < SAME_LENGTH * long.length:
        raise ConfigError(
            f"runs on {short.env} differ in length: {plain(str(short.run_dir))} has "
            f"{short.length:,} steps and {plain(str(long.run_dir))} {long.length:,}; finish the "
            f"shorter, or {fix}"
        )
    for run in runs:
        check_finished(run, fix)
        if not can_score(run, metric):
            raise ConfigError(f"{plain(str(run.run_dir))} has no {metric}; leave that run out")
