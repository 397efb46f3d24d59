"""Turning Ctrl-C, SIGTERM and their like into a request to save and stop."""

import contextlib
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

from jaxrl.core.exits import STOP_SIGNALS, exit_at_once

PATIENCE = 5.0  # seconds
_SECONDS_AFTER_SAVING = 2.0


class _Abandoned(KeyboardInterrupt):
    pass


class StopRequest:
    """Within it, a signal only sets `number`, and acts at the end. A second Ctrl-C acts at once."""

    def __init__(self) -> None:
        self.number = 0
        self._previous: dict[int, Any] = {}
        self._may_abandon = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS.values():
                previous = signal.getsignal(number)
                # Only these two surely mean to stop, where the program has a handler of its own.
                is_stop = previous is signal.SIG_DFL or number in (signal.SIGINT, signal.SIGTERM)
                if is_stop and previous is not signal.SIG_IGN:
                    # None is a handler in C, which Python cannot put back.
                    self._previous[number] = previous or signal.SIG_DFL
                    signal.signal(number, self._on_signal)
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self.number and raised is None:
            self.leave(self.number)

    @contextlib.contextmanager
    def abandoning(self, allowed: bool) -> Iterator[None]:
        """If `allowed`, a signal also ends the block where it stands."""
        with contextlib.suppress(_Abandoned):
            try:
                self._may_abandon = allowed
                yield
            finally:
                self._may_abandon = False

    @contextlib.contextmanager
    def rescuing(self, save: Callable[[], object], patience: float = PATIENCE) -> Iterator[None]:
        """If the block outlasts a signal by `patience` seconds, `save` and end the process.

        Python runs no handler while an environment hangs in C, so a thread does that. After a
        Ctrl-C it only saves, since the process may be someone's notebook.
        """
        if not self._previous:
            yield
            return
        (reading, writing), done = socket.socketpair(), threading.Event()

        def watch() -> None:
            while numbers := reading.recv(1):
                if (number := numbers[0]) in self._previous and not done.wait(patience):
                    with contextlib.suppress(Exception):
                        save()
                    is_final = number != signal.SIGINT or self._previous[number] is exit_at_once
                    # The block may only have been waiting for that same checkpoint.
                    if is_final and not done.wait(_SECONDS_AFTER_SAVING):
                        exit_at_once(number)

        with reading, writing:
            writing.setblocking(False)
            before = signal.set_wakeup_fd(writing.fileno())
            thread = threading.Thread(target=watch, name="jaxrl-rescue", daemon=True)
            thread.start()
            try:
                yield
            finally:
                done.set()
                signal.set_wakeup_fd(before)
                writing.shutdown(socket.SHUT_WR)
                thread.join()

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
