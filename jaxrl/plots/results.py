"""The scores that figures and tables share: which runs count, each one's score, and the scale."""

import dataclasses
import warnings
from collections import defaultdict
from typing import Any

import numpy as np

from jaxrl.core.criteria import Criterion, final_value
from jaxrl.core.errors import ConfigError, unknown
from jaxrl.core.settings import checked
from jaxrl.core.text import assignments, plain
from jaxrl.plots.curves import StoredRun, read_runs
from jaxrl.plots.scales import Ranges, given_ranges, published_ranges
from jaxrl.plots.tables import column_name

_SAME_LENGTH = 0.95  # Algorithms round `total_steps` to updates of different sizes.


@dataclasses.dataclass(frozen=True, repr=False)
class Results:
    """Runs, by label and environment. A run's score is the mean of `metric` over its last tenth."""

    runs: list[StoredRun]
    metric: str
    ranges: Ranges  # the scores that count as 0 and 1 in each environment
    scale: str  # the name of that normalisation
    sign: int = 1  # -1 where less is better

    def __repr__(self) -> str:
        return f"Results of {len(self.runs)} runs: {self.labels} on {self.envs}"

    @property
    def envs(self) -> list[str]:
        """The environments, in the order of every array."""
        return list(self.ranges)

    @property
    def labels(self) -> list[str]:
        """One for each group of runs that differ only in seed and environment."""
        return list(dict.fromkeys(x.label for x in self.runs if _has(x, self.metric)))

    def scores(self, label: str, *, normalized: bool = False, metric: str = "") -> list[np.ndarray]:
        """An array over seeds for each environment. `np.stack(scores, 1)` is rliable's form."""
        ranges = self.ranges if normalized else dict.fromkeys(self.envs, (0, 1))
        return [
            (np.array([final_value(*x) for x in self._curves(label, env, metric)]) - low)
            / (high - low)
            for env, (low, high) in ranges.items()
        ]

    def curves(self, label: str, env: str, metric: str = "") -> tuple[np.ndarray, np.ndarray]:
        """The steps, and any metric as `[seeds, steps]`, with NaN where a run has no value."""
        if not (curves := self._curves(label, env, metric)):
            raise ConfigError(
                f"no run of {label!r} on {env!r} has {metric or self.metric}; see {self}"
            )
        steps = np.unique(np.concatenate([steps for steps, _ in curves]))
        values = np.full((len(curves), len(steps)), np.nan)
        for row, (own_steps, own) in zip(values, curves, strict=True):
            row[np.searchsorted(steps, own_steps)] = own
        return steps.astype(np.int64), values

    def whole_labels(self) -> list[str]:
        """Those that have runs on every environment, with a warning of any others."""
        whole = [x for x in self.labels if all(map(len, self.scores(x)))]
        if partial := [x for x in self.labels if x not in whole]:
            warnings.warn(f"the aggregates leave out {partial}, which lack some env", stacklevel=3)
        return whole

    def _curves(self, label: str, env: str, metric: str) -> list[Any]:
        if label not in self.labels:
            raise unknown("label", label, self.labels)
        metric = metric or self.metric
        runs = (x for x in self.runs if (x.label, x.env) == (label, env) and _has(x, metric))
        return [run.curves[column_name(metric)] for run in runs]


def load_results(
    runs: Any,
    *,
    metric: str = "episode_return",
    best: bool = False,
    normalize: Any = None,
    until_step: int | None = None,
) -> Results:
    """The metrics and scores of run or sweep folders, as `table` and `plot` see them.

    `runs` is a folder, a list of them, or a dict of either by label. `metric` is any that is
    logged, or "score" for a sweep's own, after `min:` if less is better. `best` keeps each
    algorithm's or label's best setting on each environment. `normalize` maps each environment to
    the two scores that count as 0 and 1; it may be a TOML file of those, or "none". Rows after
    `until_step` are left out. Runs on one environment must be equally long.
    """
    results = gather(runs, metric, best, normalize, until_step)
    for env in dict.fromkeys(run.env for run in results.runs):
        _check_alike([run for run in results.runs if run.env == env], results.metric)
    return results


