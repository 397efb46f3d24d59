"""The errors that jaxrl raises on purpose."""

import contextlib
import difflib
import os
import sysconfig
import traceback
from collections.abc import Iterable, Iterator

_MOST_CHOICES = 50
_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *map(sysconfig.get_path, ("stdlib", "purelib")),
    "<frozen",
)


class ConfigError(ValueError):
    """Bad input. The message is one line with the setting, the cause and the fix."""


class EnvError(RuntimeError):
    """An environment has stopped a run in a way that has no traceback worth reading."""


class DivergedError(FloatingPointError):
    """Training became non-finite in the update that ended at `step`, which is 0 if unknown."""

    LOSS = (
        "the loss or its gradient became non-finite{}; lower learning_rate, or check the "
        "environment for NaN or infinite rewards and observations"
    )
    UNENDED = (
        "env gave a non-finite reward or observation{} and did not end the episode; fix the "
        "simulator, or have it terminate on such a step, which is then left out"
    )
    COMMON = (
        "env blew up on more than 2% of its recent steps{}, with non-finite rewards or "
        "observations; make the simulator stable, as with a shorter time step or smaller actions"
    )

    def __init__(self, step: int, cause: str = LOSS) -> None:
        super().__init__(step, cause)
        self.step, self.cause = step, cause

    def __str__(self) -> str:
        return self.cause.format(f" at step {self.step}" if self.step else "")


def unknown(kind: str, name: object, known: Iterable[str]) -> ConfigError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    by_lowercase = {option.lower(): option for option in known}
    typed = str(name).lower()
    nearest = difflib.get_close_matches(typed, by_lowercase, n=1) or [
        option for option in by_lowercase if len(typed) > 2 and typed in option
    ]
    if nearest:
        return ConfigError(f"unknown {kind} {name!r}; did you mean {by_lowercase[nearest[0]]!r}?")
    choices = list(by_lowercase.values())
    more = f" and {len(choices) - _MOST_CHOICES} more" if len(choices) > _MOST_CHOICES else ""
    shown = ", ".join(choices[:_MOST_CHOICES])
    return ConfigError(f"unknown {kind} {name!r}; choose from {shown}{more}")


def unknown_info(name: str, known: Iterable[object]) -> ConfigError:
    numbers = ", ".join(sorted(map(repr, known))[:_MOST_CHOICES]) or "none"
    return ConfigError(
        f"log_info has {name!r}, but the numbers in env's info at an episode's end are: {numbers}; "
        "name one of those, or have env give it on every episode's last step"
    )


def lost_statistics(owner: str, setting: str) -> ConfigError:
    return ConfigError(
        f"env's {owner} keeps running statistics, which would start afresh in evaluation and be "
        f"missing from an export; take that wrapper off, and set {setting} = true"
    )


def missing_extra(need: str, extra: str) -> ConfigError:
    return ConfigError(
        f"{need} needs jaxrl's {extra!r} extra; in a clone of jaxrl, run `pip install '.[{extra}]'`"
    )


def one_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def brief(value: object) -> str:
    """A value for a message. A module or a policy would print all of its weights."""
    text = " ".join(repr(value).split())
    return text if len(text) <= 80 else f"a {type(value).__name__}"


def is_users(path: str) -> bool:
    return not path.startswith(_LIBRARIES)


def place_of(error: BaseException, *, or_library: bool = False) -> str:
    """The last file and line of the user's that `error` passed through, if there is one."""
    places = [f"{x.filename}:{x.lineno}" for x in traceback.extract_tb(error.__traceback__)]
    own = list(filter(is_users, places))
    return (own or places * or_library or [""])[-1]


@contextlib.contextmanager
def blaming(part: str) -> Iterator[None]:
    """Whatever goes wrong in a `part` that the user wrote becomes one line that names it."""
    try:
        yield
    except (Exception, SystemExit) as error:
        where = f", at {place}" if (place := place_of(error)) else ""
        cause = error if isinstance(error, ConfigError) else one_line(error)
        raise ConfigError(f"in {part}{where}: {cause}") from error
