"""`table`: algorithms by environments, for a page, a paper or a spreadsheet."""

import math
import re
from typing import Any

import numpy as np

from jaxrl.core.settings import checked
from jaxrl.core.text import csv_text
from jaxrl.plots.results import Results, load_results
from jaxrl.plots.statistics import Interval, interquartile_mean, mean_over_runs

FORMATS = ("markdown", "latex", "csv")

_LATEX = {x: f"\\{x}" for x in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After the end of a row, these two would be read as its options.
    "*": "{*}",
    "±": r"$\pm$",
}

_Row = tuple[str, list[tuple[Interval, int] | None], Interval | None]


def table(runs: Any, *, format: str = "markdown", **options: Any) -> str:
    """Each label's mean score on each environment, with its 95% interval and number of seeds.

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
    return _latex(cells) if format == "latex" else _markdown(cells)


def _cells(row: _Row) -> list[str]:
    label, means, middle = row
    cells = [label]
    for (mean, _, high), count in (x or (Interval(math.nan, 0, 0), 0) for x in means):
        digits = _digits(mean, high - mean)
        margin = f" ± {high - mean:.{digits}f}" if count > 1 else ""
        cells.append(f"{mean:.{digits}f}{margin} (n={count})" if count else "-")
    overall = middle and "{1:.{0}f} ({2:.{0}f} to {3:.{0}f})".format(_digits(*middle), *middle)
    return [*cells, overall or "-"]


def _digits(*numbers: float) -> int:
    """The decimals that give the largest of them four figures, or three if it is below 10."""
    largest = np.nanmax(np.abs([*numbers, 0])) or 1
    return max(0, 2 + (largest >= 10) - math.floor(math.log10(largest)))


def _markdown(cells: list[list[str]]) -> str:
    rows = [[re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", x) for x in row] for row in cells]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in rows)


def _latex(cells: list[list[str]]) -> str:
    def escaped(cell: str) -> str:
        return re.sub(r"(?<![^ (])-(?=\d)", "$-$", cell.translate(str.maketrans(_LATEX)))

    header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in cells)
    begin = f"\\begin{{tabular}}{{l{'r' * (len(cells[0]) - 1)}}}"
    return "\n".join([begin, r"\hline", header, r"\hline", *rows, r"\hline", "\\end{tabular}\n"])


def _csv(results: Results, rows: list[_Row]) -> str:
    def numbers(interval: Interval | None) -> list[Any]:
        return [float(x) if math.isfinite(x) else "" for x in interval or [math.nan] * 3]

    parts = [f"{env} {part}" for env in results.envs for part in ("mean", "low", "high", "seeds")]
    lines: list[Any] = [["algorithm", *parts, "iqm", "iqm low", "iqm high"]]
    for label, means, middle in rows:
        each = ([*numbers(mean), count] for mean, count in (x or (None, 0) for x in means))
        lines.append([label, *(x for some in each for x in some), *numbers(middle)])
    return csv_text(lines)