def gather(runs: Any, metric: Any, best: Any, normalize: Any, until_step: Any) -> Results:
    """`load_results`, for runs of any lengths."""
    criterion, found = Criterion.of(metric, "metric"), read_runs(runs)
    if until_step is not None:
        end = checked("until_step", until_step, int, at_least=1)
        found = [_cut(run, end) for run in found]
    if not any(_has(run, metric := criterion.metric) for run in found):
        known = dict.fromkeys(name for run in found for name in run.curves)
        if column_name(metric) in known or not known:
            raise ConfigError(f"{metric} has no value yet in these runs; wait for an episode's end")
        raise unknown("metric", metric, known)
    found = _best(found, criterion) if checked("best", best, bool) else found
    return Results(found, metric, *_scale(found, metric, normalize), criterion.sign)


def _has(run: StoredRun, metric: str) -> bool:
    return len(run.curves.get(column_name(metric), [()])[0]) > 0


def _cut(run: StoredRun, end: int) -> StoredRun:
    curves = {name: (x[x <= end], y[x <= end]) for name, (x, y) in run.curves.items()}
    diverged_at = run.diverged_at if (run.diverged_at or 0) <= end else None
    return dataclasses.replace(run, curves=curves, diverged_at=diverged_at)


def _best(runs: list[StoredRun], criterion: Criterion) -> list[StoredRun]:
    """As in a sweep, a setting with a lost seed ranks below those with none."""

    def merit(seeds: list[StoredRun]) -> tuple[float, float]:
        scored = (x for x in seeds if x.diverged_at is None and _has(x, criterion.metric))
        scores = [final_value(*x.curves[column_name(criterion.metric)]) for x in scored]
        return len(scores) / len(seeds), criterion.merit(float(np.mean(scores or [0])))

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


def _scale(runs: list[StoredRun], metric: str, normalize: Any) -> tuple[Ranges, str]:
    seen: dict[str, list[float]] = defaultdict(list)
    for run in (run for run in runs if _has(run, metric)):
        seen[run.env].extend(run.curves[column_name(metric)][1])
    raw = plain(metric).replace("_", " ")
    if normalize is not None:
        ranges = given_ranges(normalize, seen)
        return ranges, raw if set(ranges.values()) == {(0, 1)} else "normalised score"
    if published := published_ranges(seen, metric):
        return published, "Procgen's normalised score"
    if len(seen) == 1:
        return dict.fromkeys(seen, (0, 1)), raw
    ranges = {env: (min(x), min(x) + (np.ptp(x) or 1)) for env, x in seen.items()}
    return ranges, "share of the range seen"


def _check_alike(runs: list[StoredRun], metric: str) -> None:
    def length(run: StoredRun) -> int:
        return int(max((steps.max(initial=0) for steps, _ in run.curves.values()), default=0))

    short, long = min(runs, key=length), max(runs, key=length)
    for run in (run for run in runs if run.diverged_at is not None):
        raise ConfigError(
            f"{plain(str(run.run_dir))} diverged at step {run.diverged_at:,}, and has no score; "
            "keep only the best settings (--best), or compare at an earlier step (--until-step)"
        )
    if length(short) < _SAME_LENGTH * length(long):
        raise ConfigError(
            f"runs on {short.env} differ in length: {plain(str(short.run_dir))} has "
            f"{length(short):,} steps and {plain(str(long.run_dir))} {length(long):,}; finish the "
            f"shorter, or compare them with --until-step {length(short)}"
        )
    for run in (run for run in runs if not _has(run, metric)):
        raise ConfigError(f"{plain(str(run.run_dir))} has no {metric}; leave that run out")
