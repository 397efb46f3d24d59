"""Gymnasium environments shared among subprocesses.

Gymnasium's `AsyncVectorEnv` takes a process per environment, and loses a worker's traceback. It
also has to fork, which can deadlock beside JAX's threads, or else to run the user's script again.
"""

import contextlib
import multiprocessing
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.vector import SyncVectorEnv

from jaxrl.core.errors import ConfigError, one_line

_SECONDS_TO_CLOSE = 2.0
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from jaxrl.envs.subprocesses import serve; serve(int(sys.argv[1]))"
)


def pickled(build: Callable[[], Any]) -> bytes:
    try:
        return cloudpickle.dumps(build)
    except Exception as error:
        raise ConfigError(
            f"env cannot be sent to a subprocess ({one_line(error)}); build what it uses inside "
            "the function, or set num_env_workers = 0"
        ) from error


class SubprocessVectorEnv:
    """`count` environments, in the same order and with the same results as in one process."""

    def __init__(self, build: bytes, count: int, num_workers: int) -> None:
        self._shares = np.array_split(np.arange(count), min(num_workers, count))
        self._workers: list[tuple[subprocess.Popen[bytes], Connection]] = []
        try:
            for _ in self._shares:
                ours, theirs = multiprocessing.Pipe()
                with theirs:
                    # In a session of its own, a terminal's Ctrl-C reaches only this process.
                    process = subprocess.Popen(
                        [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
                        stdin=subprocess.DEVNULL,
                        pass_fds=[theirs.fileno()],
                        start_new_session=True,
                    )
                self._workers.append((process, ours))
            self._ask([("build", (build, len(share))) for share in self._shares])
        except BaseException:
            self.close()
            raise

    def reset(self, seed: Any = None, options: Any = None) -> tuple[Any, None]:
        """From seeds, or else only where `options` has a "reset_mask"."""
        if options is None:
            requests: list[Any] = [("reset", [seed[i] for i in share]) for share in self._shares]
        else:
            requests = [("restart", options["reset_mask"][share]) for share in self._shares]
        return _join(self._ask(requests)), None

    def step(self, action: np.ndarray) -> tuple[Any, ...]:
        return *_join(self._ask([("step", action[share]) for share in self._shares])), None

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
            with contextlib.suppress(OSError):  # Waiting for its answer says why.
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


def _join(parts: list[Any]) -> Any:
    if isinstance(parts[0], dict):
        return {name: _join([part[name] for part in parts]) for name in parts[0]}
    if isinstance(parts[0], tuple):
        return tuple(_join(list(same)) for same in zip(*parts, strict=True))
    return np.concatenate(parts)


def serve(handle: int) -> None:
    """Answer requests until told to close, or until the parent is gone."""
    pipe, vector = Connection(handle), None
    latest: Any = None  # observations
    with contextlib.suppress(EOFError, OSError):
        while (request := pipe.recv())[0] != "close":
            command, argument = request
            answer: Any = None
            failure = None
            try:
                if vector is None:
                    vector = SyncVectorEnv([cloudpickle.loads(argument[0])] * argument[1], False)
                elif command == "reset":
                    answer = latest = vector.reset(seed=argument)[0]
                elif command == "restart":
                    mask = {"reset_mask": argument}
                    answer = vector.reset(options=mask)[0] if argument.any() else latest
                else:
                    answer = vector.step(argument)[:4]
                    latest = answer[0]
            except Exception as error:
                failure = traceback.format_exc()
                with contextlib.suppress(Exception):
                    answer = cloudpickle.dumps(error)
            pipe.send((answer, failure))
    if vector is not None:
        vector.close()
