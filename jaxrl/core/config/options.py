"""Floats in `env_options` that move: by a schedule, by a draw for each episode, or by the user."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from jaxrl.core.config.schedules import SHAPES, Schedule, parse_call
from jaxrl.core.errors import ConfigError

OPTION = "env_options."  # before an option's name, where it stands among float settings

Spans = dict[str, tuple[float, float]]


class Options(NamedTuple):
    """`plain` has every option, with a schedule's last value and a range's middle."""

    plain: dict[str, Any]
    schedules: dict[str, Schedule]
    ranges: Spans

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        found = cls(dict(options), {}, {})
        for name, text in options.items():
            shape, words = (isinstance(text, str) and parse_call(text)) or ("", [])
            if shape in SHAPES:
                found.schedules[name] = Schedule(OPTION + name, text)
                found.plain[name] = found.schedules[name].values[-1]
            elif shape == "uniform":
                found.ranges[name] = _ends(name, text, words)
                found.plain[name] = sum(found.ranges[name]) / 2
        return found


def apart(floats: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings among `floats`, and the options by their own names."""
    options = {n.removeprefix(OPTION): x for n, x in floats.items() if n.startswith(OPTION)}
    return {name: x for name, x in floats.items() if not name.startswith(OPTION)}, options


def value_of(config: Any, name: str) -> Any:
    """Of a setting or an option."""
    is_option = name.startswith(OPTION)
    return config.env_options[name.removeprefix(OPTION)] if is_option else getattr(config, name)


def _ends(name: str, text: str, words: list[str]) -> tuple[float, float]:
    try:
        low, high = map(float, words)
    except ValueError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise ConfigError(
            f"{OPTION}{name} is {text!r:.80}, but a range takes two finite numbers, the lesser "
            "first, as in uniform(5, 15)"
        )
    return low, high
