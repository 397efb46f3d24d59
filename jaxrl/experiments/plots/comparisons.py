"""Panels that compare final scores over all environments (Agarwal et al., 2021)."""

import itertools
import math
from typing import Any

import numpy as np

from jaxrl.core.errors import ConfigError
from jaxrl.experiments.results import statistics
from jaxrl.experiments.results.gathering import Results

_THRESHOLDS, _MOST_COMPARED = 200, 4


def draw_intervals(panel: Any, rows: list[tuple[str, statistics.Interval, Any, str]]) -> None:
    """Each row has a caption, an estimate, a colour and a style of line."""
    for row, (caption, (value, low, high), colour, line) in enumerate(rows):
        panel.plot([low, high], [-row] * 2, line, color=colour, linewidth=2)
        panel.plot(value, -row, "o", color=colour)
        text = f"{caption}{value:.3g}" + f" ({low:.3g} to {high:.3g})" * math.isfinite(low)
        where = panel.get_yaxis_transform()
        panel.text(
            0.02, 0.2 - row, text, transform=where, color=colour, fontsize=8, in_layout=False
        )
    panel.locator_params(axis="x", nbins=4)
    panel.set(ylim=(0.5 - len(rows), 0.8), yticks=[])


def draw_profiles(panel: Any, results: Results, colours: dict[str, Any]) -> None:
    scores = {label: results.scores(label, normalized=True) for label in colours}
    every = [x for tasks in scores.values() for task in tasks for x in task] or [0]
    margin = 0.05 * (np.ptp(every) or 1)
    thresholds = np.linspace(min(every) - margin, max(every) + margin, _THRESHOLDS)
    for label, colour in colours.items():
        share, low, high = statistics.performance_profile(scores[label], thresholds)
        panel.plot(thresholds, share, color=colour, linewidth=1.4)
        panel.fill_between(thresholds, low, high, color=colour, alpha=0.15, linewidth=0)
    panel.set(title="Performance profile", xlabel=results.scale, ylabel="share of runs above it")


def draw_improvements(panel: Any, results: Results, colours: dict[str, Any]) -> None:
    if len(colours) > _MOST_COMPARED:
        raise ConfigError(
            f"improvement compares up to {_MOST_COMPARED} curves, but there are {len(colours)}; "
            "name fewer folders, or draw only the best"
        )
    scores = {label: [results.sign * x for x in results.scores(label)] for label in colours}
    rows = []
    for pair in itertools.combinations(colours, 2):
        chance = statistics.probability_of_improvement(*map(scores.__getitem__, pair))
        first, second = (
            x if len(x) <= n else f"...{x[3 - n :]}" for x, n in zip(pair, (42, 18), strict=True)
        )
        rows.append((f"{first}\nbeats {second}: ", chance, colours[pair[0]], "-"))
    draw_intervals(panel, rows)
    panel.axvline(0.5, color="grey", linewidth=0.8, linestyle=":")
    panel.set(title="Probability of improvement", xlim=(-0.03, 1.03))
