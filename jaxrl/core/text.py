"""Showing names and settings that come from a user's files as plain text."""

import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxrl.core.config.schedules import Schedule


def plain(value: Any) -> str:
    """On one line, with nothing that a terminal would act on."""
    is_text = isinstance(value, str | Schedule)
    text = str(value) if is_text else json.dumps(value, separators=(",", ":"), default=str)
    text = "inf" if text == "Infinity" else text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def assignments(settings: Mapping[str, Any]) -> list[str]:
    return [f"{plain(name)}={plain(value)}" for name, value in settings.items()]


def csv_cell(value: Any) -> str:
    """A spreadsheet would take text that starts like a formula for one."""
    text = plain(value)
    is_formula = isinstance(value, str) and text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula else text


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(csv_cell, x) for x in rows)
    return text.getvalue()


def columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def size(count: float) -> str:
    """A number of bytes."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count:.0f} B"
