"""One job's share of a run: advancing in chunks, and between them logging, saving or stopping."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.core.errors import DivergedError
from jaxrl.core.settings import checked
from jaxrl.runners.base import Runner, RunState, report
from jaxrl.runners.devices import local_copy
from jaxrl.runners.schedule import RunningReturn, Schedule, Until
from jaxrl.runs import evaluation
from jaxrl.runs.hosts import Hosts
from jaxrl.runs.journal import Journal
from jaxrl.runs.logs import COUNTS, EVALUATION, History, Row
from jaxrl.runs.progress import Progress
from jaxrl.runs.signals import StopRequest
from jaxrl.runs.tables import Arrays

_CHUNK_SECONDS = 0.5


Callback = Callable[[Row], object]


class Cadence(NamedTuple):
    """How often to checkpoint and to evaluate, under the names that `fit` takes."""

    checkpoint_every_steps: int | None
    checkpoint_every_minutes: float
    eval_every_steps: int | None
    eval_episodes: int
    checkpoint_every_episodes: int | None

    def checked(self) -> "Cadence":
        def check(name: str, value: Any) -> Any:
            if name.endswith("minutes"):
                return checked(name, value, float, above=0, inf_is_off=True)
            is_off = value is None and "every" in name
            return None if is_off else checked(name, value, int, at_least=1)

        return Cadence(*map(check, self._fields, self))

    def next(self, step: int, running: RunningReturn) -> tuple[float, float, float]:
        """The step to evaluate at, and the step and the count of episodes to checkpoint at."""

        def after(count: int, every: int | None) -> float:
            return math.inf if every is None else (count // every + 1) * every

        eval_step = after(step, self.eval_every_steps)
        save_step = min(eval_step, after(step, self.checkpoint_every_steps))
        return eval_step, save_step, after(int(running.episodes), self.checkpoint_every_episodes)


def next_chunk(count: int, seconds: float) -> int:
    """Chunks end at any update without changing the result, so size them by the last one's time."""
    return max(1, int(count * _CHUNK_SECONDS / max(seconds, 1e-6)))


def row_of(step: int, logged: tuple[Any, ...]) -> Row:
    metrics = report(*logged)
    return {"step": step} | {k: int(x) if k in COUNTS else float(x) for k, x in metrics.items()}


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
        callback: Callback | None,
    ) -> None:
        self.runner, self.state, self.hosts, self.journal = runner, state, hosts, journal
        self.cadence, self.callback, self.schedule = cadence, callback, Schedule(runner.config)
        self.stop_at_return = np.float32(runner.config.stop_at_return)
        self.last_step = int(self.schedule.steps[-1])
        self.updates, self.step = runner.position(state)
        self.saved_step, self.running = self.step, jax.device_get(state.running_return)
        self.seconds = dict.fromkeys(runner.phases, 0.0)
        names = list(self._row())
        self.history = History.of(checkpoint, names)
        self.rows = self.history.rows
        hosts.on_first(lambda: journal.begin(self.step, names, self.history))

    @property
    def is_over(self) -> bool:
        is_solved = self.running.has_reached(self.stop_at_return, self.runner.config.num_envs)
        return bool(is_solved) or self._interval() == len(self.schedule)

    def run(self, stop: StopRequest, bar: Progress) -> None:
        """Train to the end, or until a host is told to stop, and leave a checkpoint there."""
        # A step or an update on the host can take minutes. Other hosts would wait for it for ever.
        may_abandon = not self.runner.donates and self.hosts.count == 1
        chunk, shown_return = 1, math.nan
        with self.runner.running(self.state) as advance:
            bar.start_clock()
            saved_at = time.monotonic()
            while not self.is_over and not any(self.hosts.exchange(stop.number)):
                interval, before, started = self._interval(), self.updates, time.monotonic()
                eval_step, save_step, save_episode = self.cadence.next(self.step, self.running)
                count, until = self.schedule.plan(self.updates, self.step, save_step)
                until = Until(until.step, np.float32(save_episode), self.stop_at_return)
                is_new, advanced = self.step == self.history.logged_until, None
                with stop.abandoning(may_abandon):
                    advanced = advance(self.state, min(chunk, count), is_new, until)
                if advanced is None:
                    break
                row = self._take(*advanced, is_new)
                news = [row] * (self.is_over or self._interval() > interval)
                self.rows += news
                shown_return = row["episode_return"] if row["episodes"] else shown_return
                bar.update(self.step, shown_return, self._share_done())

                chunk, is_due = self.hosts.on_first(
                    lambda: self._plan(self.updates - before, started, saved_at)  # noqa: B023
                )
                if self.cadence.eval_every_steps and (self.is_over or self.step >= eval_step):
                    with stop.abandoning(may_abandon):
                        news.append(self.hosts.on_first(self._evaluate))
                if is_due or self.step >= save_step or self.running.episodes >= save_episode:
                    self._save()
                    saved_at = time.monotonic()
                self._call_back(news)
            self._save()
            self.hosts.on_first(lambda: self.journal.check(wait=True))

    def _take(self, state: RunState, seconds: dict[str, float], is_new: bool) -> Row:
        updates, step = self.runner.position(state)
        if state.diverged_at:
            raise DivergedError(step)
        self.state, self.updates, self.step = state, updates, step
        self.running = jax.device_get(state.running_return)
        self.seconds = {k: x + (0 if is_new else self.seconds[k]) for k, x in seconds.items()}
        return self._row()

    def _plan(self, count: int, started: float, saved_at: float) -> tuple[int, bool]:
        """Log a new row. Then the size of the next chunk, and whether a checkpoint is due."""
        now = time.monotonic()
        if self.rows and self.rows[-1]["step"] == self.step:
            self.journal.log(self.rows[-1])
        self.journal.check()
        chunk = next_chunk(count, now - started)
        return chunk, now - saved_at >= 60 * self.cadence.checkpoint_every_minutes

    def _evaluate(self) -> Row:
        """Every evaluation of a run has the same key, so that luck differs as little as it can."""
        runner, count = self.runner, self.cadence.eval_episodes
        policy = runner.algorithm.policy(local_copy(self.state.learner.params))
        key = evaluation.scoring_key(runner.config.seed)
        scores = jax.device_get(evaluation.play(policy, runner.envs.train, key, count))
        row = dict(zip(EVALUATION, [self.step, *(float(x.mean()) for x in scores)], strict=True))
        self.history.evaluations.append(row)
        self.journal.log(row)
        return row

    def _call_back(self, rows: list[Row]) -> None:
        if self.callback is None or not self.hosts.is_first:
            return
        try:
            for row in rows:
                self.callback(dict(row))
        except Exception:
            if self.hosts.count == 1:  # The others are not waiting to save.
                self._save()
            raise

    def _save(self) -> None:
        if self.step > self.saved_step:
            own = self.runner.fetch(self.state)
            actors, test_actors = self.hosts.collect((own.actors, own.test_actors)) or (None, None)
            whole = own._replace(actors=actors, test_actors=test_actors)
            self.hosts.on_first(lambda: self.journal.save(self.step, whole, self.history))
            self.saved_step = self.step

    def _row(self) -> Row:
        """The log interval so far."""
        return row_of(self.step, jax.device_get(self.state.logged)) | self.seconds

    def _share_done(self) -> float:
        return min(max(self.step / self.last_step, self.updates / self.schedule.updates[-1]), 1)

    def _interval(self) -> int:
        return self.schedule.interval(self.updates, self.step)
