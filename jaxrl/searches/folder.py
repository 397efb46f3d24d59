"""A search's folder: what the search is, Optuna's record of it, and its unfinished trials."""

import contextlib
import dataclasses
import json
import os
import tomllib
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.core import migration
from jaxrl.core.config_text import load_config, to_toml
from jaxrl.core.errors import ConfigError, one_line
from jaxrl.searches.trials import Scoring, Trainer, Trial
from jaxrl.store.arrays import flatten, unflatten
from jaxrl.store.folder import read_json
from jaxrl.store.paths import write_whole

FORMAT_VERSION = 1
MARKER, BASE, _JOURNAL, _UNFINISHED = "search.json", "base.toml", "optuna.log", "unfinished.npz"


def claim(folder: Path, scoring: Scoring, about: dict[str, Any]) -> None:
    """Write down what the search is, or check that it is the one that the folder has."""
    about = json.loads(json.dumps({"format_version": FORMAT_VERSION} | about))
    if not (folder / _JOURNAL).exists():
        write_whole(folder / MARKER, f"{json.dumps(about, indent=2)}\n".encode())
        write_whole(folder / BASE, to_toml(scoring.config).encode())
    configs = (load_config(folder / BASE), scoring.config)
    old, new = (tomllib.loads(to_toml(config)) for config in configs)
    old, new = old | read_json(folder / MARKER, FORMAT_VERSION), new | about
    for name in (x for x in new if old.get(x, new[x] if x in about else None) != new[x]):
        raise ConfigError(
            f"run_dir {folder} holds a different search ({name} was {old.get(name)!r} and is now "
            f"{new[name]!r}); choose a new folder, or resume with {folder / BASE} as the config "
            "and the same options"
        )


@contextlib.contextmanager
def reading_journal(folder: Path) -> Iterator[None]:
    """Optuna replays its journal without checking it, so damage can raise any error."""
    try:
        yield
    except (ConfigError, OSError):
        raise
    except Exception as error:
        raise ConfigError(
            f"{folder / _JOURNAL} is damaged ({one_line(error)}); restore it, or use a new folder"
        ) from None


def open_storage(optuna: Any, folder: Path) -> Any:
    """The folder is locked already, and a lock of Optuna's own would outlive a killed search."""

    class Unlocked:
        acquire = release = staticmethod(lambda: True)

    path = folder / _JOURNAL
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        *lines, cut = file.read().split(b"\n")
        for number, line in enumerate(lines, 1):  # Optuna would pass over a damaged last one.
            try:
                json.loads(line)["op_code"]
            except (ValueError, KeyError, TypeError):
                raise ConfigError(
                    f"{path} is damaged at line {number}; restore it, or delete that line and all "
                    "after it to go on from the trials before"
                ) from None
        file.truncate(file.tell() - len(cut))  # A kill may have cut the last line short.
    backend = optuna.storages.journal.JournalFileBackend(str(path), Unlocked())
    return optuna.storages.JournalStorage(backend)


def save_unfinished(folder: Path, trials: list[Trial]) -> None:
    """Their settings are in Optuna's record, unless a population has changed them."""
    arrays = flatten({str(trial.number): trial.states for trial in trials}, "states")
    arrays[migration.VERSION] = np.array(migration.FORMAT_VERSION)
    fields: list[dict[str, Any]] = [vars(trial) | {"states": []} for trial in trials]
    with (partial := folder / f"{_UNFINISHED}.tmp").open("wb") as file:  # It may be very large.
        np.savez(file, allow_pickle=False, trials=json.dumps(fields), **arrays)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(folder / _UNFINISHED)


def load_unfinished(folder: Path) -> tuple[dict[int, Trial], dict[str, np.ndarray]]:
    """By number and without their states, and the arrays for `with_states`."""
    try:
        with np.load(folder / _UNFINISHED, allow_pickle=False) as stored:
            arrays = dict(stored)
        return {x["number"]: Trial(**x) for x in json.loads(arrays["trials"].item())}, arrays
    except FileNotFoundError:
        return {}, {}
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError, TypeError) as error:
        message = f"{folder / _UNFINISHED} is damaged ({one_line(error)}); those trials start again"
        warnings.warn(message, stacklevel=2)
        return {}, {}


def with_states(trial: Trial, arrays: Any, scoring: Scoring, trainer: Trainer) -> Trial:
    configs = scoring.configs(trial.settings)
    like = [trainer.program(config).like for config in configs]
    arrays = migration.arrays(arrays, _UNFINISHED, lambda: vars(configs[0]))
    return dataclasses.replace(trial, states=unflatten(arrays, like, f"states.{trial.number}"))


def forget_unfinished(folder: Path) -> None:
    (folder / _UNFINISHED).unlink(missing_ok=True)
