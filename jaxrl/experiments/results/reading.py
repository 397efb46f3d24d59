"""Reading learning curves from run folders, live ones too."""

import dataclasses
import json
import math
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.core.config.loading import config_class
from jaxrl.core.config.parts import ActorCriticConfig
from jaxrl.core.criteria import RETURN, Criterion
from jaxrl.core.errors import ConfigError
from jaxrl.core.registry import ALGORITHMS
from jaxrl.core.text import plain
from jaxrl.experiments.results.labels import labelled
from jaxrl.experiments.results.metric_files import read_table
from jaxrl.experiments.results.stored import StoredRun
from jaxrl.runs.store.folder import read_fields, read_info
from jaxrl.runs.store.outcomes import Outcome, read_ending
from jaxrl.runs.store.paths import as_folder, names_in
from jaxrl.runs.store.spaces import spec_to_json

_DEEPEST = 3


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
    return labelled(found)


def _run_folders(folder: Path, depth: int) -> list[Path]:
    if not folder.is_dir():
        return []
    if (folder / "run.json").exists():
        return [folder]
    names = sorted(names_in(folder)) if depth else []
    return [run for name in names for run in _run_folders(folder / name, depth - 1)]


def _read(folder: Path, label: str) -> StoredRun | None:
    curves = read_table(folder / "evaluations.csv") | read_table(folder / "metrics.csv")
    if not curves and not read_ending(folder):
        return None
    info = read_info(folder)
    fields = read_fields(folder, info)
    is_built_in = fields.algorithm in ALGORITHMS.built_in
    cls = config_class(fields.algorithm) if is_built_in else ActorCriticConfig
    settings = dataclasses.asdict(cls()) | {"algorithm": fields.algorithm} | fields.for_class(cls)
    del settings["_inherited"]
    for table in ("env_options", "test_env_options", "network_options"):
        settings |= {f"{table}.{name}": x for name, x in settings.pop(table, {}).items()}
    settings |= {"init_from": info.init_from} if info.init_from else {}
    settings |= {"init_with": info.init_with} if info.init_with else {}
    ending = _ending(folder, fields.given)
    (score, diverged_at), asked = ending or (Outcome(), {})
    if not curves and diverged_at is None:
        return None
    run = StoredRun(folder, plain(settings["env"]), settings, curves, diverged_at, label)
    run.own = {name: plain(info.fingerprints.get(name, "")) for name in info.own}
    run.spaces = json.dumps(spec_to_json(info.spec))
    run.is_finished = ending is not None or _has_reached_its_end(run)
    if curves and math.isfinite(score) and "score" not in curves:
        curves["score"] = (np.array([run.length]), np.array([score]))
        # `eval --save` leaves out the episodes if it has played some other way.
        if "eval_episodes" in asked:
            run.ranked_by = Criterion.of(asked.get("rank_by", RETURN)).metric
    return run


def _ending(folder: Path, settings: dict[str, Any]) -> tuple[Outcome, dict[str, Any]] | None:
    """Unless the run has been given another length since."""
    ending = read_ending(folder)
    return ending if ending and all(settings.get(n, x) == x for n, x in ending[1].items()) else None


def _has_reached_its_end(run: StoredRun) -> bool:
    """From its logs alone, as the code of its algorithm may not be here."""
    settings = run.settings
    episodes, running = (run.curve(x)[1] for x in ("episodes", "running_return"))
    if len(running) and running[-1] + 1e-4 * (1 + abs(running[-1])) >= settings["stop_at_return"]:
        return True
    if "total_episodes" in settings:
        is_played = 0 < settings["total_episodes"] <= sum(episodes)
        return is_played or run.length >= settings["total_steps"]
    return run.length > settings["total_steps"] - settings["num_envs"] * settings["rollout_length"]
