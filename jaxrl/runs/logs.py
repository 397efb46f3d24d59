"""`metrics.csv` and TensorBoard events."""

import math
from pathlib import Path

import numpy as np
from tensorboardX import SummaryWriter

from jaxrl.runners.summary import Summary
from jaxrl.runs.checkpoints import Arrays
from jaxrl.runs.folder import write_whole

Row = dict[str, int | float]

_COUNTS = ("step", "episodes")


def row_of(step: int, summary: Summary) -> Row:
    """One log interval, from a summary that is already on the host."""
    means = {name: float(x) for name, x in summary.report(np).unpack().items()}
    return {"step": step, "episodes": int(summary.episodes), **means}


def to_columns(rows: list[Row]) -> Arrays:
    return {
        name: np.array([row[name] for row in rows], np.int64 if name in _COUNTS else np.float32)
        for name in (rows[0] if rows else ())
    }


def to_rows(columns: Arrays, names: list[str]) -> list[Row]:
    count = len(columns.get("step", ()))
    return [{name: columns[name][i].item() for name in names} for i in range(count)]


class Logs:
    """Opening rewinds both logs to `rows`, so that a resumed run repeats no row."""

    def __init__(self, folder: Path, names: list[str], rows: list[Row], step: int) -> None:
        self.rows = rows
        self._csv = folder / "metrics.csv"
        write_whole(self._csv, ",".join(names) + "\n" + "".join(map(_line, rows)))
        self._events = SummaryWriter(str(folder.resolve()), purge_step=step + 1, flush_secs=5)

    def add(self, row: Row) -> None:
        self.rows.append(row)
        with self._csv.open("a", encoding="utf-8", newline="") as file:
            file.write(_line(row))
        for name, value in row.items():
            if name != "step" and math.isfinite(value):
                self._events.add_scalar(name, value, row["step"])

    def close(self) -> None:
        self._events.close()


def _line(row: Row) -> str:
    # str of a float32 is the shortest text that reads back as the same number.
    return ",".join(str(x if name in _COUNTS else np.float32(x)) for name, x in row.items()) + "\n"
