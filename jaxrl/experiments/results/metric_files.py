"""Reading a run's `metrics.csv`, also after pandas or a spreadsheet has saved it again."""

import csv
import math
import re
from pathlib import Path

import numpy as np

from jaxrl.core.errors import ConfigError

Curve = tuple[np.ndarray, np.ndarray]  # steps and values

_HEADER = re.compile(r'(?im)^(?=.*[,;\t|])(.*[,;\t|])?[ "]*step[ "]*([,;\t|].*|\r?)$')
_MISSING = {"", "na", "n/a", "#n/a", "#num!", "null", "none"}
_REWRITE = "or run its training command again, which writes the file anew"


def read_table(path: Path) -> dict[str, Curve]:
    """By `column_name`. A column with no name, or no number, is left out."""
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else ""
    if not text.strip():
        return {}
    if not (header := _HEADER.search(text)):
        raise ConfigError(
            f"{path} has no column named step; save it as UTF-8 with its header, and with commas, "
            f"semicolons or tabs as the separator, {_REWRITE}"
        )
    lines = text[header.start() :].splitlines(True)
    separator = csv.Sniffer().sniff(header[0], ",;\t|").delimiter
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    names = [column_name(name.removeprefix("'")) for name in next(reader)]
    skipped, cells = text.count("\n", 0, header.start()), {}
    for row in reader:
        is_unfinished = reader.line_num == len(lines) and not text.endswith("\n")
        if not "".join(row).strip() or (is_unfinished and len(row) < len(names)):
            continue
        if len(row) < len(names) - names.count("") or "".join(row[len(names) :]).strip():
            raise _bad(path, skipped + reader.line_num, f"has {len(row)} of {len(names)} columns")
        cells[skipped + reader.line_num] = dict(zip(names, row, strict=False))

    # Spreadsheets in many countries write a decimal comma, and then no number has a point.
    has_points = any(re.search(r"\d\.\d", x) for row in cells.values() for x in row.values())
    point = "." if has_points else ","
    steps = np.array([_step(path, line, row.get("step", ""), point) for line, row in cells.items()])
    if len(set(steps)) < len(steps):
        raise ConfigError(f"{path} has a step twice; keep one row for each, {_REWRITE}")
    curves, order = {}, np.argsort(steps)
    for name in (x for x in names if x and x != "step" and not x.startswith("unnamed:")):
        column = {line: _number(row.get(name, ""), point) for line, row in cells.items()}
        bad = [line for line, x in column.items() if x is None]
        values = np.array(list(column.values()), float)[order]
        if bad and np.isfinite(values).any():
            raise _bad(path, bad[0], f"has {cells[bad[0]][name]!r} as its {name}")
        if cells and not bad:
            curves[name] = (steps[order][np.isfinite(values)], values[np.isfinite(values)])
    return curves


def column_name(name: str) -> str:
    return "_".join(name.lower().split())


def _number(cell: str, point: str) -> float | None:
    try:
        return math.nan if cell.strip().lower() in _MISSING else float(cell.replace(point, "."))
    except ValueError:
        return None


def _step(path: Path, line: int, cell: str, point: str) -> float:
    step = _number(cell, point)
    if step is None or not step.is_integer() or re.fullmatch(r"\d{1,3}[.,]000", cell.strip()):
        raise _bad(path, line, f"has {cell!r} as its step")
    return step


def _bad(path: Path, line: int, cause: str) -> ConfigError:
    return ConfigError(
        f"{path}, line {line}, is not a number for each column (it {cause}); write plain "
        f"numbers, with no thousands separator, {_REWRITE}"
    )
