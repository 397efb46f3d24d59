"""`plot`: a panel of learning curves per environment, and their aggregates."""

import math
import os
import textwrap
from typing import Any

import numpy as np

from jaxrl.core.config.settings import checked
from jaxrl.core.errors import ConfigError
from jaxrl.core.records import UserObjects
from jaxrl.core.text import plain
from jaxrl.experiments.plots import comparisons
from jaxrl.experiments.plots.figures import figure_file, styled, write_figure
from jaxrl.experiments.results import statistics
from jaxrl.experiments.results.gathering import Results, gather, no_values
from jaxrl.experiments.results.metric_files import Curve
from jaxrl.experiments.results.stored import StoredRun

_POINTS, _MOST_LABELS = 200, 20
_SPLITS: dict[str, Any] = {"": ("train", "-"), "test/": ("test", "--")}

Table = dict[str, dict[str, list[Curve]]]  # by environment, and then by label


def plot(
    runs: Any,
    output: str | os.PathLike[str] | None = None,
    *,
    metric: str | None = None,
    smooth: int = 1,
    aggregate: bool | None = None,
    best: bool = False,
    normalize: Any = None,
    until_step: int | None = None,
    profile: bool = False,
    improvement: bool = False,
    env: Any = None,
    network: Any = None,
) -> Any:
    """Draw learning curves for run or sweep folders, and return the Matplotlib figure.

    `runs` is a folder, a list of them, or a dict of either by label. Runs that differ only in their
    seed share a curve, with a 95% bootstrap band. `smooth` averages that many rows. `aggregate`
    adds the mean normalised curve and the interquartile mean of the scores, as is the default for
    the returns of several environments. `profile` adds performance profiles, and `improvement` the
    probability that each curve's runs beat each other's. `output` is a PNG, PDF or SVG file. The
    other options are as in `load_results`.
    """
    smooth, file = checked("smooth", smooth, int, at_least=1), figure_file(output)
    own = UserObjects(env=env, network=network)
    results = gather(runs, metric, best, normalize, until_step, own)
    metric, envs = results.metric, results.envs
    tables = {split: _table(results.runs, split + metric, smooth) for split in _SPLITS}
    if not (labels := list(dict.fromkeys(x.label for x in results.runs if x.has(metric)))):
        raise no_values(results.runs, metric)
    if len(labels) > _MOST_LABELS:
        raise ConfigError(
            f"runs have {len(labels)} different settings, and a figure can show {_MOST_LABELS}; "
            "name fewer folders, or draw only the best"
        )
    if aggregate is None:
        aggregate = len(envs) > 1 and metric.endswith("episode_return")
    whole = results.whole_labels() if aggregate or profile or improvement else []
    whole = [label for label in whole if label in labels]
    if profile or improvement:
        results.scores(labels[0])  # Refuse runs with no score before opening a figure.
    if improvement and len(whole) < 2:
        raise ConfigError("improvement compares curves that have every env; give it at least two")

    with styled() as pyplot:
        count = len(envs) + 2 * aggregate + bool(profile) + bool(improvement)
        figure, panels = _grid(pyplot, count, len(labels))
        palette, spare = pyplot.get_cmap("tab20").colors, iter(panels[len(envs) :])
        colours = dict(zip(labels, palette[::2] + palette[1::2], strict=False))
        for name, panel in zip(envs, panels, strict=False):
            _draw_env(panel, {split: x.get(name, {}) for split, x in tables.items()}, colours)
            panel.set(title=name.removeprefix("envpool:"), ylabel=plain(metric).replace("_", " "))
        shown = {label: colours[label] for label in whole}
        if aggregate:
            _draw_aggregates(next(spare), next(spare), tables, results, shown)
        if profile:
            comparisons.draw_profiles(next(spare), results, shown)
        if improvement:
            comparisons.draw_improvements(next(spare), results, shown)
        _draw_legend(figure, tables, colours)
        write_figure(figure, file)
    pyplot.close(figure)
    return figure


def _table(runs: list[StoredRun], metric: str, smooth: int) -> Table:
    table: Table = {}
    for run in runs:
        steps, values = run.curve(metric)
        if len(steps):
            window = np.ones(min(smooth, len(steps)))
            sums, counts = (np.convolve(x, window)[: len(x)] for x in (values, np.ones(len(steps))))
            table.setdefault(run.env, {}).setdefault(run.label, []).append((steps, sums / counts))
    return table


def _grid(pyplot: Any, count: int, num_labels: int) -> tuple[Any, list[Any]]:
    across = count if count <= 3 else math.ceil(math.sqrt(count))
    down = math.ceil(count / across)
    size = (max(3.4 * across, 5.5), 2.7 * down + 0.55 + 0.15 * math.ceil(num_labels / across))
    figure = pyplot.figure(figsize=size, layout="constrained")
    return figure, [figure.add_subplot(down, across, index + 1) for index in range(count)]


