"""All that a running job writes to its folder. Only the first host has a journal."""

import contextlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.config import RunConfig
from jaxrl.core.criteria import Criterion
from jaxrl.core.errors import DivergedError
from jaxrl.store import checkpoints
from jaxrl.store.arrays import Arrays, flatten
from jaxrl.store.folder import RunInfo
from jaxrl.store.logs import History, Logs, Row
from jaxrl.store.orbax_use import load_orbax
from jaxrl.store.resuming import claim, update_config


class Journal(contextlib.ExitStack):
    """`hold` the folder, `begin` from a step, and then `log` and `save`."""

    def __init__(
        self, folder: Path, config: RunConfig, keep: int, criterion: Criterion | None = None
    ) -> None:
        super().__init__()
        self.folder, self.config, self._keep, self._criterion = folder, config, keep, criterion
        self._saving: Future[Any] | None = None

    def hold(self, info: RunInfo) -> Arrays:
        """Claim the folder, and read its latest checkpoint, if any. A run in it is not changed."""
        self._lock = self.enter_context(claim(self.folder, self.config, info))
        self._writer = self.enter_context(ThreadPoolExecutor(1, "jaxrl-checkpoints"))
        found = checkpoints.load_latest(self.folder)
        latest = found[1] if found else {}
        self._kept = checkpoints.kept_for_good(self.folder, latest, self._keep, self._criterion)
        if found and getattr(self.config, "checkpoint_buffer", False):
            latest |= checkpoints.load_buffer(self.folder, found[0])
        return latest

    def begin(self, step: int, names: list[str], history: History) -> None:
        """Take the folder back to `step`."""
        update_config(self.folder, self.config)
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
        self.check(wait=True)
        self._logs.flush()
        self._saving = self._writer.submit(checkpoints.save, self.folder, step, arrays, self._keep)

    def check(self, *, wait: bool = False) -> None:
        """Raise what has gone wrong in the background."""
        self._lock.check()
        if self._saving is not None and (wait or self._saving.done()):
            self._saving.result()
