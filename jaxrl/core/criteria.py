"""Which logged metric tells a better run from a worse one."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxrl.core.errors import ConfigError, unknown
from jaxrl.core.settings import checked

RETURN = "eval/episode_return"
_LOWEST = "min:"


class Criterion(NamedTuple):
    metric: str = RETURN
    sign: int = 1  # -1 where less is better

    @classmethod
    def of(cls, text: Any, name: str = "rank_by") -> "Criterion":
        """From a metric's name, after `min:` if less is better."""
        text = checked(name, text, str).strip()
        is_lowest = text.lower().startswith(_LOWEST)
        return cls(text[len(_LOWEST) * is_lowest :].strip(), -1 if is_lowest else 1)

    def __str__(self) -> str:
        return _LOWEST * (self.sign < 0) + self.metric

    @property
    def is_evaluated(self) -> bool:
        return self.metric.startswith("eval/")

    def check(self, logged: Iterable[str]) -> None:
        if self.metric not in (logged := list(logged)):
            _, is_info, key = self.metric.partition("info/")
            error = unknown("rank_by metric", self.metric, logged)
            raise ConfigError(f"{error} (or add {key!r} to log_info)") if is_info else error

    def merit(self, value: float) -> float:
        """Higher is better, and no value is worst."""
        return self.sign * value if math.isfinite(value) else -math.inf


def final_value(steps: Any, values: Any, end: float = 0) -> float:
    """The mean over the last tenth of a run that lasted to `end` or its last row, or else NaN."""
    steps, values = np.asarray(steps, float), np.asarray(values, float)
    counts = (steps > 0.9 * steps.max(initial=end)) & np.isfinite(values)
    return float(values[counts].mean()) if counts.any() else math.nan
