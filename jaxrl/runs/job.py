"""One job's share of a run: advancing in chunks, and between them logging, saving or stopping."""

import math
import time
from typing import NamedTuple

import jax
import numpy as np

from jaxrl.core.errors import DivergedError
from jaxrl.core.settings import checked
from jaxrl.runners.base import Runner, RunState, report
from jaxrl.runners.summary import log_ends
from jaxrl.runs.hosts import Hosts
from jaxrl.runs.journal import Journal
from jaxrl.runs.logs import COUNTS, Row, to_rows
from jaxrl.runs.progress import Progress
from jaxrl.runs.signals import StopRequest
from jaxrl.runs.tables import Arrays

CHUNK_SECONDS = 0.5


class Cadence(NamedTuple):
    """How often to checkpoint."""

    steps: int | None
    minutes: float

    @classmethod
    def of(cls, steps: int | None, minutes: float) -> "Cadence":
        if steps is not None:
            steps = checked("checkpoint_every_steps", steps, int, at_least=1)
        name = "checkpoint_every_minutes"
        return cls(steps, checked(name, minutes, float, above=0, inf_is_off=True))


class Job:
    """Every host runs one, and they agree on each decision that depends on a clock or a signal."""

    def __init__(
        self,
        runner: Runner,
        state: RunState,
        checkpoint: Arrays,
        hosts: Hosts,
        journal: Journal,
        cadence: Cadence,
    ) -> None:
        self.runner, self.state, self.hosts, self.journal = runner, state, hosts, journal
        self.cadence, self.per_update = cadence, runner.config.steps_per_update
        self.log_steps = log_ends(runner.config) * self.per_update
        self.last_step = int(self.log_steps[-1])
        self.step = self.saved_step = int(state.updates) * self.per_update
        self.seconds = dict.fromkeys(runner.phases, 0.0)
        names = list(self._row())
        self.rows = to_rows({k.removeprefix("metrics."): x for k, x in checkpoint.items()}, names)
        hosts.on_first(lambda: journal.begin(self.step, names, self.rows))

    def run(self, stop: StopRequest, bar: Progress) -> None:
        """Train to the end, or until a host is told to stop, and leave a checkpoint there."""
        # A step or an update on the host can take minutes. Other hosts would wait for it for ever.
        may_abandon = not self.runner.donates and self.hosts.count == 1
        chunk, shown_return = 1, math.nan
        with self.runner.running(self.state) as advance:
            bar.start_clock()
            saved_at = time.monotonic()
            while self.step < self.last_step and not any(self.hosts.exchange(stop.number)):
                log_step, save_step, started = self._next_log(), self._next_save(), time.monotonic()
                count = min(chunk, (min(log_step, save_step) - self.step) // self.per_update)
                is_new = self.step == (self.rows[-1]["step"] if self.rows else 0)
                advanced = None
                with stop.abandoning(may_abandon):
                    advanced = advance(self.state, count, is_new)
                if advanced is None:
                    break
                row = self._take(*advanced, count, is_new)
                if self.step == log_step:
                    self.rows.append(row)
                shown_return = row["episode_return"] if row["episodes"] else shown_return
                bar.update(self.step, shown_return)

                chunk, is_due = self.hosts.on_first(
                    lambda: self._plan(count, started, saved_at)  # noqa: B023
                )
                if is_due or self.step == save_step:
                    self._save()
                    saved_at = time.monotonic()
            self._save()
            self.hosts.on_first(lambda: self.journal.check(wait=True))

    def _take(self, state: RunState, seconds: dict[str, float], count: int, is_new: bool) -> Row:
        if diverged_at := int(state.diverged_at):
            raise DivergedError(diverged_at * self.per_update)
        self.state, self.step = state, self.step + count * self.per_update
        self.seconds = {k: x + (0 if is_new else self.seconds[k]) for k, x in seconds.items()}
        return self._row()

    def _plan(self, count: int, started: float, saved_at: float) -> tuple[int, bool]:
        """Log a new row. Then the size of the next chunk, and whether a checkpoint is due."""
        now = time.monotonic()
        if self.rows and self.rows[-1]["step"] == self.step:
            self.journal.log(self.rows[-1])
        self.journal.check()
        # Chunks end at any update without changing the result, so size them by the clock.
        chunk = max(1, int(count * CHUNK_SECONDS / max(now - started, 1e-6)))
        return chunk, now - saved_at >= 60 * self.cadence.minutes

    def _save(self) -> None:
        if self.step > self.saved_step:
            whole = self.runner.gather(self.state)
            self.hosts.on_first(lambda: self.journal.save(self.step, whole, self.rows))
            self.saved_step = self.step

    def _row(self) -> Row:
        """The log interval so far."""
        metrics = report(*jax.device_get((self.state.summary, self.state.test_summary)))
        row = {name: int(x) if name in COUNTS else float(x) for name, x in metrics.items()}
        return {"step": self.step} | row | self.seconds

    def _next_log(self) -> int:
        return int(self.log_steps[np.searchsorted(self.log_steps, self.step, "right")])

    def _next_save(self) -> int:
        """The end of the update that reaches the next multiple of `cadence.steps`."""
        if (every := self.cadence.steps) is None:
            return self.last_step
        return -(-(self.step // every + 1) * every // self.per_update) * self.per_update
