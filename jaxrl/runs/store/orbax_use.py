"""Using Orbax from one host, under any path, and without its tracebacks."""

import contextlib
import gc
import importlib
import logging
import re
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxrl.runs.store.paths import is_local

_SECONDS_FOR_LATE_ERRORS = 0.5
_ONE_AT_A_TIME = threading.Lock()  # so that hooks are put back in order


def load_orbax() -> Any:
    """It is slow to import, and errors should be quick."""
    return importlib.import_module("orbax.checkpoint")


@contextlib.contextmanager
def open_checkpointer() -> Iterator[Any]:
    ocp, host = load_orbax(), jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    with _without_echoes(), ocp.Checkpointer(handler, multiprocessing_options=alone) as opened:
        yield opened


@contextlib.contextmanager
def _without_echoes() -> Iterator[None]:
    """When one array fails, Orbax logs that error, and has another for each array still under way.

    Some come after it has returned, and reach only these hooks. jaxrl reports the cause itself.
    """

    def unless_late(raised: Any) -> None:
        if raised.object is not None or str(raised.exc_value) != "Event loop is closed":
            hook(raised)

    def is_news(record: logging.LogRecord) -> bool:
        return not (record.exc_info and "orbax" in record.pathname + str(record.msg))

    with _ONE_AT_A_TIME, contextlib.ExitStack() as stack:
        stack.callback(setattr, sys, "unraisablehook", hook := sys.unraisablehook)
        sys.unraisablehook = unless_late
        for logger in map(logging.getLogger, ("absl", "asyncio")):
            logger.addFilter(is_news)
            stack.callback(logger.removeFilter, is_news)
        try:
            yield
        except Exception as error:
            time.sleep(_SECONDS_FOR_LATE_ERRORS)
            traceback.clear_frames(error.__traceback__)  # which hold the abandoned writes
            gc.collect()
            raise


@contextlib.contextmanager
def on_disk(path: Path) -> Iterator[Path]:
    """Where Orbax works: at `path`, or else in a temporary folder.

    It reads a path as a pattern and as a URL, so it reaches any but a plain one through a link.
    """
    if is_local(path) and re.fullmatch(r"[\w/.,=+-]+", str(whole := path.resolve()), re.ASCII):
        yield whole
        return
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary).resolve() / "checkpoints"
        if is_local(path):
            path.parent.mkdir(exist_ok=True)
            root.symlink_to(path.parent.resolve(), target_is_directory=True)
        yield root / path.name
