"""Training one run, or many as one program: in chunks, and between them logging or saving."""

import contextlib
import dataclasses
import math
import threading
import time
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.core.errors import DivergedError
from jaxrl.core.exits import say
from jaxrl.core.settings import checked
from jaxrl.feeds.clocks import NEVER, Until
from jaxrl.networks.policy import Policy
from jaxrl.process.cluster import Hosts
from jaxrl.process.signals import PATIENCE, StopRequest
from jaxrl.runners.base import BY_ENV_FIELDS, Advance, Runner, RunState, report
from jaxrl.runners.devices import fetch
from jaxrl.runners.summary import RunningReturn
from jaxrl.runs import buffers, evaluation
from jaxrl.runs.progress import Progress
from jaxrl.runs.watching import Callback, RunView
from jaxrl.store.arrays import Arrays
from jaxrl.store.journal import Journal
from jaxrl.store.logs import COUNTS, History, Row

_CHUNK_SECONDS = 0.5


class Cadence(NamedTuple):
    """How often to checkpoint and to evaluate, under the names that `fit` takes."""

    checkpoint_every_steps: int | None = None
    checkpoint_every_minutes: float = 5.0
    eval_every_steps: int | None = None
    eval_episodes: int = 100
    checkpoint_every_episodes: int | None = None

    def checked(self) -> "Cadence":
        def check(name: str, value: Any) -> Any:
            if name.endswith("minutes"):
                return checked(name, value, float, above=0, inf_is_off=True)
            is_off = value is None and "every" in name
            most = evaluation.MOST_EPISODES if name == "eval_episodes" else None
            return None if is_off else checked(name, value, int, at_least=1, at_most=most)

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


@dataclasses.dataclass(eq=False)
class Run:
    """One of a job's runs: its folder, the checkpoint that it starts from, and how it has gone."""

    journal: Journal
    checkpoint: Arrays
    history: History = dataclasses.field(init=False)
    row: Row = dataclasses.field(init=False)  # the log interval so far
    saved_step: int = 0
    failure: DivergedError | None = None
    stopped_with: Policy | None = None  # by a callback


