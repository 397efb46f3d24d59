"""Ending a process with a word on why, when its terminal or its pipe may be gone."""

import contextlib
import os
import signal
import sys
from typing import NoReturn

# Those by which a user, a terminal or a scheduler asks a job to end.
_STOPS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
STOP_SIGNALS = {name: getattr(signal, name) for name in _STOPS if hasattr(signal, name)}


def say(line: str) -> None:
    """Write to standard error. Having no reader is no reason to stop."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        print(line, file=sys.stderr, flush=True)


def say_error(error: BaseException) -> None:
    say(f"jaxrl: error: {' '.join(str(error).splitlines())}")


def say_stopped(number: int) -> None:
    how = "interrupted" if number == signal.SIGINT else "terminated"
    say(f"jaxrl: {how}; run the same command to resume")


def exit_at_once(number: int, _: object = None) -> NoReturn:
    """A signal's handler that nothing can swallow, as imports and callbacks do an exception."""
    if sys.stderr.isatty():
        say("")  # to leave the progress bar's line
    say_stopped(number)
    exit_now(128 + number)


def exit_now(code: int) -> NoReturn:
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        sys.stdout.flush()
    os._exit(code)
