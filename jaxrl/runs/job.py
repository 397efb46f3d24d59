"""Training a group of runs into their folders: between chunks it logs, evaluates and saves."""

import contextlib
import math
import threading
import time
from functools import cache, partial

import jax
import numpy as np

from jaxrl.core.errors import DivergedError
from jaxrl.core.exits import say
from jaxrl.core.records import Row
from jaxrl.feeds.clocks import Until
from jaxrl.networks.policy import Policy
from jaxrl.runs import buffers
from jaxrl.runs.callbacks import RunView
from jaxrl.runs.opening import OpenRun, restored
from jaxrl.runs.options import Options
from jaxrl.runs.process.cluster import Hosts
from jaxrl.runs.process.signals import PATIENCE, StopRequest
from jaxrl.runs.progress import Progress
from jaxrl.runs.store.changes import note_change
from jaxrl.runs.store.logs import History
from jaxrl.training.driver import Driver, Standing
from jaxrl.training.groups import Group
from jaxrl.training.runners.base import BY_ENV_FIELDS, Advanced, Running, RunState
from jaxrl.training.runners.devices import fetch


class Job:
    """`runs` are those of `group`, and are all at the same step.

    Every host runs one, and they agree on each decision that depends on a clock or a signal.
    """

    _running: Running

    def __init__(self, group: Group, runs: list[OpenRun], hosts: Hosts, options: Options) -> None:
        self.group, self.runs, self.hosts, self.options = group, runs, hosts, options
        self._driver = Driver(group, group.runner.clock, group.configs[0].stop_at_return)
        self._lock = threading.Lock()  # against the thread that saves a job that hangs
        now = self._driver.start(restored(group, runs, hosts))
        for run, row in zip(runs, now.rows, strict=True):
            run.history = History.of(run.start, list(row), run.writer.config.log_info)
            run.saved_step = now.step
            run.start.clear()
        # A run whose end has been moved to its checkpoint has a last row to log.
        self._take(now._replace(is_logged=now.is_over or now.step == runs[0].history.logged_until))
        hosts.on_first(self._begin)

    @property
    def live(self) -> list[OpenRun]:
        return [run for run in self.runs if run.failure is None and run.stopped_with is None]

    def policies(self) -> list[Policy]:
        pairs = zip(self.runs, self.group.policies(self.now.state), strict=True)
        return [run.stopped_with or policy for run, policy in pairs]

    def run(self, stop: StopRequest, title: str) -> None:
        """Train to the end, a signal or a failure, and leave a checkpoint there."""
        is_shown, is_on_host = self.options.progress and self.hosts.is_first, self._is_on_host
        if self.now.is_over:
            if is_shown:
                say(f"{title} had already finished, so nothing was trained")
            return
        with contextlib.ExitStack() as stack:
            steps = (len(self.runs) * int(x) for x in (self.now.step, self._driver.clock.steps[-1]))
            bar = stack.enter_context(contextlib.closing(Progress(title, *steps, visible=is_shown)))
            if is_on_host:  # Only those environments can hang.
                patience = PATIENCE * (1 if self.hosts.count == 1 else 4)
                stack.enter_context(stop.rescuing(self._save_alone, patience))
            self._running = stack.enter_context(self.group.running(self.now.state))
            try:
                self._train(stop, bar)
            except BaseException as error:
                is_second_stop = isinstance(error, KeyboardInterrupt) and stop.number
                # A compiled run's state is spread over the hosts, and they may not all be here.
                if not is_second_stop and (self.hosts.count == 1 or is_on_host):
                    with contextlib.suppress(Exception):  # The first error matters more.
                        self._save_alone()
                raise
            self._save(self.live)
            self.hosts.on_first(self._wait)

    @property
    def _is_on_host(self) -> bool:
        return self.group.runner.is_on_host

    def _train(self, stop: StopRequest, bar: Progress) -> None:
        # A step or an update on the host can take minutes. Other hosts would wait for it for ever.
        may_abandon = self._is_on_host and self.hosts.count == 1
        may_abandon &= self.now.state.stored is None  # A cut update would lose the buffer.

        def advance(state: RunState, count: int, is_new: bool, until: Until) -> Advanced:
            with stop.abandoning(may_abandon):
                return self._running.advance(state, count, is_new, until)
            return Advanced(state, dict.fromkeys(self.group.runner.phases, 0), KeyboardInterrupt())

        cadence, shown_return, saved_at = self.options.cadence, math.nan, time.monotonic()
        chunks = self._driver.chunks(
            Running(advance), self.now, cadence.next_checkpoint, lambda x: self.hosts.exchange(x)[0]
        )
        bar.start_clock()
        while self.live and not self.now.is_over and not any(self.hosts.exchange(stop.number)):
            eval_step, due = cadence.next_evaluation(self.now), cadence.next_checkpoint(self.now)
            logging = self._take(now := next(chunks))
            if now.failure is not None:
                if stop.number and self.hosts.count == 1:  # The signal caused the failure.
                    return
                raise now.failure
            self._give_up({self.runs[index]: error for index, error in now.diverged.items()})
            if returns := [x.row["episode_return"] for x in self.live if x.row["episodes"]]:
                shown_return = float(np.mean(returns))
            bar.update(len(self.runs) * now.step, shown_return, self._driver.share_done(now))

            is_late = self.hosts.on_first(partial(self._log, logging, saved_at))
            news = [(run, run.row) for run in logging]
            if cadence.eval_every_steps and (now.is_over or now.step >= eval_step):
                with stop.abandoning(may_abandon):
                    news += zip(self.live, self.hosts.on_first(self._evaluate), strict=True)
            if is_late or now.step >= due.step or now.running.episodes >= due.episodes:
                self._save(self.live)
                saved_at = time.monotonic()
            if news:
                self._call_back(news)

    def _take(self, now: Standing) -> list[OpenRun]:
        """It returns the runs that have a new row to log."""
        with self._lock:
            self.now = now
            for run, row in zip(self.runs, now.rows, strict=True):
                run.row = row
            logging = [x for x in self.live if now.is_logged and now.step > x.history.logged_until]
            for run in logging:
                run.history.rows.append(run.row)
        return logging

    def _give_up(self, diverged: dict[OpenRun, DivergedError]) -> None:
        lost = [run for run in self.live if run in diverged]
        self._save(lost)
        for run in lost:
            run.failure = diverged[run]

    def _call_back(self, news: list[tuple[OpenRun, Row]]) -> None:
        """Only the first host calls it, and tells the others what it has stopped and set."""
        policies, stopped, callback = cache(self.policies), set(), self.options.callback
        before = {name: float(str(self.group.floats[name])) for name in self.options.movable}
        values = dict(before)
        for run, row in news if callback and self.hosts.is_first else ():
            index, writer = self.runs.index(run), run.writer
            policy = partial(lambda index: policies()[index], index)
            view = RunView(writer.folder, writer.config, policy, self.group.runner, values)
            callback(dict(row), view)  # type: ignore[misc]
            stopped |= {index} if view._is_stopped else set()
        changed = {name: x for name, x in values.items() if x != before[name]}
        chosen, changed = self.hosts.exchange((sorted(stopped), changed))[0]
        if changed:
            self.hosts.on_first(
                partial(note_change, self.runs[0].writer.folder, self.now.step, changed)
            )
            self.group.floats.update({name: np.float32(x) for name, x in changed.items()})
            policies.cache_clear()
        self._save([self.runs[index] for index in chosen])
        for index in chosen:
            self.runs[index].stopped_with = policies()[index]

    def _begin(self) -> None:
        for run in self.runs:
            run.writer.begin(self.now.step, list(run.row), run.history)

    def _log(self, logging: list[OpenRun], saved_at: float) -> bool:
        """It returns whether it is time for a checkpoint."""
        for run in logging:
            run.writer.log(run.row)
        for run in self.runs:
            run.writer.check()
        return time.monotonic() - saved_at >= 60 * self.options.cadence.checkpoint_every_minutes

    def _evaluate(self) -> list[Row]:
        for index, (run, policy) in enumerate(zip(self.runs, self.policies(), strict=True)):
            if run in self.live:
                means = self.group.score(index, policy, self.options.cadence.eval_episodes)
                run.history.evaluations.append({"step": self.now.step} | means)
                run.writer.log(run.history.evaluations[-1])
        return [run.history.evaluations[-1] for run in self.live]

    def _save(self, runs: list[OpenRun], hosts: Hosts | None = None) -> None:
        hosts = hosts or self.hosts
        with self._lock:
            state, step = self.now.state, self.now.step
            if not (due := [run for run in runs if step > run.saved_step]):
                return
            # Alone, this host has only its own share of a buffer.
            is_whole = hosts.count == self.hosts.count
            keeps = is_whole and getattr(self.group.configs[0], "checkpoint_buffer", True)
            stored = self._running.buffer_of(state) if keeps else None
            for index, pieces in enumerate(buffers.pieces_of(self.group, stored, hosts)):
                for run, piece in zip(self.runs, pieces, strict=True):
                    if run in due:
                        hosts.on_first(partial(run.writer.save_piece, step, index, piece))
            own = jax.tree.map(fetch, state._replace(stored=None))
            rows = {name: getattr(own, name) for name in BY_ENV_FIELDS}
            states = self.group.each(own._replace(**hosts.collect(rows) or dict.fromkeys(rows)))
            for run, state in zip(self.runs, states, strict=True):
                if run in due:
                    try:
                        hosts.on_first(partial(run.writer.save, step, state, run.history))
                    except DivergedError as error:
                        run.failure = error
                    run.saved_step = step
                    if len(self.runs) > 1:  # Each checkpoint takes many threads to write.
                        run.writer.check(wait=True)

    def _save_alone(self) -> None:
        """Save, and wait for it. The first host has all of a host runner's state."""
        if self.hosts.is_first:
            self._save(self.live, Hosts(1))
            self._wait()

    def _wait(self) -> None:
        for run in self.runs:
            run.writer.check(wait=True)
