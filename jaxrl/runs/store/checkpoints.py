"""A run's Orbax checkpoints, each a table of named arrays that one host writes and reads."""

import contextlib
import time
import warnings
import zlib
from pathlib import Path

import numpy as np

from jaxrl.core import migration
from jaxrl.core.criteria import Criterion, logged_score
from jaxrl.core.errors import ConfigError, one_line
from jaxrl.runs.store.arrays import Arrays
from jaxrl.runs.store.folder import read_fields, read_info
from jaxrl.runs.store.orbax_use import on_disk, open_checkpointer
from jaxrl.runs.store.paths import copy_tree, is_local, names_in, remove_tree, write_failed

_CHECKSUM, _KEEP, _KEPT, _RANK_BY = "checksum", "keep.count", "keep.steps", "keep.rank_by"
_COMMITTED = "commit_success.txt"  # In a bucket, this is written last and removed first.
_UNFINISHED = ".orbax-checkpoint-tmp"  # On a disk, a folder loses this suffix once it is whole.


class DamagedError(ConfigError):
    pass


def saved_steps(folder: Path) -> list[int]:
    root = folder / "checkpoints"
    steps = sorted(int(name) for name in names_in(root) if name.isdecimal())
    return [step for step in steps if is_local(root) or (root / str(step) / _COMMITTED).exists()]


def best_step(steps: list[int], arrays: Arrays) -> int:
    """The one of `steps` that scored highest, by the newest one's `arrays`.

    A training metric counts as its last value before each. That is the training return, if the
    job named no criterion and made no evaluations.
    """
    criterion = Criterion() if "evaluations.step" in arrays else Criterion("episode_return")
    if _RANK_BY in arrays:
        criterion = Criterion.of(arrays[_RANK_BY].tobytes().decode())
    table = "evaluations" if criterion.is_evaluated else "metrics"
    ends = arrays.get(f"{table}.step", np.empty(0))
    values = arrays.get(f"{table}.{criterion.metric}", np.full(len(ends), np.nan))

    def merit(step: int) -> float:
        own = ends == step if criterion.is_evaluated else ends <= step
        return criterion.merit(logged_score(ends[own], values[own], step, share=0))

    return max(reversed(steps), key=merit)


def kept_for_good(folder: Path, latest: Arrays, keep: int, criterion: Criterion | None) -> Arrays:
    """Entries for each new checkpoint, so that it keeps those that an earlier job meant to keep.

    `latest` is the checkpoint that the job starts from, which may lack these entries.
    """
    steps, kept = saved_steps(folder), latest.get(_KEPT, np.zeros(0, np.int64))
    if latest and keep < latest.get(_KEEP, keep + len(_surplus(steps, latest, keep))):
        kept = np.array(steps, np.int64)
    entries = {_KEEP: np.array(keep, np.int64), _KEPT: kept}
    if criterion is not None:
        return entries | {_RANK_BY: np.frombuffer(str(criterion).encode(), np.uint8)}
    return entries | ({_RANK_BY: latest[_RANK_BY]} if _RANK_BY in latest else {})


def _surplus(steps: list[int], arrays: Arrays, keep: int) -> set[int]:
    return set(steps[:-keep]) - {best_step(steps, arrays), *arrays.get(_KEPT, ())}


def save(folder: Path, step: int, arrays: Arrays, keep: int) -> None:
    """Write a checkpoint. Only then, remove all but the latest `keep` and the best."""
    path = folder / "checkpoints" / str(step)
    write_table(folder, path, arrays | {migration.VERSION: np.array(migration.FORMAT_VERSION)})
    for old in _surplus(saved_steps(folder), arrays, keep):
        _withdraw(path.with_name(str(old)))
    remove_unfinished(folder)


def write_table(folder: Path, path: Path, arrays: Arrays) -> None:
    # Orbax cannot store an empty array, and restoring one needs only its shape.
    table = {name: x for name, x in arrays.items() if x.size}
    try:
        with on_disk(path) as local, open_checkpointer() as checkpointer:
            checkpointer.save(local, table | {_CHECKSUM: _checksum(table)})
            if not is_local(path):
                copy_tree(local, path, without=_COMMITTED)
                (path / _COMMITTED).write_text("")
    except Exception as error:
        with contextlib.suppress(Exception):
            remove_unfinished(folder)
        is_full = "No space left" in str(error)
        raise write_failed(
            path, "No space left on device" if is_full else one_line(error)[:200]
        ) from error


def remove_unfinished(folder: Path) -> None:
    """Clear away what a killed job left. Only the job that holds the folder may."""
    whole = set(map(str, saved_steps(folder)))
    for name in set(names_in(folder / "checkpoints")) - whole:
        if name.isdecimal() or _UNFINISHED in name:
            remove_tree(folder / "checkpoints" / name)


def load(folder: Path, step: int) -> Arrays:
    stored = read_table(path := folder / "checkpoints" / str(step), "state.updates")
    return migration.arrays(stored, path, lambda: read_fields(folder, read_info(folder)).given)


def read_table(path: Path, needed: str) -> Arrays:
    with on_disk(path) as local:
        if not is_local(path):
            copy_tree(path, local)
        try:
            with open_checkpointer() as checkpointer:
                arrays = dict(checkpointer.restore(local))
            if _CHECKSUM in arrays and arrays.pop(_CHECKSUM) != _checksum(arrays):
                raise ValueError("its arrays have changed since it was written")
            if needed not in arrays:
                raise ValueError("it holds no training state")
        except Exception as error:
            raise DamagedError(
                f"checkpoint {path} cannot be read ({one_line(error)[:200]})"
            ) from error
    return arrays


def load_latest(folder: Path) -> tuple[int, Arrays] | None:
    """The step and arrays of the newest checkpoint that can be read."""
    damaged: list[DamagedError] = []
    for step in reversed(saved_steps(folder)):
        try:
            arrays = load(folder, step)
        except DamagedError as error:
            damaged.append(error)
            continue
        for skipped in damaged:
            warnings.warn(f"{skipped}; using the one at step {step} instead", stacklevel=2)
        return step, arrays
    if damaged:
        raise ConfigError(f"{damaged[0]}, and no earlier one can; restore it, or use a new folder")
    return None


def set_aside_after(folder: Path, step: int) -> None:
    """Keep the damaged checkpoints after `step` under other names, as the run needs theirs."""
    for later in saved_steps(folder):
        if later > step:
            path = folder / "checkpoints" / str(later)
            aside = path.with_name(f"{later}.damaged-{time.time_ns()}")
            if is_local(path):
                path.rename(aside)
            else:
                copy_tree(path, aside)
                _withdraw(path)


def _withdraw(path: Path) -> None:
    """Make a checkpoint unfinished in one step, so that a kill leaves no half of one."""
    if is_local(path):
        path.rename(path.with_name(path.name + _UNFINISHED))
    else:
        (path / _COMMITTED).unlink()


def _checksum(arrays: Arrays) -> np.ndarray:
    """Orbax does not notice every changed byte."""
    total = 0
    for name in sorted(arrays):
        total = zlib.crc32(
            np.ascontiguousarray(arrays[name]).ravel().view(np.uint8).data,
            zlib.crc32(name.encode(), total),
        )
    return np.array(total, np.uint32)
