"""Reading learning curves from run folders, live ones too, and naming what differs among them."""

import csv
import dataclasses
import os
import warnings
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.core.config import BaseConfig
from jaxrl.core.config_files import parse_toml
from jaxrl.core.errors import ConfigError
from jaxrl.core.text import assignments, plain
from jaxrl.runs.folder import read_record
from jaxrl.runs.storage import as_folder, names_in

_NO_DIFFERENCE = {"seed", "num_logs", "num_devices", "num_env_workers", "format_version"}
_DEEPEST = 3

Curve = tuple[np.ndarray, np.ndarray]  # steps and values


@dataclasses.dataclass
class Run:
    env: str
    settings: dict[str, Any]
    curves: dict[str, Curve]
    label: str = ""


def read_runs(runs: Any) -> list[Run]:
    """From a folder, a list of them, or a dict of either by label. A folder may hold many runs."""
    found = []
    for label, given in runs.items() if isinstance(runs, Mapping) else [("", runs)]:
        folders: dict[Path, None] = {}
        for path in [given] if isinstance(given, str | os.PathLike) else given:
            if not (inside := _run_folders(as_folder(path, "runs"), _DEEPEST)):
                raise ConfigError(f"runs has {str(path)!r}, which holds no run; check the path")
            folders |= dict.fromkeys(folder.resolve() for folder in inside)
        for folder in folders:
            if run := _read(folder, plain(label)):
                found.append(run)
            else:
                warnings.warn(f"{plain(str(folder))} has logged nothing yet", stacklevel=3)
    if not found:
        raise ConfigError("runs have logged nothing yet; wait for a first row")
    _label(found)
    return found


def _run_folders(folder: Path, depth: int) -> list[Path]:
    if not folder.is_dir():
        return []
    if (folder / "run.json").exists():
        return [folder]
    names = sorted(names_in(folder)) if depth else []
    return [run for name in names for run in _run_folders(folder / name, depth - 1)]


def _read(folder: Path, label: str) -> Run | None:
    curves = _read_table(folder / "evaluations.csv") | _read_table(folder / "metrics.csv")
    if not curves:
        return None
    stored = parse_toml((folder / "config.toml").read_bytes(), folder / "config.toml")
    settings = dataclasses.asdict(BaseConfig()) | stored  # An older run lacks newer settings.
    for table in ("env_options", "test_env_options"):
        settings |= {f"{table}.{name}": x for name, x in settings.pop(table).items()}
    env = "your env" if "env" in read_record(folder).own else plain(settings["env"])
    return Run(env, settings, curves, label)


def _read_table(path: Path) -> dict[str, Curve]:
    text = path.read_bytes().decode("utf-8-sig", "replace") if path.exists() else ""
    # Whatever follows the last line break is still being written.
    header, *lines = list(csv.reader(text.rpartition("\n")[0].splitlines())) or [[]]
    rows = []
    for number, line in enumerate(lines, 2):
        try:
            if line:
                rows.append([float(x or "nan") for x, _ in zip(line, header, strict=True)])
        except ValueError:
            raise ConfigError(
                f"{path}, line {number}, is not a number for each column; resume the run, which "
                "writes the file again"
            ) from None
    if not rows:
        return {}
    steps, *values = np.array(rows).T
    return {
        name: (steps[np.isfinite(x)], x[np.isfinite(x)])
        for name, x in zip(header[1:], values, strict=True)
    }


def _label(runs: list[Run]) -> None:
    """By algorithm, and by the settings that differ among its runs on any one environment."""
    unnamed, peers = [run for run in runs if not run.label], defaultdict(list)
    differing: dict[Any, set[str]] = defaultdict(set)
    for run in unnamed:
        peers[run.settings.get("algorithm"), run.env].append(run.settings)
    for (algorithm, _), group in peers.items():
        names = set().union(*group) - _NO_DIFFERENCE
        differing[algorithm].update(
            name for name in names if len({plain(x.get(name)) for x in group}) > 1
        )
    for run in unnamed:
        algorithm = run.settings.get("algorithm")
        shown = {n: run.settings.get(n, "default") for n in sorted(differing[algorithm])}
        run.label = " ".join([plain(algorithm), *assignments(shown)])
