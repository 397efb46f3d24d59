"""Which logged metric tells a better run from a worse one."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.core.config.settings import checked
from jaxrl.core.errors import ConfigError, unknown

RETURN = "eval/episode_return"
_LOWEST = "min:"


def evaluation_names(log_info: Iterable[str]) -> list[str]:
    infos = (f"eval/info/{name}" for name in dict.fromkeys(log_info))
    return [RETURN, "eval/episode_length", *infos]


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

    def merit_of_seeds(self, scores: Sequence[float]) -> tuple[float, float]:
        """Settings that lose a seed rank below those that do not, however their others did."""
        finite = [x for x in scores if math.isfinite(x)]
        return len(finite) / len(scores), self.merit(float(np.mean(finite or [math.nan])))


def logged_score(steps: Any, values: Any, end: float, share: float = 0.1) -> float:
    """What a logged metric counts as at step `end`: its mean over the last `share` of the way.

    With a share of 0 it is the latest value. It is NaN if there is none.
    """
    steps, values = np.asarray(steps, float), np.asarray(values, float)
    counts = (steps <= end) & np.isfinite(values)
    counts &= steps > (1 - share) * end if share else steps == steps[counts].max(initial=0)
    return float(values[counts].mean()) if counts.any() else math.nan
