"""A float setting that changes over a run, written like `linear(0.2, 0)`."""

import itertools
import math
import re
from typing import Any, Self

from jaxrl.core.errors import ConfigError, unknown

SHAPES = ("linear", "cosine", "exponential", "steps")
_MOST_POINTS = 1024


def parse_call(text: str) -> tuple[str, list[str]] | None:
    """The lower-case name and the arguments of `name(a, b)`."""
    found = re.fullmatch(r"\s*(\w+)\s*\((.*?),?\s*\)\s*", text, re.DOTALL)
    return found and (found[1].lower(), found[2].split(","))


class Schedule(float):
    """As a number, it is its first value. `shares` are of the run, one for each of `values`."""

    shape: str
    values: tuple[float, ...]
    shares: tuple[float, ...]
    _text: str

    def __new__(cls, name: str, text: str) -> Self:
        shape, words = parse_call(text) or ("", [])
        if shape not in SHAPES:
            raise unknown(f"schedule for {name},", shape, SHAPES)

        def refuse(fix: str) -> ConfigError:
            return ConfigError(f"{name} is {' '.join(text.split())[:80]!r}, but {fix}")

        try:
            points = [[float(x) for x in word.lower().split(" at ", 1)] for word in words]
        except ValueError:
            points = []
        if not 2 <= len(points) <= _MOST_POINTS or not all(map(math.isfinite, sum(points, []))):  # noqa: RUF017
            raise refuse(
                f"a schedule takes 2 to {_MOST_POINTS:,} finite numbers, as in {shape}(0.2, 0.1) "
                f"or {shape}(0.1, 0.2 at 0.05, 0.1)"
            )
        self = super().__new__(cls, points[0][0])
        self.shape, self.values = shape, tuple(point[0] for point in points)
        self.shares = _shares(points, len(points) - (shape != "steps"))
        ordered = all(a < b for a, b in itertools.pairwise(self.shares))
        if not (ordered and self.shares[0] >= 0 and self.shares[-1] <= 1):
            raise refuse("each `at` must be a share of the run from 0 to 1, above the one before")
        if shape == "exponential" and min(self.values) <= 0:
            raise refuse("an exponential schedule needs values above 0; use linear to reach 0")
        self._text = f"{shape}({', '.join(' at '.join(map(repr, x)) for x in points)})"
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Schedule, ("", self._text)

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self._text == other._text

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._text)


def schedules_of(config: Any) -> dict[str, Schedule]:
    return {name: x for name, x in vars(config).items() if isinstance(x, Schedule)}


def _shares(points: list[list[float]], end: int) -> tuple[float, ...]:
    """Those that are not given lie evenly between their neighbours. Number `end` is at 1."""
    given = {0: 0.0, end: 1.0} | {i: x[1] for i, x in enumerate(points) if x[1:]}
    shares = [
        given[a] + (given[b] - given[a]) * (i - a) / (b - a)
        for a, b in itertools.pairwise(sorted(given))
        for i in range(a, b)
    ]
    return (*shares, given[end])[: len(points)]
