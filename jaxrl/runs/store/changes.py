"""`changes.json`, which lists the values that callbacks have set, each with its step."""

import json
from pathlib import Path
from typing import Any

from jaxrl.runs.store.folder import damaged, read_json
from jaxrl.runs.store.paths import write_whole

FORMAT_VERSION = 1
_NAME = "changes.json"


def changes_until(folder: Path, step: float) -> list[dict[str, Any]]:
    if not (path := folder / _NAME).exists():
        return []
    stored = read_json(path, FORMAT_VERSION)
    try:
        found = [(x["step"], {n: float(y) for n, y in x["set"].items()}) for x in stored["changes"]]
        return [{"step": at, "set": values} for at, values in found if at <= step]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise damaged(path, repr(error)) from None


def values_at(folder: Path, step: float) -> dict[str, float]:
    return {name: x for entry in changes_until(folder, step) for name, x in entry["set"].items()}


def note_change(folder: Path, step: int, values: dict[str, float]) -> None:
    """Any later ones are dropped, since the run has gone back to `step`."""
    if values or (folder / _NAME).exists():
        changes = changes_until(folder, step) + [{"step": step, "set": values}] * bool(values)
        stored = {"format_version": FORMAT_VERSION, "changes": changes}
        write_whole(folder / _NAME, f"{json.dumps(stored, indent=2)}\n".encode())
