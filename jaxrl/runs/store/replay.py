"""The replay buffer of a run's latest checkpoint, as one table for each of its pieces."""

import warnings
from pathlib import Path

from jaxrl.runs.store.arrays import Arrays
from jaxrl.runs.store.checkpoints import DamagedError, read_table, saved_steps, write_table
from jaxrl.runs.store.paths import names_in, remove_tree

BUFFER = "state.stored"
PIECES = "replay.pieces"  # in the checkpoint


def save(folder: Path, step: int, index: int, piece: Arrays) -> None:
    if index == 0:
        keep_only(folder, saved_steps(folder))  # A killed job may have left some for this step.
    write_table(folder, _path(folder, step, index), piece)


def load(folder: Path, step: int, index: int) -> Arrays:
    try:
        return read_table(_path(folder, step, index), f"{BUFFER}.size")
    except (DamagedError, OSError) as error:
        warnings.warn(f"{error}; going on with an empty replay buffer", stacklevel=2)
        return {}


def keep_only(folder: Path, steps: list[int]) -> None:
    for name in names_in(folder / "replay"):
        if name.partition("-")[0] not in map(str, steps):
            remove_tree(folder / "replay" / name)


def _path(folder: Path, step: int, index: int) -> Path:
    return folder / "replay" / (f"{step}-{index}" if index else str(step))
