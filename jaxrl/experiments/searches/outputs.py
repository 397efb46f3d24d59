"""What a search found, and the files that show it."""

import dataclasses
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.schedules import Schedule
from jaxrl.core.criteria import Criterion
from jaxrl.core.text import assignments, csv_text, plain
from jaxrl.experiments.plots.figures import styled, write_figure
from jaxrl.experiments.results.statistics import INTERVAL, Interval
from jaxrl.experiments.searches.ranges import Range
from jaxrl.experiments.sweeps.outputs import Sweep
from jaxrl.runs.store.paths import write_whole

_MARKS = {"complete": ("o", "tab:blue"), "pruned": ("x", "tab:grey")}


class Record(NamedTuple):
    number: int
    state: str  # "complete", "pruned", "diverged" or "unscored"
    settings: dict[str, Any]
    score: float  # its last
    rounds: int
    average: float = math.nan  # of all its rounds' scores


@dataclasses.dataclass(frozen=True, repr=False)
class Search:
    """The winner's `config` and searched `settings`, and its `score` on fresh seeds.

    `score` has a 95% bootstrap interval, and `final` is the sweep of those seeds. Both are None if
    there were none. Each of `trials`, best first, has a `number`, `state`, `settings`, `score` and
    `rounds`.
    """

    config: RunConfig
    settings: dict[str, Any]
    score: Interval | None
    final: Sweep | None
    trials: list[Record]

    def __repr__(self) -> str:
        best = self.trials[0]
        lines = [f"best of {len(self.trials)} trials: {' '.join(assignments(self.settings))}"]
        lines.append(f"it scored {best.score:.5g} in the search, which flatters it")
        if self.score is not None and self.final is not None:
            seeds = len({x.seed for x in self.final.members})
            lost = sum(x.diverged_at is not None for x in self.final.members)
            value, low, high = self.score
            margin = f" ({INTERVAL} {low:.5g} to {high:.5g})" if math.isfinite(low) else ""
            figure = f"none, since {lost} of its runs diverged" if lost else f"{value:.5g}{margin}"
            lines.append(f"score on {seeds} fresh seed{'s' * (seeds > 1)}: {figure}")
        return "\n".join(lines)


def best_first(records: list[Record], criterion: Criterion) -> list[Record]:
    """Where several end at the best possible score, the one that got there soonest wins."""

    def merit(x: Record) -> tuple[Any, ...]:
        return x.state == "complete", x.rounds, *map(criterion.merit, (x.score, x.average))

    return sorted(records, key=merit, reverse=True)


def write_trials(folder: Path, records: list[Record]) -> None:
    rows: list[Any] = [["trial", "state", *records[0].settings, "score", "rounds"]]
    for x in records:
        score = x.score if math.isfinite(x.score) else ""
        rows.append([x.number, x.state, *x.settings.values(), score, x.rounds])
    write_whole(folder / "trials.csv", csv_text(rows).encode())


def draw_trials(file: Path, records: list[Record], ranges: dict[str, Range], label: str) -> None:
    """A panel for each setting. A member of a population stands at its last value."""
    across = math.ceil(math.sqrt(len(ranges)))
    down = math.ceil(len(ranges) / across)
    with styled() as pyplot:
        figure = pyplot.figure(
            figsize=(max(3.4 * across, 4.5), 2.7 * down + 0.4), layout="constrained"
        )
        for index, (name, tried) in enumerate(ranges.items(), 1):
            panel = figure.add_subplot(down, across, index)
            texts = [plain(x) for x in tried.values]

            def place(record: Record, name: str = name, tried: Range = tried) -> float:
                value = record.settings[name]
                if isinstance(value, Schedule) and value not in tried.values:
                    value = value.values[-1]
                return tried.values.index(value) if tried.kind == "list" else value

            for state, (marker, colour) in _MARKS.items():
                points = np.reshape(
                    [(place(x), x.score) for x in records if x.state == state], (-1, 2)
                )
                panel.plot(*points.T, marker, color=colour, markersize=4, label=state)
            lost = [place(x) for x in records if x.state not in _MARKS]
            edge = panel.get_xaxis_transform()
            panel.plot(
                lost, [0.02] * len(lost), "v", color="tab:red", transform=edge, label="no score"
            )
            panel.plot(
                place(records[0]),
                records[0].score,
                "*",
                color="tab:orange",
                markersize=12,
                label="best",
            )
            panel.set(
                xlabel=plain(name), ylabel=label, xscale="log" if tried.kind == "log" else "linear"
            )
            if tried.kind == "log":  # The usual labels need mathtext, which is turned off.
                panel.xaxis.set(major_formatter="{x:g}", minor_formatter="")
                panel.set_xlim(tried.values[0] / 1.3, tried.values[1] * 1.3)
            if tried.kind == "list":
                panel.set_xticks(range(len(texts)), texts)
        figure.legend(
            *panel.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
        )
        write_figure(figure, file)
    pyplot.close(figure)