class Job:
    """`runs` are those of `runner.each`, and are all at the same step.

    Every host runs one, and they agree on each decision that depends on a clock or a signal.
    """

    def __init__(
        self,
        runner: Runner,
        state: RunState,
        runs: list[Run],
        hosts: Hosts,
        cadence: Cadence,
        callback: Callback | None = None,
    ) -> None:
        self.runner, self.runs, self.hosts, self.clock = runner, runs, hosts, runner.clock
        self.cadence, self.callback = cadence, callback
        self.stop_at_return = np.float32(runner.config.stop_at_return)
        self._lock = threading.Lock()  # against the thread that saves a job that hangs
        journals = [run.journal for run in runs]
        state = state._replace(stored=buffers.refilled(runner, state.stored, journals, hosts))
        self._take(state, dict.fromkeys(runner.phases, 0.0))
        for run in runs:
            run.history = History.of(run.checkpoint, list(run.row), runner.config.log_info)
            run.saved_step = self.step
            run.checkpoint.clear()
            if self.is_over and self.step > run.history.logged_until:  # Its end was moved here.
                run.history.rows.append(run.row)
        hosts.on_first(self._begin)

    @property
    def is_over(self) -> bool:
        is_solved = self.running.has_reached(self.stop_at_return, self.runner.config.num_envs)
        return bool(is_solved) or self._interval() == len(self.clock.updates)

    @property
    def live(self) -> list[Run]:
        return [run for run in self.runs if run.failure is None and run.stopped_with is None]

    def policies(self) -> list[Policy]:
        params = jax.tree.map(fetch, self.state.learner.params)
        pairs = zip(self.runs, self.runner.each(params), strict=True)
        return [run.stopped_with or self.runner.policy(jax.device_put(x)) for run, x in pairs]

    def run(self, stop: StopRequest, title: str, *, shows_progress: bool) -> None:
        """Train to the end, a signal or a failure, and leave a checkpoint there."""
        if self.is_over:
            if shows_progress and self.hosts.is_first:
                say(f"{title} had already finished, so nothing was trained")
            return
        with contextlib.ExitStack() as stack:
            steps = (len(self.runs) * int(x) for x in (self.step, self.clock.steps[-1]))
            bar = Progress(title, *steps, visible=shows_progress and self.hosts.is_first)
            stack.callback(bar.close)
            if self.runner.is_on_host:  # Only those environments can hang.
                patience = PATIENCE * (1 if self.hosts.count == 1 else 4)
                stack.enter_context(stop.rescuing(self._save_alone, patience))
            advance = stack.enter_context(self.runner.running(self.state))
            try:
                self._loop(advance, stop, bar)
            except BaseException as error:
                is_second_stop = isinstance(error, KeyboardInterrupt) and stop.number
                # A compiled run's state is spread over the hosts, and they may not all be here.
                if not is_second_stop and (self.hosts.count == 1 or self.runner.is_on_host):
                    with contextlib.suppress(Exception):  # The first error matters more.
                        self._save_alone()
                raise
            self._save(self.live)
            self.hosts.on_first(self._wait)

    def _loop(self, advance: Advance, stop: StopRequest, bar: Progress) -> None:
        # A step or an update on the host can take minutes. Other hosts would wait for it for ever.
        may_abandon = self.runner.is_on_host and self.hosts.count == 1
        may_abandon &= self.state.stored is None  # An update that is cut short would lose it.
        chunk, shown_return, saved_at = 1, math.nan, time.monotonic()
        bar.start_clock()
        while self.live and not self.is_over and not any(self.hosts.exchange(stop.number)):
            interval, before, started = self._interval(), self.updates, time.monotonic()
            eval_step, save_step, save_episode = self.cadence.next(self.step, self.running)
            count, until = self.clock.plan(self.updates, self.step, save_step)
            until = Until(until.step, np.uint32(min(save_episode, int(NEVER))), self.stop_at_return)
            is_new, advanced = self.step == self.live[0].history.logged_until, None
            with stop.abandoning(may_abandon):
                advanced = advance(self.state, min(chunk, count), is_new, until)
            if advanced is None:
                return
            with self._lock:
                times = advanced.seconds.items()
                self._take(
                    advanced.state, {k: x + self.seconds[k] * (not is_new) for k, x in times}
                )
                logging = self.live * (self.is_over or self._interval() > interval)
                for run in logging:
                    run.history.rows.append(run.row)
            if advanced.failure is not None:
                if stop.number and self.hosts.count == 1:  # It has caused the failure.
                    return
                raise advanced.failure
            lost = {
                self.runs[i]: x for i, x in advanced.diverged.items() if self.runs[i] in self.live
            }
            self._save(list(lost))
            for run, error in lost.items():
                run.failure = error
            if returns := [x.row["episode_return"] for x in self.live if x.row["episodes"]]:
                shown_return = float(np.mean(returns))
            bar.update(len(self.runs) * self.step, shown_return, self._share_done())

            plan = partial(self._plan, logging, self.updates - before, started, saved_at)
            (chunk, is_due), news = self.hosts.on_first(plan), [(run, run.row) for run in logging]
            if self.cadence.eval_every_steps and (self.is_over or self.step >= eval_step):
                with stop.abandoning(may_abandon):
                    news += zip(self.live, self.hosts.on_first(self._evaluate), strict=True)
            if is_due or self.step >= save_step or self.running.episodes >= save_episode:
                self._save(self.live)
                saved_at = time.monotonic()
            if news:
                self._call_back(news)

    def _call_back(self, news: list[tuple[Run, Row]]) -> None:
        """Only the first host calls it, and tells the others which runs it has stopped."""
        policies, stopped = cache(self.policies), set()
        for run, row in news if self.callback and self.hosts.is_first else ():
            index = self.runs.index(run)
            view = RunView(run.journal.folder, run.journal.config, lambda i=index: policies()[i])  # type: ignore[misc]
            self.callback(dict(row), view)  # type: ignore[misc]
            stopped |= {index} if view._is_stopped else set()
        chosen = self.hosts.exchange(sorted(stopped))[0]
        self._save([self.runs[index] for index in chosen])
        for index in chosen:
            self.runs[index].stopped_with = policies()[index]

    def _begin(self) -> None:
        for run in self.runs:
            run.journal.begin(self.step, list(run.row), run.history)

    def _take(self, state: RunState, seconds: dict[str, float]) -> None:
        self.state, self.seconds = state, seconds
        self.updates, self.step = self.runner.position(state)
        logged = self.runner.each(jax.device_get(state.logged))
        self.running: RunningReturn = logged[0][2]
        for run, own in zip(self.runs, logged, strict=True):
            metrics = {k: int(x) if k in COUNTS else float(x) for k, x in report(*own).items()}
            run.row = {"step": self.step} | metrics | seconds

    def _plan(self, logging: list[Run], count: int, started: float, saved_at: float) -> Any:
        """Log the new rows. Then the size of the next chunk, and whether a checkpoint is due."""
        now = time.monotonic()
        for run in logging:
            run.journal.log(run.row)
        for run in self.runs:
            run.journal.check()
        is_due = now - saved_at >= 60 * self.cadence.checkpoint_every_minutes
        return next_chunk(count, now - started), is_due

    def _evaluate(self) -> list[Row]:
        env, count = self.runner.envs.train, self.cadence.eval_episodes
        for run, policy in zip(self.runs, self.policies(), strict=True):
            if run in self.live:
                means = evaluation.score_run(policy, env, run.journal.config, count)
                run.history.evaluations.append({"step": self.step} | means)
                run.journal.log(run.history.evaluations[-1])
        return [run.history.evaluations[-1] for run in self.live]

    def _save(self, runs: list[Run], hosts: Hosts | None = None) -> None:
        hosts = hosts or self.hosts
        with self._lock:
            if not (due := [run for run in runs if self.step > run.saved_step]):
                return
            # Alone, this host has only its own share of a buffer.
            is_whole = hosts.count == self.hosts.count
            keeps = is_whole and getattr(self.runner.config, "checkpoint_buffer", True)
            stored = self.runner.buffer_of(self.state) if keeps else None
            for index, pieces in enumerate(buffers.pieces_of(self.runner, stored, hosts)):
                for run, piece in zip(self.runs, pieces, strict=True):
                    if run in due:
                        hosts.on_first(partial(run.journal.save_piece, self.step, index, piece))
            own = self.runner.fetch(self.state._replace(stored=None))
            rows = {name: getattr(own, name) for name in BY_ENV_FIELDS}
            states = self.runner.each(own._replace(**hosts.collect(rows) or dict.fromkeys(rows)))
            for run, state in zip(self.runs, states, strict=True):
                if run in due:
                    try:
                        hosts.on_first(partial(run.journal.save, self.step, state, run.history))
                    except DivergedError as error:
                        run.failure = error
                    run.saved_step = self.step
                    if len(self.runs) > 1:  # Each checkpoint takes many threads to write.
                        run.journal.check(wait=True)

    def _save_alone(self) -> None:
        """To the end, and without the other hosts, which have nothing of a host runner's state."""
        if self.hosts.is_first:
            self._save(self.live, Hosts(1))
            self._wait()

    def _wait(self) -> None:
        for run in self.runs:
            run.journal.check(wait=True)

    def _share_done(self) -> float:
        return min(max(self.step / self.clock.steps[-1], self.updates / self.clock.updates[-1]), 1)

    def _interval(self) -> int:
        return self.clock.interval(self.updates, self.step)
