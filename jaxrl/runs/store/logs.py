"""`metrics.csv`, `evaluations.csv` and TensorBoard events."""

import math
import struct
import time
import warnings
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from jaxrl.core.criteria import evaluation_names
from jaxrl.core.records import COUNTS, Row, to_columns
from jaxrl.core.text import csv_text
from jaxrl.runs.store.arrays import Arrays
from jaxrl.runs.store.paths import GrowingFile, write_whole


class History(NamedTuple):
    """All that a run has logged. Each checkpoint holds it."""

    rows: list[Row]
    evaluations: list[Row]

    @classmethod
    def of(cls, checkpoint: Arrays, names: list[str], log_info: Iterable[str]) -> "History":
        def read(table: str, names: list[str]) -> list[Row]:
            count = len(checkpoint.get(f"{table}.step", ()))
            absent = np.full(count, np.nan)  # for a metric that is newer than the checkpoint
            columns = {name: checkpoint.get(f"{table}.{name}", absent) for name in names}
            return [{name: x[i].item() for name, x in columns.items()} for i in range(count)]

        return cls(
            read("metrics", names), read("evaluations", ["step", *evaluation_names(log_info)])
        )

    @property
    def logged_until(self) -> int:
        """The step at which the open log interval began."""
        return int(self.rows[-1]["step"]) if self.rows else 0

    def to_arrays(self) -> Arrays:
        tables = {"metrics": self.rows, "evaluations": self.evaluations}
        return {f"{t}.{n}": x for t, rows in tables.items() for n, x in to_columns(rows).items()}


class Logs:
    """Opening rewinds the logs to `history` and `step`, so that a resumed run repeats no row.

    Events are written here and now. tensorboardX's own writer queues them for a thread, where a
    kill would lose them and a full disk would go unnoticed.
    """

    def __init__(
        self, folder: Path, names: list[str], history: History, step: int, log_info: Iterable[str]
    ) -> None:
        self._csv = _table(folder / "metrics.csv", names, history.rows, step)
        self._evaluations, self._evaluations_path = None, folder / "evaluations.csv"
        self._evaluated = ["step", *evaluation_names(log_info)]
        if history.evaluations or self._evaluations_path.exists():
            self._evaluations = _table(
                self._evaluations_path, self._evaluated, history.evaluations, step
            )
        rewind = _event(step=step + 1, session_log=SessionLog(status=SessionLog.START))
        self._events = GrowingFile(
            folder / f"events.out.tfevents.{time.time():.6f}",
            _event(file_version="brain.Event:2") + rewind,
        )

    def add(self, row: Row) -> None:
        table = self._csv
        if list(row) == self._evaluated:
            table = self._evaluations = self._evaluations or _table(
                self._evaluations_path, self._evaluated, [], 0
            )
        table.append(_line(row).encode())
        values = [
            Summary.Value(tag=name, simple_value=x)
            for name, x in row.items()
            if name != "step" and math.isfinite(x)
        ]
        self._events.append(_event(step=row["step"], summary=Summary(value=values)))

    def flush(self) -> None:
        for file in filter(None, (self._csv, self._evaluations, self._events)):
            file.flush()


def has_rows(path: Path) -> bool:
    return path.exists() and len(path.read_bytes().strip().splitlines()) > 1


def _table(path: Path, names: list[str], rows: list[Row], step: int) -> GrowingFile:
    """A file that has anything besides these rows is copied to `replaced/` first."""
    data = (csv_text([names]) + "".join(map(_line, rows))).encode()
    if has_rows(path) and not data.startswith(old := path.read_bytes()):
        copy = path.parent / "replaced" / f"{path.stem}-{zlib.crc32(old):08x}.csv"
        copy.parent.mkdir(exist_ok=True)
        write_whole(copy, old)
        if step == 0:
            warnings.warn(
                f"{path.parent} has logs but no checkpoint, so it starts again; they are in {copy}",
                stacklevel=2,
            )
    return GrowingFile(path, data)


def _line(row: Row) -> str:
    # str of a float32 is the shortest text that reads back as the same number.
    return ",".join(str(x if name in COUNTS else np.float32(x)) for name, x in row.items()) + "\n"


def _event(**fields: object) -> bytes:
    """A TFRecord: the length and then the data, each with its checksum."""
    data = Event(wall_time=time.time(), **fields).SerializeToString()
    parts = (struct.pack("<Q", len(data)), data)
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