def _on(steps: np.ndarray, curves: list[Curve], **outside: Any) -> np.ndarray:
    return np.array([np.interp(steps, *curve, **outside) for curve in curves])


def _draw_band(panel: Any, steps: Any, band: statistics.Interval, colour: Any, split: str) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator

    marker = "o" if len(steps) == 1 else ""
    panel.plot(steps, band.value, _SPLITS[split][1], color=colour, marker=marker, linewidth=1.4)
    panel.fill_between(steps, band.low, band.high, color=colour, alpha=0.15, linewidth=0)
    panel.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(5))
    panel.set_xlabel("steps")


def _draw_env(panel: Any, splits: dict[str, Any], colours: dict[str, Any]) -> None:
    for split, by_label in splits.items():
        for label in filter(by_label.__contains__, colours):
            curves = by_label[label]
            steps = np.unique(np.concatenate([steps for steps, _ in curves]))
            ends = np.array([steps[-1] for steps, _ in curves])
            steps = np.union1d(steps[:: math.ceil(len(steps) / _POINTS)], ends)
            values = _on(steps, curves, left=np.nan, right=np.nan)
            band = statistics.mean_over_runs(values)
            _draw_band(panel, steps, band, colours[label], split)
            # From such a mark on, the mean is of fewer runs.
            early = np.isin(steps, ends[ends < 0.95 * steps[-1]])
            panel.plot(steps[early], band.value[early], "x", color=colours[label])


def _draw_aggregates(
    over_time: Any,
    at_end: Any,
    tables: dict[str, Table],
    results: Results,
    colours: dict[str, Any],
) -> None:
    """Smoothing changes only the curve. The scale and the final scores are from the raw rows."""
    ranges, scale, estimates, causes = results.ranges, results.scale, [], []
    for label, colour in colours.items():
        for split, table in tables.items():
            if any(label not in table.get(env, ()) for env in ranges):
                continue
            tasks = _scaled(table, label, ranges)
            start, end = (
                pick(steps[index] for task in tasks for steps, _ in task)
                for pick, index in ((max, 0), (min, -1))
            )
            steps = np.unique(np.linspace(min(start, end), end, _POINTS))
            band = statistics.mean_over_tasks([_on(steps, task) for task in tasks])
            _draw_band(over_time, steps, band, colour, split)
            try:
                finals = results.scores(label, normalized=True, metric=split + results.scored_by)
            except ConfigError as error:  # Live runs have curves, and no final score.
                causes.append(f"No final score: {error}")
                continue
            name, line = _SPLITS[split]
            caption = f"{name}: " if tables["test/"] else ""
            estimates.append((caption, statistics.interquartile_mean(finals), colour, line))
    comparisons.draw_intervals(at_end, estimates)
    if causes:
        note = {"transform": at_end.transAxes, "fontsize": 7, "in_layout": False}
        at_end.text(0.02, 0.02, textwrap.fill(causes[0], 55), **note)
    over_time.set(title="Mean over environments", ylabel=scale)
    at_end.set(title="Final interquartile mean", xlabel=scale)


def _scaled(table: Table, label: str, ranges: dict[str, Any]) -> list[list[Curve]]:
    return [
        [(steps, (values - low) / (high - low)) for steps, values in table[env][label]]
        for env, (low, high) in ranges.items()
    ]


def _draw_legend(figure: Any, tables: dict[str, Table], colours: dict[str, Any]) -> None:
    from matplotlib.lines import Line2D

    handles, texts = [Line2D([], [], color=colour) for colour in colours.values()], []
    for label in colours:
        counts = sorted({len(x[label]) for x in tables[""].values() if label in x})
        shown = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
        texts.append(textwrap.fill(f"{label} ({shown} run{'s' * (counts != [1])})", 70))
    if tables["test/"]:
        handles += [Line2D([], [], color="grey", linestyle=line) for _, line in _SPLITS.values()]
        texts += [name for name, _ in _SPLITS.values()]
    longest = max(len(line) for text in texts for line in text.splitlines())
    across = max(1, int(figure.get_figwidth() / (0.7 + 0.07 * longest)))
    # Matplotlib would drop a label that starts with an underscore.
    texts = [f" {text}" for text in texts]
    cells = (curves for by_label in tables[""].values() for curves in by_label.values())
    title = f"Bands and bars: {statistics.INTERVAL}s" if max(map(len, cells)) > 1 else None
    style = {"loc": "outside lower center", "frameon": False, "title_fontsize": 8}
    figure.legend(handles, texts, ncols=across, title=title, **style)
