"""Playing one pool of host environments: a Python loop around one jitted step."""

import collections
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import PyTree

from jaxrl.core.errors import DivergedError
from jaxrl.core.records import Trajectory
from jaxrl.envs.blow_ups import is_finite
from jaxrl.envs.hosted import Pool
from jaxrl.feeds.feed import ActorStates
from jaxrl.training.runners.devices import BY_ENV, SHARED
from jaxrl.training.runners.host.acting import FIRST, ActingPrograms, pack
from jaxrl.training.runners.playing import Inputs, Played
from jaxrl.training.runners.streams import seeds_at


class Stopwatch:
    """Seconds by phase, on one thread."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self._since = time.perf_counter()

    def lap(self, phase: str) -> None:
        """All the time since the last lap was `phase`."""
        now = time.perf_counter()
        self.seconds[f"time/{phase}"] += now - self._since
        self._since = now


class _Outcomes:
    """The signals after each row of a stretch. A row that is never reached is no step."""

    def __init__(self, like: np.ndarray, length: int) -> None:
        self.table = np.zeros((length, *like.shape), np.float32)
        self.table[..., FIRST] = True
        self.counts, self.most = np.zeros(len(like), int), 0

    def add(self, signals: np.ndarray, waiting: np.ndarray | None) -> None:
        if waiting is None:
            self.table[self.most] = signals
            self.counts[:] = self.most = self.most + 1
        else:
            self.table[self.counts[~waiting], ~waiting] = signals[~waiting]
            self.counts += ~waiting
            self.most = self.counts.max()


class HostPlayer:
    """The `Player` of a running pool. Setting `stop` abandons a stretch."""

    inputs: Inputs  # These two are set for each rollout.
    watch: Stopwatch

    def __init__(
        self, programs: ActingPrograms, pool: Pool, numbers: np.ndarray, stop: threading.Event
    ) -> None:
        self.programs, self._pool, self._stop = programs, pool, stop
        self._timestep, self._is_over, self._stack = pool.reset(), None, programs.stack(numbers)
        self._blank: PyTree = None

    def play(self, actors: ActorStates, index: int) -> Played:
        def act(waiting: Any) -> PyTree:
            now = (actors.number, run.to_send(timestep.observation), signals, waiting)
            if run.is_remote:  # On a CPU, the call itself takes a NumPy array for less.
                now = jax.device_put(now, by_env)
            watch.lap("transfer")
            return run.act(choices, row, carry, stack, fixed, now)

        run, watch, carry, timestep = self.programs, self.watch, actors.carry, self._timestep
        fixed = (self.inputs._replace(options={}), np.int64(index).astype(np.int32))
        fixed = jax.device_put(fixed, run.sharding(SHARED)) if run.is_remote else fixed
        (choices, row), stack = self._blank or run.begin(fixed, actors), self._stack
        self._blank = (choices, row) if run.keeps_blank else None
        signals, by_env = pack(timestep), run.sharding(BY_ENV)
        outcomes = _Outcomes(signals, run.length)
        self._pool.move(self.inputs.options)
        while outcomes.most < run.length:
            if self._stop.is_set():
                raise CancelledError
            choices, row, carry, stack, action = act(waiting := self._pool.waiting)
            on_host = jax.tree.map(np.asarray, action)
            watch.lap("act")
            if not is_finite(on_host):  # A physics engine may abort the process on a NaN.
                raise DivergedError(0)
            timestep = self._pool.step(action if self._pool.is_on_device else on_host)
            watch.lap("step")
            if run.may_interrupt:
                sent = run.to_send(timestep.observation)
                ends: Any = np.asarray(
                    run.ends(self.inputs.floats, carry, stack, sent, pack(timestep))
                )
                self._pool.interrupt(ends)
                timestep = timestep._replace(terminated=ends, truncated=timestep.truncated & ~ends)
            outcomes.add(signals := pack(timestep), waiting)
            if self._is_over is not None:
                self._is_over |= timestep.last
                if self._is_over.all():
                    break
        if (outcomes.counts < outcomes.most).any():  # Their last steps bootstrap from this row.
            choices, *_ = act(np.ones(len(signals), bool))
        sent = run.to_send(timestep.observation)
        rows, after, last = run.finish(stack, sent, signals, outcomes.table)
        self._timestep, self._stack = timestep, stack
        trajectory = Trajectory._make((*choices, *rows, actors.carry, carry, last, None))
        return actors._replace(carry=carry), trajectory, after

    def restart(self, actors: ActorStates, update: int) -> tuple[Self, ActorStates]:
        numbers = np.asarray(actors.number)
        self._pool.move(self.inputs.options)
        self._pool.reseed(seeds_at(self.inputs.origin, numbers, update))
        self._timestep, self._is_over = self._pool.reset(), np.zeros(len(numbers), bool)  # type: ignore[assignment]
        return self, self.programs.start(self.inputs.floats, numbers)

    def apply(self, function: Callable[..., Any], *arguments: PyTree) -> Any:
        return self.programs.jitted(function)(*arguments)

    def repeat(self, goes_on: Callable[..., Any], step: Callable[..., Any], start: Any) -> Any:
        while goes_on(start):
            start = step(start)
        return start
