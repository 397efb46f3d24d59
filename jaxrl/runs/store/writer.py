"""All that a running job writes to its folder. Only the first host writes."""

import contextlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.config.run import RunConfig
from jaxrl.core.criteria import Criterion
from jaxrl.core.errors import DivergedError
from jaxrl.core.records import Row
from jaxrl.runs.store import checkpoints, replay
from jaxrl.runs.store.arrays import Arrays, flatten
from jaxrl.runs.store.changes import note_change, values_at
from jaxrl.runs.store.folder import RunInfo
from jaxrl.runs.store.logs import History, Logs
from jaxrl.runs.store.orbax_use import load_orbax
from jaxrl.runs.store.resuming import claim, update_config


class RunWriter(contextlib.ExitStack):
    """`hold` the folder, `begin` from a step, and then `log` and `save`."""

    def __init__(
        self, folder: Path, config: RunConfig, keep: int, criterion: Criterion | None
    ) -> None:
        super().__init__()
        self.folder, self.config, self._keep, self._criterion = folder, config, keep, criterion
        self._saving: Future[Any] | None = None
        self.changed: dict[str, float] = {}  # by callbacks, up to the checkpoint
        self.num_pieces = 0  # of the replay buffer that the run starts from
        self._written: dict[int, int] = {}  # pieces, by step

    def hold(self, info: RunInfo) -> Arrays:
        """Claim the folder, and read its latest checkpoint, if any. A run in it is not changed."""
        self._lock = self.enter_context(claim(self.folder, self.config, info))
        self._writer = self.enter_context(ThreadPoolExecutor(1, "jaxrl-checkpoints"))
        found = checkpoints.load_latest(self.folder)
        latest = found[1] if found else {}
        self.changed = values_at(self.folder, found[0]) if found else {}
        self._kept = checkpoints.kept_for_good(self.folder, latest, self._keep, self._criterion)
        if found and getattr(self.config, "checkpoint_buffer", False):
            self._start = found[0]
            self.num_pieces = max(int(latest[replay.PIECES]), 1)
        return latest

    def read_piece(self, index: int) -> Arrays:
        """It is empty, with a warning, if it is damaged."""
        return replay.load(self.folder, self._start, index)

    def save_piece(self, step: int, index: int, piece: Arrays) -> None:
        """A buffer comes before its checkpoint. Training waits, since it writes over the buffer."""
        self.check(wait=True)
        replay.save(self.folder, step, index, piece)
        self._written = {step: index + 1}

    def begin(self, step: int, names: list[str], history: History) -> None:
        """Take the folder back to `step`."""
        update_config(self.folder, self.config)
        note_change(self.folder, step, {})
        checkpoints.set_aside_after(self.folder, step)
        checkpoints.remove_unfinished(self.folder)
        self._logs = Logs(self.folder, names, history, step, self.config.log_info)
        self.callback(self._logs.flush)

    def log(self, row: Row) -> None:
        self._lock.check()
        self._logs.add(row)
        if self._saving is None:  # Importing Orbax takes seconds, which can pass during training.
            self._saving = self._writer.submit(load_orbax)

    def save(self, step: int, state: Any, history: History) -> None:
        """Start writing a checkpoint, once the one before is written."""
        # A finite loss can have a non-finite gradient, which the next loss would show too late.
        for x in jax.tree.leaves(state.learner.params):
            if jnp.issubdtype(x.dtype, jnp.floating) and not np.isfinite(x).all():
                raise DivergedError(step)
        arrays = flatten(state, "state") | history.to_arrays() | self._kept
        arrays[replay.PIECES] = np.array(self._written.get(step, 0))
        self.check(wait=True)
        self._logs.flush()
        self._saving = self._writer.submit(self._write, step, arrays)

    def _write(self, step: int, arrays: Arrays) -> None:
        checkpoints.save(self.folder, step, arrays, self._keep)
        replay.keep_only(self.folder, [step])

    def check(self, *, wait: bool = False) -> None:
        """Raise what has gone wrong in the background."""
        self._lock.check()
        if self._saving is not None and (wait or self._saving.done()):
            self._saving.result()
