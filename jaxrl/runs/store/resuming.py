"""Whether a job may use a run folder."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrl.core.config.files import CONFIG, RECORD
from jaxrl.core.config.loading import as_stored, differences
from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.settings import Role, with_role
from jaxrl.core.errors import ConfigError
from jaxrl.core.exits import say
from jaxrl.runs.store import checkpoints
from jaxrl.runs.store.folder import (
    RunInfo,
    hold,
    read_info,
    read_run,
    write_config,
    write_record,
    write_run,
)
from jaxrl.runs.store.locks import Lock
from jaxrl.runs.store.logs import has_rows
from jaxrl.runs.store.paths import as_folder, names_in


def has_progress(folder: Path) -> bool:
    """Whether anything has been trained there, if only by its logs or a damaged checkpoint."""
    return bool(names_in(folder / "checkpoints")) or has_rows(folder / "metrics.csv")


@contextlib.contextmanager
def claim(folder: Path, config: RunConfig, info: RunInfo) -> Iterator[Lock]:
    """Hold `folder` for one job. It must be this same run, or have trained nothing."""
    with hold(folder, RECORD, "run") as held:
        if has_progress(folder):
            _check_same_run(folder, config, info)
        else:
            write_run(folder, config, info)
        yield held


def refuse_edited(folder: Path, info: RunInfo) -> None:
    """For a run that has finished, whose results would pass for those of the new code."""
    if edited := _edited(read_info(folder), info):
        raise ConfigError(
            f"run_dir {folder} holds a finished run, and your {' and '.join(edited)} has changed "
            "since; choose a new folder, or raise total_steps to train on with the change"
        )


def note_edits(folder: Path, info: RunInfo) -> None:
    """For a run that goes on. It keeps its earlier fingerprints, to show that its code changed."""
    config, stored = read_run(folder)
    if edited := _edited(stored, info):
        both = {name: f"{stored.fingerprints[name]}+{info.fingerprints[name]}" for name in edited}
        write_config(folder, config)  # The migration may have renamed its algorithm.
        write_record(
            folder, config, dataclasses.replace(stored, fingerprints=stored.fingerprints | both)
        )
        say(f"{folder} goes on from its checkpoint with your changed {' and '.join(edited)}")


def _edited(stored: RunInfo, info: RunInfo) -> list[str]:
    latest = {name: x.rpartition("+")[2] for name, x in stored.fingerprints.items()}
    return [name for name, x in info.fingerprints.items() if latest.get(name, x) != x]


def update_config(folder: Path, config: RunConfig) -> None:
    if as_stored(read_run(folder)[0]) != as_stored(config):
        write_config(folder, config)


def _check_same_run(folder: Path, config: RunConfig, info: RunInfo) -> None:
    stored_config, stored_info = read_run(folder)
    old, new = _described(stored_config, stored_info), _described(config, info)
    if _has_same_start(folder, stored_info.init_from, info.init_from):
        old["init_from"] = info.init_from
    if info.init_from:
        old["what it takes"], new["what it takes"] = stored_info.init_with, info.init_with
    if changes := differences(old, new, with_role(type(config), Role.MAY_CHANGE)):
        raise ConfigError(
            f"run_dir {folder} holds a different run ({changes}); choose a new "
            f"folder, or go on with its stored settings by `jaxrl train {folder}`, which in Python "
            "is fit(run_dir, run_dir)"
        )
    is_shorter = config.num_updates < stored_config.num_updates
    if is_shorter or config.total_steps < stored_config.total_steps:
        _check_not_past(folder, config, stored_config)


def _check_not_past(folder: Path, config: RunConfig, stored: RunConfig) -> None:
    if found := checkpoints.load_latest(folder):
        step, updates = found[0], int(found[1]["state.updates"])
        name, done = "total_steps", step
        if config.total_steps >= min(step, stored.total_steps):
            name, done = "total_episodes", updates * config.num_envs
            if config.num_updates >= updates:
                return
        raise ConfigError(
            f"{name} was {getattr(stored, name)} and is now {getattr(config, name)}, but run_dir "
            f"{folder} has done {done} already; make it at least that, or choose a new folder"
        )


def _has_same_start(folder: Path, old: str | None, new: str | None) -> bool:
    """Either run may have been moved or copied since, and a checkpoint needs neither."""
    if old is None or new is None:
        return old == new or (new is None and bool(checkpoints.saved_steps(folder)))
    # A folder from someone else must not make this machine ask a bucket for anything.
    if old == new or "://" in old or new.startswith("policy:"):
        return old == new
    paths = [as_folder(x) / CONFIG for x in (old, new)]
    return not all(x.exists() for x in paths) or len({x.read_bytes() for x in paths}) == 1


def _described(config: RunConfig, info: RunInfo) -> dict[str, Any]:
    return as_stored(config) | {
        "the env's spaces": info.spec,
        "the list of your own objects": info.own,
        "init_from": info.init_from,
    }
