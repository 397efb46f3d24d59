"""The benchmark's runs as Markdown tables."""

import math
import statistics
from collections import defaultdict
from typing import Any

HEADER = ("Case", "Library", "Steps/s", "jaxrl's speed-up", "Compile (s)", "Peak MiB", "Return")
TIMES = ("Case", "Library", "Median (s)", "jaxrl's speed-up", "Each seed", "Median steps", "Return")
_LAGS = ("jaxrl", "no lag")

Groups = dict[tuple[str, str], list[dict[str, Any]]]  # by case and library


def spread(values: list[float | None], style: str) -> str:
    """The median, and the range if there is one."""
    numbers = [value for value in values if value is not None]
    if not numbers:
        return "-"
    middle, low, high = (format(f(numbers), style) for f in (statistics.median, min, max))
    return middle if low == high else f"{middle} ({low} to {high})"


def hidden_by_lag(runs: list[dict[str, Any]], case: str) -> str:
    """The time that lag saves, as a share of the shorter of collecting and learning without it."""
    pairs = ([x for x in runs if (x["case"], x["library"]) == (case, name)] for name in _LAGS)
    shares = []
    for lagged, prompt in zip(*pairs, strict=True):
        learning = prompt["phases"]["time/learn"]
        shorter = min(learning, prompt["seconds"] - learning)
        shares.append((prompt["seconds"] - lagged["seconds"]) / shorter)
    return spread(shares, ".0%")


def tables(runs: list[dict[str, Any]]) -> str:
    """One of times to a score and one of speeds, if there are runs for each."""
    times, speeds = defaultdict(list), defaultdict(list)
    for run in runs:
        (times if "seconds_to_score" in run else speeds)[run["case"], run["library"]].append(run)
    found = (_time_rows(times), _speed_rows(speeds))
    return "\n\n".join(_markdown(rows) for rows in found if rows[1:])


def _time_rows(groups: Groups) -> list[tuple[str, ...]]:
    """A failure counts as for ever, so a median is one too if half of the seeds fail."""

    def shown(number: float, style: str) -> str:
        return format(number, style) if 0 < number < math.inf else "failed"

    rows = [TIMES]
    ours: dict[str, float] = {}
    for (case, library), group in groups.items():
        seconds = [run["seconds_to_score"] or math.inf for run in group]
        middle, steps = statistics.median(seconds), statistics.median(x["steps"] for x in group)
        ratio = f"{middle / ours[case]:.2f}" if case in ours and middle < math.inf else "-"
        ours.setdefault(case, middle)
        each = ", ".join(shown(x, ".1f") for x in seconds)
        score = spread([x for run in group for x in run["returns"]], ".1f")
        rows.append((case, library, shown(middle, ".1f"), ratio, each, f"{steps:,.0f}", score))
    return rows


def _speed_rows(groups: Groups) -> list[tuple[str, ...]]:
    rows = [HEADER]
    for (case, library), group in groups.items():
        # A ratio is between runs of one repeat, which were next to each other in time.
        first = next(runs for (name, _), runs in groups.items() if name == case)
        pairs = [] if group is first else zip(first, group, strict=True)
        ratios = [ours["steps_per_second"] / peer["steps_per_second"] for ours, peer in pairs]
        rows.append(
            (
                case,
                library,
                spread([run["steps_per_second"] for run in group], ",.0f"),
                spread(ratios, ".2f" if min(ratios, default=0) < 2 else ".1f"),
                spread([run["compile_seconds"] for run in group], ".1f"),
                spread([run["peak_mib"] for run in group], ".0f"),
                spread([score for run in group for score in run["returns"]], ".1f"),
            )
        )
    return rows


def _markdown(rows: list[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
