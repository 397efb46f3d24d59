"""The open pools of a run on the host, and the threads that step them."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
from jaxtyping import PyTree

from jaxrl.core.config.tracing import Floats
from jaxrl.envs.hosted import Pool
from jaxrl.feeds.feed import ActorStates, Collected, Feed
from jaxrl.training.runners.host.acting import ActingPrograms
from jaxrl.training.runners.host.player import HostPlayer, Stopwatch
from jaxrl.training.runners.host.threads import CallThread
from jaxrl.training.runners.playing import Inputs

Timed = tuple[PyTree, Stopwatch]  # a rollout, and how long it took
Request = tuple[Inputs, int]  # for a rollout, with the number of its update


@dataclasses.dataclass
class _Part:
    """A pool, and what its feed keeps between rollouts."""

    player: HostPlayer
    actors: ActorStates
    spare: Any


class Pools(contextlib.ExitStack):
    """`add` each part of the training environments, and then any test group.

    `deliver` takes a rollout to the learner's devices.
    """

    def __init__(self, feed: Feed, num_parts: int, deliver: Callable[[PyTree], PyTree]) -> None:
        super().__init__()
        self._feed, self._deliver, self._stop = feed, deliver, threading.Event()
        self._parts: list[_Part] = []
        self._pending: Future[Timed] | None = None
        self._threads = [CallThread("jaxrl-actor") for _ in range(num_parts)]
        # Pools close before the threads are joined, which frees one that waits on a subprocess.
        for thread in self._threads:
            self.callback(thread.close)

    def add(
        self,
        programs: ActingPrograms,
        pool: Pool,
        numbers: np.ndarray,
        floats: Floats,
        options: Floats,
        like: Any,
    ) -> None:
        self.callback(pool.close)
        self.callback(self._stop.set)
        pool.move(options)
        player = HostPlayer(programs, pool, numbers, self._stop)
        self._parts.append(_Part(player, programs.start(floats, numbers), programs.zeros(like)))

    def collect(self, inputs: Inputs, update: int) -> Timed:
        """The times are those of the first part, beside which the others run."""

        def play(part: _Part, watch: Stopwatch, inputs: Inputs = inputs) -> Collected:
            part.player.inputs, part.player.watch = inputs, watch
            new = self._feed.collect(part.player, part.actors, update, part.spare)
            part.actors, part.spare = new.actors, new.spare
            watch.lap("transfer")
            return new

        count, watch = len(self._threads), Stopwatch()
        (first, *others), tested = self._parts[:count], self._parts[count:]
        pairs = zip(self._threads[1:], others, strict=True)
        playing = [helper.submit(play, part, Stopwatch()) for helper, part in pairs]
        found = [play(first, watch), *(x.result() for x in playing)]
        rollout = found[0].trajectory, found[0].totals
        if others:
            join = first.player.programs.join
            rollout = join([x.trajectory for x in found], [x.totals for x in found])
        test = play(tested[0], watch, inputs._replace(options={})).totals if tested else None
        sent = self._deliver((*rollout, test))
        watch.lap("transfer")
        return sent, watch

    def collect_ahead(self, now: Callable[[], Request], following: Request | None) -> Timed:
        """With `policy_lag = 1`: ask for the `following` rollout, and wait for this one.

        That one starts from the parameters that the learner starts from, so timing changes nothing.
        """
        ready = self._pending or self._threads[0].submit(self.collect, *now())
        self._pending = following and self._threads[0].submit(self._after, ready, *following)
        return ready.result()

    def _after(self, previous: Future[Timed], inputs: Inputs, update: int) -> Timed:
        previous.result()  # An environment that has failed is not stepped again.
        return self.collect(inputs, update)
