"""Gymnasium environments shared among subprocesses.

Gymnasium's `AsyncVectorEnv` takes a process per environment, and loses a worker's traceback. It
also has to fork, which can deadlock beside JAX's threads, or else to run the user's script again.
"""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

from jaxrl.core.errors import ConfigError, one_line
from jaxrl.core.exits import STOP_SIGNALS
from jaxrl.envs.gymnasium.group import Arrays, Group

_SECONDS_TO_CLOSE = 2.0
# A scheduler signals every process of a job, and the parent needs its workers until it has saved.
# Unlike SIG_IGN, a handler is not passed on to an environment's own children.
_START = """
import signal, sys
for name in sys.argv[2].split():
    signal.signal(getattr(signal, name), lambda *_: None)
sys.path[:] = sys.argv[3:]
from jaxrl.envs.gymnasium.subprocesses import serve
serve(int(sys.argv[1]))
"""


def pickled(build: Callable[[], Any]) -> bytes:
    try:
        return cloudpickle.dumps(build)
    except Exception as error:
        raise ConfigError(
            f"env cannot be sent to a subprocess ({one_line(error)}); build what it uses inside "
            "the function, or set num_env_workers = 0"
        ) from error


class SubprocessGroup:
    """`count` environments, in the same order and with the same results as in one process."""

    def __init__(self, build: bytes, count: int, num_workers: int) -> None:
        self._shares = np.array_split(np.arange(count), min(num_workers, count))
        self._workers: list[tuple[subprocess.Popen[bytes], Connection]] = []
        arguments = [" ".join(STOP_SIGNALS), *map(str, sys.path)]
        try:
            for _ in self._shares:
                ours, theirs = multiprocessing.Pipe()
                with theirs:
                    # In a session of its own, a terminal's Ctrl-C reaches only this process.
                    process = subprocess.Popen(
                        [sys.executable, "-c", _START, str(theirs.fileno()), *arguments],
                        stdin=subprocess.DEVNULL,
                        pass_fds=[theirs.fileno()],
                        start_new_session=True,
                    )
                self._workers.append((process, ours))
            self._ask([("build", (build, len(share))) for share in self._shares])
        except BaseException:
            self.close()
            raise

    def move(self, options: Any, ranges: Any) -> None:
        self._ask([("move", (options, ranges))] * len(self._shares))

    def reset(self, seeds: list[int]) -> Arrays:
        return _join(self._ask([("reset", ([seeds[i] for i in x],)) for x in self._shares]))

    def step(
        self, actions: Arrays, restarts: np.ndarray, logged: Any = ()
    ) -> tuple[Arrays, np.ndarray]:
        requests = [("step", ([x[i] for x in actions], restarts[i], logged)) for i in self._shares]
        arrays, signals = zip(*self._ask(requests), strict=True)
        return _join(arrays), np.concatenate(signals)

    def close(self) -> None:
        """Another thread may be waiting for a step. It gets the error of a dead worker."""
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for _, pipe in self._workers:
            with contextlib.suppress(OSError):
                pipe.send(("close", None))
        for process, _ in self._workers:
            try:
                process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def _ask(self, requests: list[Any]) -> list[Any]:
        for (_, pipe), request in zip(self._workers, requests, strict=True):
            with contextlib.suppress(OSError):  # Reading its answer will report the cause.
                pipe.send(request)
        return [_answer(*worker) for worker in self._workers]


def _answer(process: "subprocess.Popen[bytes]", pipe: Connection) -> Any:
    try:
        # An environment's own children can hold the pipe open after the worker has died.
        while not pipe.poll(0.2):
            if process.poll() is not None:
                raise EOFError
        answer, failure = pipe.recv()
    except (EOFError, OSError):
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_CLOSE)
        raise ChildProcessError(
            f"an environment's subprocess died with exit code {process.returncode}; look for a "
            "crash or a lack of memory, or set num_env_workers = 0 to debug it here"
        ) from None
    if failure is None:
        return answer
    try:
        error = cloudpickle.loads(answer)
    except Exception:
        error = RuntimeError(failure.splitlines()[-1])
    error.add_note(f"\nIn an environment's subprocess:\n{failure}")
    raise error


def _join(parts: Any) -> Arrays:
    return [np.concatenate(same) for same in zip(*parts, strict=True)]


def serve(handle: int) -> None:
    """Answer requests until told to close, or until the parent is gone."""
    threading.Thread(target=_leave_with, args=(os.getppid(),), daemon=True).start()
    pipe, group = Connection(handle), None
    with contextlib.suppress(EOFError, OSError):
        while (request := pipe.recv())[0] != "close":
            command, arguments = request
            answer = failure = None
            try:
                if group is None:
                    group = Group(cloudpickle.loads(arguments[0]), arguments[1])
                else:
                    answer = getattr(group, command)(*arguments)
            except Exception as error:
                failure = traceback.format_exc()
                with contextlib.suppress(Exception):
                    answer = cloudpickle.dumps(error)
            pipe.send((answer, failure))
    if group is not None:
        group.close()


def _leave_with(parent: int) -> None:
    """A worker whose environment hangs would never see its pipe close."""
    while os.getppid() == parent:
        time.sleep(1)
    time.sleep(_SECONDS_TO_CLOSE)
    os._exit(1)
