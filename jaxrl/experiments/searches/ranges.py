"""What a search may try for each setting: `log(low, high)`, `uniform(low, high)` or a list."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.schedules import SHAPES, parse_call
from jaxrl.core.config.settings import checked, settings_of
from jaxrl.core.errors import ConfigError
from jaxrl.core.text import plain
from jaxrl.experiments.sweeps.grid import changed, checked_value, listed

_MOST_PROGRAMS = 1024
_NUDGE, _SHARE_NUDGED = 1.25, 0.1  # a factor on a log scale, and a share of a uniform range
_NOT_SEARCHED = {
    "seed": "set seeds",
    "env": "name several as envs",
    "algorithm": "run a search for each",
    "total_steps": "every trial has the same length",
    "stop_at_return": "every trial has the same length",
}


class Range(NamedTuple):
    kind: str  # "log", "uniform" or "list"
    values: tuple[Any, ...]  # the two ends, or the choices

    def __str__(self) -> str:
        return f"{self.kind}({', '.join(map(plain, self.values))})"

    def suggest(self, trial: Any, name: str) -> Any:
        """Optuna stores only numbers and text, so it chooses among the texts of a list."""
        if self.kind != "list":
            return trial.suggest_float(name, *self.values, log=self.kind == "log")
        texts = [plain(x) for x in self.values]
        return self.value_of(trial.suggest_categorical(name, texts))

    def value_of(self, stored: Any) -> Any:
        return {plain(x): x for x in self.values}[stored] if self.kind == "list" else stored

    def stored(self, config: RunConfig, name: str, value: Any) -> Any:
        """The reverse of `value_of`, for a value that a user's sampler holds."""
        texts = [plain(x) for x in self.values]
        if self.kind == "list" and isinstance(value, str) and value in texts:
            return value
        value = checked_value(config, name, value)
        if self.kind == "list" and value in self.values:
            return texts[self.values.index(value)]
        low, high = self.values if self.kind != "list" else (math.inf, -math.inf)
        if type(value) is float and low <= value <= high:
            return value
        raise ConfigError(
            f"sampler has {name} = {plain(value)}, but search has {self}; keep it within that"
        )

    def nudged(self, value: float, direction: int) -> float:
        """A little above or below `value`, and still in the range."""
        if self.kind == "list":
            ordered = sorted(self.values)
            return ordered[np.clip(ordered.index(value) + direction, 0, len(ordered) - 1)]
        low, high = self.values
        if self.kind == "log":
            return min(max(value * _NUDGE**direction, low), high)
        return min(max(value + direction * _SHARE_NUDGED * (high - low), low), high)


def ranges_of(config: RunConfig, search: Any) -> dict[str, Range]:
    if not (search := checked("search", search, Mapping)):
        raise ConfigError('search is empty; give it a range, as in "learning_rate=log(1e-5, 1e-1)"')
    ranges = {name: _range(config, name, given) for name, given in search.items()}
    lists = {n: x.values for n, x in ranges.items() if not is_traced(config, n, x)}
    if math.prod(map(len, lists.values())) > _MOST_PROGRAMS:
        raise ConfigError(
            f"search has over {_MOST_PROGRAMS:,} combinations of {', '.join(lists)}, which would "
            "each be compiled; shorten those lists"
        )
    for values in itertools.product(*lists.values()):
        changed(config, dict(zip(lists, values, strict=True)))
    return ranges


def is_traced(config: RunConfig, name: str, tried: Range) -> bool:
    """Whether one program serves every value."""
    is_float = name in (known := settings_of(type(config))) and known[name].kind is float
    return is_float and all(type(x) is float for x in tried.values)


def _range(config: RunConfig, name: str, given: Any) -> Range:
    if name in _NOT_SEARCHED:
        raise ConfigError(f"search has {name}, which cannot be searched; {_NOT_SEARCHED[name]}")
    call = parse_call(given) if isinstance(given, str) else None
    if not isinstance(given, str):
        values = {
            plain(x): x for x in (checked_value(config, name, x) for x in listed(name, given))
        }
        return Range("list", tuple(values.values()))
    checked_value(config, name, getattr(config, name, None))  # for an unknown name
    try:
        kind, (low, high) = call[0], map(float, call[1])  # type: ignore[index]
    except (TypeError, ValueError):
        kind = ""
    if kind not in ("log", "uniform"):
        hint = "; put schedules in a list" * bool(call and call[0] in SHAPES)
        raise ConfigError(
            f"search has {name} = {given!r:.80}, but a range is log(LOW, HIGH), uniform(LOW, HIGH) "
            f"or a list of values{hint}"
        )
    if getattr(settings_of(type(config)).get(name), "kind", None) is not float:
        raise ConfigError(
            f"search has {name} = {given}, but only a float setting takes a range; list its values"
        )
    if not (low < high < math.inf and (low > 0 or kind == "uniform")):
        fix = "two finite ends, the lesser first" + ", and both above 0" * (kind == "log")
        raise ConfigError(f"search has {name} = {given}, but that range needs {fix}")
    try:
        return Range(kind, tuple(checked_value(config, name, x) for x in (low, high)))
    except ConfigError as error:
        raise ConfigError(f"search has {name} = {given}, where {error}; narrow the range") from None
