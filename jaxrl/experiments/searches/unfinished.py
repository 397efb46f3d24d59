"""The running trials of a search, as a checkpoint like a run's. Its number counts the saves."""

import dataclasses
import json
import warnings
import zipfile
from pathlib import Path

import jax
import numpy as np

from jaxrl.core import migration
from jaxrl.core.errors import one_line
from jaxrl.experiments.searches.trials import Trial
from jaxrl.runs.store import checkpoints
from jaxrl.runs.store.arrays import Arrays, flatten, unflatten
from jaxrl.runs.store.paths import remove_tree
from jaxrl.training.groups import Seated
from jaxrl.training.runners.base import RunState
from jaxrl.training.runners.devices import fetch


def save(folder: Path, trials: list[Trial]) -> None:
    """Their settings are in Optuna's record, unless a population has changed them."""
    groups = {id(x.state): x.state for trial in trials for x in trial.states}
    fetched = {key: jax.tree.map(fetch, state) for key, state in groups.items()}

    def own(run: Seated) -> RunState:
        return jax.tree.map(lambda x: x[run.seat], fetched[id(run.state)])

    arrays = flatten({str(trial.number): [*map(own, trial.states)] for trial in trials}, "states")
    text = json.dumps([vars(trial) | {"states": []} for trial in trials])
    arrays["trials"] = np.frombuffer(text.encode(), np.uint8)
    checkpoints.save(folder, max(checkpoints.saved_steps(folder), default=0) + 1, arrays, keep=1)
    (folder / migration.SEARCH_NPZ).unlink(missing_ok=True)


def load(folder: Path) -> tuple[dict[int, Trial], Arrays]:
    """By number and without their states, and the arrays for `with_states`."""
    checkpoints.remove_unfinished(folder)
    try:
        if saved := checkpoints.saved_steps(folder):
            arrays = checkpoints.read_table(folder / "checkpoints" / str(saved[-1]), "trials")
        else:
            with np.load(folder / migration.SEARCH_NPZ, allow_pickle=False) as stored:
                arrays = migration.search_arrays(dict(stored))
        return {x["number"]: Trial(**x) for x in json.loads(arrays["trials"].tobytes())}, arrays
    except FileNotFoundError:
        return {}, {}
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError, TypeError) as error:
        message = (
            f"the running trials of {folder} are damaged ({one_line(error)}); they start again"
        )
        warnings.warn(message, stacklevel=2)
        return {}, {}


def with_states(trial: Trial, arrays: Arrays, like: list[RunState], settings: dict) -> Trial:
    arrays = migration.arrays(arrays, "a search's checkpoint", lambda: settings)
    states = unflatten(arrays, like, f"states.{trial.number}")
    return dataclasses.replace(trial, states=[*map(Seated, states)])


def forget(folder: Path) -> None:
    (folder / migration.SEARCH_NPZ).unlink(missing_ok=True)
    remove_tree(folder / "checkpoints")
