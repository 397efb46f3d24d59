"""`table`: algorithms by environments, for a page, a paper or a spreadsheet."""

import math
import re
from typing import Any

import numpy as np

from jaxrl.core.config.settings import checked
from jaxrl.core.text import csv_text, plain
from jaxrl.experiments.plots import latex
from jaxrl.experiments.results.gathering import Results, load_results
from jaxrl.experiments.results.scores import is_evaluated
from jaxrl.experiments.results.statistics import (
    INTERVAL,
    Interval,
    interquartile_mean,
    mean_over_runs,
)

FORMATS = ("markdown", "latex", "csv")

_Row = tuple[str, list[tuple[Interval, int] | None], Interval | None]


def table(runs: Any, *, format: str = "markdown", **options: Any) -> str:
    """Each label's mean score on each environment, its bootstrap interval and its seeds.

    The last column is the interquartile mean of the normalised scores. `format` is "markdown",
    "latex" or "csv", and `runs` and the other options are those of `load_results`.
    """
    format = checked("format", checked("format", format, str).lower(), str, choices=FORMATS)
    results = load_results(runs, **options)
    whole = results.whole_labels()
    rows: list[_Row] = [
        (
            label,
            [(mean_over_runs(x), len(x)) if len(x) else None for x in results.scores(label)],
            interquartile_mean(results.scores(label, normalized=True)) if label in whole else None,
        )
        for label in results.labels
    ]
    if format == "csv":
        return _csv(results, rows)
    envs = [env.removeprefix("envpool:") for env in results.envs]
    cells = [["Algorithm", *envs, f"IQM ({results.scale})"], *map(_cells, rows)]
    caption = _caption(results, any(x and x[1] > 1 for _, means, _ in rows for x in means))
    return latex.tabular(cells, caption) if format == "latex" else _markdown(cells, caption)


def _caption(results: Results, has_intervals: bool) -> list[str]:
    name = plain(results.scored_by)
    if name == "score":
        score = "the score that the sweep ranked by"
    elif is_evaluated(name):
        score = f"{name.replace('eval/', '')} in the final evaluation"
    else:
        score = f"{name} in the last tenth of training"
    return [f"Mean over n seeds of {score}.", *[f"Ranges are {INTERVAL}s."] * has_intervals]


def _cells(row: _Row) -> list[str]:
    label, means, middle = row
    cells = [f"{_text(x[0])} (n={x[1]})" if x else "-" for x in means]
    return [label, *cells, _text(middle) if middle else "-"]


def _text(interval: Interval) -> str:
    value, low, high = (f"{x:.{_digits(*interval)}f}" for x in interval)
    return f"{value} ({low} to {high})" if math.isfinite(interval.low) else value


def _digits(*numbers: float) -> int:
    """The decimals that give the largest of them four figures, or three if it is below 10."""
    largest = np.nanmax(np.abs([*numbers, 0])) or 1
    return max(0, 2 + (largest >= 10) - math.floor(math.log10(largest)))


def _markdown(cells: list[list[str]], caption: list[str]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text)

    rows = [list(map(escaped, row)) for row in cells]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    return "\n".join([*lines, "", escaped(" ".join(caption)), ""])


def _csv(results: Results, rows: list[_Row]) -> str:
    def numbers(interval: Interval | None) -> list[Any]:
        return [float(x) if math.isfinite(x) else "" for x in interval or [math.nan] * 3]

    parts = [f"{env} {part}" for env in results.envs for part in ("mean", "low", "high", "seeds")]
    lines: list[Any] = [["algorithm", *parts, "iqm", "iqm low", "iqm high"]]
    for label, means, middle in rows:
        each = ([*numbers(mean), count] for mean, count in (x or (None, 0) for x in means))
        lines.append([label, *(x for some in each for x in some), *numbers(middle)])
    return csv_text(lines)
