"""Turning Ctrl-C and SIGTERM into a request to save and stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, NoReturn, Self


class _Abandoned(KeyboardInterrupt):
    pass


class StopRequest:
    """Within it, a signal only sets `number`. A second Ctrl-C acts at once."""

    def __init__(self) -> None:
        self.number = 0
        self._previous: dict[int, Any] = {}
        self._may_abandon = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.getsignal(number)
                if previous is not signal.SIG_IGN:
                    # None is a handler in C, which Python cannot put back.
                    self._previous[number] = previous or signal.SIG_DFL
                    signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def abandoning(self, allowed: bool) -> Iterator[None]:
        """If `allowed`, a signal also ends the block where it stands."""
        with contextlib.suppress(_Abandoned):
            try:
                self._may_abandon = allowed
                yield
            finally:
                self._may_abandon = False

    def leave(self, number: int) -> NoReturn:
        """Do what signal `number` was going to, now that the run is saved."""
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        if callable(handler := self._previous.get(number)):
            handler(number, None)
        raise SystemExit(128 + number)

    def _on_signal(self, number: int, _: object) -> None:
        self.number = number
        if number == signal.SIGINT:
            signal.signal(number, self._previous[number])
        if self._may_abandon:
            self._may_abandon = False
            raise _Abandoned
