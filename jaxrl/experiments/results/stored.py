"""A run as tables and plots see it."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.experiments.results.metric_files import Curve, column_name


@dataclasses.dataclass(eq=False)
class StoredRun:
    """What a run folder has logged. `curves` has each metric's steps and finite values."""

    run_dir: Path
    env: str
    settings: dict[str, Any] = dataclasses.field(repr=False)
    curves: dict[str, Curve] = dataclasses.field(repr=False)
    diverged_at: int | None = None
    label: str = ""
    varied: dict[str, Any] = dataclasses.field(default_factory=dict)  # among its algorithm's runs
    group: str = ""  # the label that it was given, or else its algorithm
    is_finished: bool = False  # or has reached the step that it is cut at
    cut_at: int | None = None  # the step after which its rows are left out
    ranked_by: str = ""  # the metric that a sweep's "score" is of
    own: dict[str, str] = dataclasses.field(default_factory=dict, repr=False)  # fingerprints
    spaces: str = dataclasses.field(default="", repr=False)

    @property
    def length(self) -> int:
        """The step of its last row."""
        return int(max((steps.max(initial=0) for steps, _ in self.curves.values()), default=0))

    def curve(self, metric: str) -> Curve:
        """It is empty if the run has not logged that."""
        return self.curves.get(column_name(metric), (np.zeros(0), np.zeros(0)))

    def has(self, metric: str) -> bool:
        """Whether it has logged a finite value of that."""
        return len(self.curve(metric)[0]) > 0
