"""The benchmark's runs as a Markdown table."""

import statistics
from collections import defaultdict
from typing import Any

HEADER = ("Case", "Library", "Steps/s", "jaxrl's speed-up", "Compile (s)", "Peak MiB", "Return")


def spread(values: list[float | None], style: str) -> str:
    """The median, and the range if there is one."""
    numbers = [value for value in values if value is not None]
    if not numbers:
        return "-"
    middle, low, high = (format(f(numbers), style) for f in (statistics.median, min, max))
    return middle if low == high else f"{middle} ({low} to {high})"


def table(runs: list[dict[str, Any]]) -> str:
    groups = defaultdict(list)
    for run in runs:
        groups[run["case"], run["library"]].append(run)
    rows = [HEADER]
    for (case, library), group in groups.items():
        # A ratio is between runs of one repeat, which were next to each other in time.
        pairs = [] if library == "jaxrl" else zip(groups[case, "jaxrl"], group, strict=True)
        ratios = [ours["steps_per_second"] / peer["steps_per_second"] for ours, peer in pairs]
        rows.append(
            (
                case,
                library,
                spread([run["steps_per_second"] for run in group], ",.0f"),
                spread(ratios, ".1f"),
                spread([run["compile_seconds"] for run in group], ".1f"),
                spread([run["peak_mib"] for run in group], ".0f"),
                spread([score for run in group for score in run["returns"]], ".1f"),
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
