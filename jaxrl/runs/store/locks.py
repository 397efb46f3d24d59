"""One job per run folder, in a way that a killed job does not keep."""

import contextlib
import itertools
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from jaxrl.core.errors import ConfigError
from jaxrl.runs.store.paths import is_local

LOCK = ".lock"
RENEW_SECONDS = 5.0
_RENEWALS_TO_WAIT = 6


class Lock:
    def __init__(self, folder: Path) -> None:
        self._folder, self.lost = folder, threading.Event()

    def check(self) -> None:
        if self.lost.is_set():
            raise OSError(f"another job has taken over {self._folder}; run one at a time")


def lock(folder: Path) -> contextlib.AbstractContextManager[Lock]:
    return _file_lock(folder) if is_local(folder) else _lease(folder)


def _in_use(folder: Path) -> ConfigError:
    return ConfigError(f"run_dir {folder} is in use by a running job; choose another")


@contextlib.contextmanager
def _file_lock(folder: Path) -> Iterator[Lock]:
    """The operating system frees it when its process ends."""
    try:
        held = filelock.FileLock(folder / LOCK).acquire(timeout=0)
    except filelock.Timeout:
        raise _in_use(folder) from None
    with held:
        yield Lock(folder)


@contextlib.contextmanager
def _lease(folder: Path) -> Iterator[Lock]:
    """A live job keeps rewriting the file. One that stays the same was left by a dead job."""
    path, token, held, done = folder / LOCK, uuid.uuid4().hex, Lock(folder), threading.Event()

    def read() -> str:
        return path.read_text() if path.exists() else ""

    def renew() -> None:
        for count in itertools.count(1):
            if done.wait(RENEW_SECONDS):
                return
            with contextlib.suppress(Exception):  # A network fault; the next try may pass.
                if not read().startswith(token):
                    held.lost.set()
                    return
                path.write_text(f"{token} {count}")

    if found := read():
        for _ in range(_RENEWALS_TO_WAIT):
            time.sleep(RENEW_SECONDS)
            if read() not in (found, ""):
                raise _in_use(folder)
    path.write_text(f"{token} 0")
    time.sleep(RENEW_SECONDS / 5)  # Of two jobs that start together, the later write wins.
    if not read().startswith(token):
        raise _in_use(folder)
    thread = threading.Thread(target=renew, name="jaxrl-lease", daemon=True)
    thread.start()
    try:
        yield held
    finally:
        done.set()
        thread.join()
        with contextlib.suppress(OSError):
            if read().startswith(token):
                path.unlink()
