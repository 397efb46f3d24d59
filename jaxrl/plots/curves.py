"""Reading learning curves from run folders, live ones too, and naming what differs among them."""

import dataclasses
import math
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.core.config_parts import ActorCriticConfig
from jaxrl.core.config_text import config_class
from jaxrl.core.errors import ConfigError
from jaxrl.core.registry import ALGORITHMS
from jaxrl.core.text import assignments, plain
from jaxrl.plots.tables import Curve, read_table
from jaxrl.store.folder import read_fields, read_info
from jaxrl.store.outcomes import Outcome, read_outcome
from jaxrl.store.paths import as_folder, names_in

_NO_DIFFERENCE = {"seed", "num_logs", "num_devices", "num_env_workers", "format_version"}
_NO_DIFFERENCE |= {"num_actor_devices", "num_actor_threads", "log_info"}
_DEEPEST = 3


@dataclasses.dataclass
class StoredRun:
    """What a run folder has logged. `curves` has each metric's steps and finite values."""

    run_dir: Path
    env: str
    settings: dict[str, Any] = dataclasses.field(repr=False)
    curves: dict[str, Curve] = dataclasses.field(repr=False)
    diverged_at: int | None = None  # known for the members of a sweep
    label: str = ""
    varied: dict[str, Any] = dataclasses.field(default_factory=dict)  # among its algorithm's runs
    group: str = ""  # the label that it was given, or else its algorithm


def read_runs(runs: Any) -> list[StoredRun]:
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


def _read(folder: Path, label: str) -> StoredRun | None:
    curves = read_table(folder / "evaluations.csv") | read_table(folder / "metrics.csv")
    score, diverged_at = read_outcome(folder) or Outcome()
    if not curves and diverged_at is None:
        return None
    if curves and math.isfinite(score):
        end = max(steps.max(initial=0) for steps, _ in curves.values())
        curves.setdefault("score", (np.array([end]), np.array([score])))
    info = read_info(folder)
    fields = read_fields(folder, info)
    is_built_in = info.built_in or fields.algorithm in ALGORITHMS.reserved
    cls = config_class(fields.algorithm, built_in=True) if is_built_in else ActorCriticConfig
    # An older run lacks newer settings.
    settings = dataclasses.asdict(cls()) | {"algorithm": fields.algorithm} | fields.for_class(cls)
    for table in ("env_options", "test_env_options", "network_options"):
        settings |= {f"{table}.{name}": x for name, x in settings.pop(table, {}).items()}
    settings |= {name: "own" for name in info.own if name != "env"}
    if info.init_from:
        settings["init_from"] = _without_seed(info.init_from)
    env = "your env" if "env" in info.own else plain(settings["env"])
    return StoredRun(folder, env, settings, curves, diverged_at, label)


def _without_seed(source: str) -> str:
    """Runs that each start from another seed of one sweep are seeds of one curve."""
    return re.sub(r",?seed=\d+$", "", source).rstrip("/")


def _label(runs: list[StoredRun]) -> None:
    """By algorithm, and by the settings that differ among its runs on any one environment."""
    peers = defaultdict(list)
    differing: dict[Any, set[str]] = defaultdict(set)
    for run in runs:
        run.group = run.label or plain(run.settings.get("algorithm"))
        peers[run.group, run.env].append(run.settings)
    for (owner, _), group in peers.items():
        stored = set().union(*group) - _NO_DIFFERENCE
        differing[owner].update(
            name for name in stored if len({plain(x.get(name)) for x in group}) > 1
        )
    sources = [x for run in runs if (x := run.settings.get("init_from"))]
    names = {x: os.path.basename(x) for x in sources}
    names = names if len(set(names.values())) == len(names) else {x: x for x in sources}
    for run in runs:
        run.varied = {n: run.settings.get(n, "default") for n in sorted(differing[run.group])}
        if "init_from" in run.varied:
            run.varied["init_from"] = names.get(run.settings.get("init_from"), "none")
        run.label = run.label or " ".join([run.group, *assignments(run.varied)])
