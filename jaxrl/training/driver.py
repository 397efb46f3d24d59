"""The one Python loop that advances runs: for `fit`, `sweep`, `tune`, and `train` on the host."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jaxrl.core.errors import DivergedError
from jaxrl.core.records import COUNTS, Row
from jaxrl.feeds.clocks import NEVER, Clock, Until
from jaxrl.training.groups import Group
from jaxrl.training.runners.base import Advanced, Running, RunState, report
from jaxrl.training.runners.summary import RunningReturn

_CHUNK_SECONDS = 0.5


class Standing(NamedTuple):
    """Where a group stands. The counts are those of its first run."""

    state: RunState
    updates: int
    step: int
    running: RunningReturn
    rows: list[Row]  # each run's log interval so far
    is_over: bool
    is_logged: bool  # Those rows are whole, and the next update opens an interval.
    diverged: Mapping[int, DivergedError]  # in the latest chunk, by a run's place in the group
    failure: BaseException | None


class Pause(NamedTuple):
    """A chunk ends with the update that reaches either."""

    step: float = math.inf
    episodes: float = math.inf


def next_chunk(count: int, seconds: float) -> int:
    """The updates of a chunk, given how long the last one's took."""
    return max(1, int(count * _CHUNK_SECONDS / max(seconds, 1e-6)))


class Driver:
    """It advances `group` by `clock`, to that clock's end or to a running return."""

    def __init__(self, group: Group, clock: Clock, stop_at_return: float = math.inf) -> None:
        self.group, self.clock, self._stop_at_return = group, clock, np.float32(stop_at_return)

    def start(self, state: RunState, *, is_logged: bool = True) -> Standing:
        seconds = dict.fromkeys(self.group.runner.phases, 0.0)
        return self._standing(Advanced(state, seconds))._replace(is_logged=is_logged)

    def chunks(
        self,
        running: Running,
        now: Standing,
        pause: Callable[[Standing], Pause],
        agreed: Callable[[int], int] = int,
    ) -> Iterator[Standing]:
        """The standing after each chunk of about half a second, until a `pause` is already reached.

        A chunk may end at any update without changing the result. `agreed` gives every host the
        same size for the next one. A failure, or the loss of all runs, is the last standing.
        """
        size, lost = 1, 0
        while not now.is_over and now.step < (ends := pause(now)).step:
            before, started = now, time.monotonic()
            count, until = self.clock.plan(now.updates, now.step, ends.step)
            episodes = np.uint32(min(ends.episodes, int(NEVER)))
            until = Until(until.step, episodes, self._stop_at_return)
            advanced = running.advance(now.state, min(size, count), now.is_logged, until)
            now, seconds = self._after(before, advanced), time.monotonic() - started
            yield now
            if now.failure or (lost := lost + len(now.diverged)) == len(now.rows):
                return
            size = agreed(next_chunk(now.updates - before.updates, seconds))

    def until(self, now: Standing, step: float) -> Iterator[Standing]:
        """`chunks`, for a caller that has nothing to do between them but look."""
        with self.group.running(now.state) as running:
            yield from self.chunks(running, now, lambda _: Pause(step))

    def share_done(self, now: Standing) -> float:
        return min(max(now.step / self.clock.steps[-1], now.updates / self.clock.updates[-1]), 1)

    def _after(self, before: Standing, advanced: Advanced) -> Standing:
        earlier = {} if before.is_logged else before.rows[0]
        seconds = {name: x + earlier.get(name, 0) for name, x in advanced.seconds.items()}
        now = self._standing(advanced._replace(seconds=seconds))
        old, new = (self.clock.interval(x.updates, x.step) for x in (before, now))
        is_still = now.updates == before.updates
        return now._replace(is_logged=before.is_logged if is_still else now.is_over or new > old)

    def _standing(self, advanced: Advanced) -> Standing:
        state, seconds, failure, diverged = advanced
        each = self.group.each(jax.device_get((state.updates, state.steps, state.logged)))
        updates, counted, (*_, running) = each[0]
        step, rows = int(self.clock.step(int(updates), counted)), []
        for *_, logged in each:
            metrics = {k: int(x) if k in COUNTS else float(x) for k, x in report(*logged).items()}
            rows.append({"step": step} | metrics | seconds)
        is_solved = running.has_reached(self._stop_at_return, self.group.runner.config.num_envs)
        is_over = bool(is_solved) or self.clock.interval(int(updates), step) == len(
            self.clock.steps
        )
        return Standing(state, int(updates), step, running, rows, is_over, False, diverged, failure)
