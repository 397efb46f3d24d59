"""`metrics.csv` and TensorBoard events."""

import math
import struct
import time
from pathlib import Path

import numpy as np
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from jaxrl.runs.storage import GrowingFile
from jaxrl.runs.tables import Arrays

Row = dict[str, int | float]

COUNTS = ("step", "episodes", "test/episodes")


def to_columns(rows: list[Row]) -> Arrays:
    return {
        name: np.array([row[name] for row in rows], np.int64 if name in COUNTS else np.float32)
        for name in (rows[0] if rows else ())
    }


def to_rows(columns: Arrays, names: list[str]) -> list[Row]:
    count = len(columns.get("step", ()))
    return [{name: columns[name][i].item() for name in names} for i in range(count)]


class Logs:
    """Opening rewinds both logs to `rows` and `step`, so that a resumed run repeats no row.

    Events are written here and now. tensorboardX's own writer queues them for a thread, where a
    kill would lose them and a full disk would go unnoticed.
    """

    def __init__(self, folder: Path, names: list[str], rows: list[Row], step: int) -> None:
        text = ",".join(names) + "\n" + "".join(map(_line, rows))
        self._csv = GrowingFile(folder / "metrics.csv", text.encode())
        rewind = _event(step=step + 1, session_log=SessionLog(status=SessionLog.START))
        self._events = GrowingFile(
            folder / f"events.out.tfevents.{time.time():.6f}",
            _event(file_version="brain.Event:2") + rewind,
        )

    def add(self, row: Row) -> None:
        self._csv.append(_line(row).encode())
        values = [
            Summary.Value(tag=name, simple_value=x)
            for name, x in row.items()
            if name != "step" and math.isfinite(x)
        ]
        self._events.append(_event(step=row["step"], summary=Summary(value=values)))

    def flush(self) -> None:
        self._csv.flush()
        self._events.flush()


def _line(row: Row) -> str:
    # str of a float32 is the shortest text that reads back as the same number.
    return ",".join(str(x if name in COUNTS else np.float32(x)) for name, x in row.items()) + "\n"


def _event(**fields: object) -> bytes:
    """A TFRecord: the length and then the data, each with its checksum."""
    data = Event(wall_time=time.time(), **fields).SerializeToString()
    parts = (struct.pack("<Q", len(data)), data)
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
