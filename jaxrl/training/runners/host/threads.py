"""A thread that takes calls in turn, and that nothing has to wait for if one hangs."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_SECONDS_TO_CLOSE = 3.0


class CallThread:
    """Python joins the threads of a `ThreadPoolExecutor` at exit, however long that takes."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((future, function, arguments))
        return future

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join(_SECONDS_TO_CLOSE)

    def _work(self) -> None:
        while _answer(self._calls.get()):
            pass


def _answer(call: Any) -> bool:
    """In a function of its own, so that no rollout is held while the thread waits."""
    if call is not None:
        future, function, arguments = call
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)
    return call is not None
