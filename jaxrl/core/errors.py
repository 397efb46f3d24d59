"""The errors that jaxrl raises on purpose."""

import difflib
from collections.abc import Iterable


class ConfigError(ValueError):
    """Bad input. The message is one line with the setting, the cause and the fix."""


class DivergedError(FloatingPointError):
    """Training became non-finite in the update that ended at `step`."""

    def __init__(self, step: int) -> None:
        super().__init__(step)
        self.step = step

    def __str__(self) -> str:
        return (
            f"the loss or its gradient became non-finite at step {self.step}; lower "
            "learning_rate, or check the environment for NaN or infinite rewards and observations"
        )


def unknown(kind: str, name: object, known: Iterable[str]) -> ConfigError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    by_lowercase = {option.lower(): option for option in known}
    typed = str(name).lower()
    nearest = difflib.get_close_matches(typed, by_lowercase, n=1) or [
        option for option in by_lowercase if len(typed) > 2 and typed in option
    ]
    if nearest:
        return ConfigError(f"unknown {kind} {name!r}; did you mean {by_lowercase[nearest[0]]!r}?")
    return ConfigError(f"unknown {kind} {name!r}; choose from {', '.join(by_lowercase.values())}")


def one_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
