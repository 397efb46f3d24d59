"""Using Orbax from one host, under any path, and without its tracebacks."""

import contextlib
import functools
import importlib
import logging
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxrl.store.paths import is_local


@functools.cache
def load_orbax() -> Any:
    """It is slow to import, and errors should be quick.

    When one array fails, it logs that error, and raises another for each array still under way,
    some of them after it has returned, which asyncio logs too. jaxrl reports the cause itself.
    """
    ocp, hook = importlib.import_module("orbax.checkpoint"), sys.unraisablehook

    def unless_late(raised: Any) -> None:
        if raised.object is not None or str(raised.exc_value) != "Event loop is closed":
            hook(raised)

    def is_news(record: logging.LogRecord) -> bool:
        return not (record.exc_info and "orbax" in record.pathname + str(record.msg))

    sys.unraisablehook = unless_late
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(is_news)
    return ocp


def open_checkpointer() -> Any:
    ocp, host = load_orbax(), jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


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
