"""A host runner at work: its pools, the threads that step them, and the way to the learner."""

import contextlib
import dataclasses
import threading
from concurrent.futures import Future
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, PyTree

from jaxrl.core.errors import DivergedError
from jaxrl.feeds.clocks import Until
from jaxrl.feeds.feed import Actors, Collected
from jaxrl.runners.base import Advanced, RunState
from jaxrl.runners.collector import TRAJECTORY_LAYOUT, HostPlayer, Stopwatch
from jaxrl.runners.devices import AXIS, BY_ENV, SHARED, local_copy
from jaxrl.runners.playing import Inputs
from jaxrl.runners.streams import seeds_at
from jaxrl.runners.worker import Worker

ROLLOUT_LAYOUT = (TRAJECTORY_LAYOUT, BY_ENV, BY_ENV)  # with its totals, and the test group's


@dataclasses.dataclass
class _Part:
    """A pool, and what its feed keeps between rollouts."""

    player: HostPlayer
    actors: Actors
    spare: Any


class Session:
    """Running environments, and with `policy_lag = 1` the thread that steps them.

    That thread's next rollout always starts from the parameters that the learner starts from, so
    timing changes nothing.
    """

    def __init__(self, runner: Any, state: RunState, stack: contextlib.ExitStack) -> None:
        self.runner, self.config, stop = runner, runner.config, threading.Event()
        self.pending: Future[PyTree] | None = None
        threads = [Worker("jaxrl-actor") for _ in range(self.config.num_actor_threads)]
        self.thread, *self.helpers = threads
        for thread in threads:
            stack.callback(thread.close)

        # Pools close before the threads are joined, which frees one that waits on a subprocess.
        self.groups: list[list[_Part]] = []
        first, counts = 0, (self.config.num_envs, runner.num_test_envs)
        for collector, env, count in zip(runner.collectors, runner.envs, counts, strict=False):
            local = count * len(runner.devices) // self.config.num_devices
            host = 0 if runner.mesh is None else jax.process_index()
            numbers = first + host * local + np.arange(local, dtype=np.int32)
            like = runner.shapes(state, local // collector.num_parts).spare
            self.groups.append([])
            # Each part has some of every device's environments, so that joining moves nothing.
            shares = numbers.reshape(collector.num_devices, collector.num_parts, -1).swapaxes(0, 1)
            for share in map(np.ravel, shares):
                pool = env.open(seeds_at(state.origin, share, int(state.updates)))
                stack.callback(pool.close)
                player = HostPlayer(collector, pool, share, stop)
                self.groups[-1].append(_Part(player, collector.start(share), collector.zeros(like)))
            first += count
        stack.callback(stop.set)

    def advance(self, state: RunState, count: int, is_new: bool, until: Until) -> Advanced:
        seconds, first = dict.fromkeys(self.runner.phases, 0.0), int(state.updates)
        if self.runner.mesh is None:
            # As it will be after an update, which would otherwise compile twice.
            state = jax.device_put(state, self.runner.devices[0])
        try:
            for update in range(first, first + count):
                new, pauses = self._update(
                    state, update, is_new and update == first, until, seconds
                )
                if pauses and new.diverged_at:
                    return Advanced(state, seconds, diverged={0: self.runner.failure(new)})
                state = new
                if pauses:
                    break
        except DivergedError as error:  # while playing, and so perhaps on this host alone
            step = self._step(state, update + 1)
            return Advanced(state, seconds, DivergedError(step, error.cause))
        except BaseException as failure:  # Whatever it is, the caller has `state` to save first.
            return Advanced(state, seconds, failure)
        return Advanced(state, seconds)

    def _step(self, state: RunState, update: int) -> int:
        return int(self.runner.clock.step(update, state.steps))

    def _update(
        self, state: RunState, update: int, is_new: bool, until: Until, seconds: dict[str, float]
    ) -> tuple[RunState, bool]:
        (rollout, acting), watch = self._next_rollout(state, update)
        kept = state._replace(stored=None)
        state = self.runner.update(kept, np.bool_(is_new), *rollout, state.stored)
        self.runner.stored = state.stored
        del rollout
        pauses = self.runner.pauses(state, until)
        watch.lap("learn")
        for phase, spent in (*acting.seconds.items(), *watch.seconds.items()):
            seconds[phase] += spent
        return state, pauses

    def _next_rollout(self, state: RunState, update: int) -> tuple[PyTree, Stopwatch]:
        def inputs(params: PyTree, update: int) -> tuple[Inputs, int]:
            arrays = (params, state.origin)
            if self.config.policy_lag or jax.process_count() > 1:  # Acting has fewer devices.
                arrays = local_copy(arrays)
            if self.config.num_actor_devices:  # now, before the learner's device is busy again
                arrays = jax.device_put(arrays, self.runner.collectors[0].sharding(SHARED))
            return Inputs(*arrays, np.float32(self._step(state, update))), update

        now = partial(inputs, state.acting_params, update)
        if not self.config.policy_lag:
            return self._collect(*now()), Stopwatch()
        watch, ready = Stopwatch(), self.pending or self.thread.submit(self._collect, *now())
        self.pending = None
        if (update + 1) % self.config.num_updates:
            ahead = inputs(state.learner.params, update + 1)
            self.pending = self.thread.submit(self._collect_after, ready, *ahead)
        collected = ready.result()
        watch.lap("wait")
        return collected, watch

    def _collect_after(self, previous: Future[PyTree], inputs: Inputs, update: int) -> PyTree:
        previous.result()  # An environment that has failed is not stepped again.
        return self._collect(inputs, update)

    def _collect(self, inputs: Inputs, update: int) -> tuple[PyTree, Stopwatch]:
        """The times are those of the first part, beside which the others run."""

        def play(part: _Part, watch: Stopwatch) -> Collected:
            part.player.inputs, part.player.watch = inputs, watch
            new = self.runner.algorithm.feed.collect(part.player, part.actors, update, part.spare)
            part.actors, part.spare = new.actors, new.spare
            watch.lap("transfer")
            return new

        (first, *others), *tested = self.groups
        pairs, watch = zip(self.helpers, others, strict=True), Stopwatch()
        playing = [helper.submit(play, part, Stopwatch()) for helper, part in pairs]
        found = [play(first, watch), *(x.result() for x in playing)]
        rollout = found[0].trajectory, found[0].totals
        if others:
            join = self.runner.collectors[0].join
            rollout = join([x.trajectory for x in found], [x.totals for x in found])
        test = play(tested[0][0], watch).totals if tested else None
        sent = self._to_learner((*rollout, test))
        watch.lap("transfer")
        return sent, watch

    def _to_learner(self, rollout: PyTree) -> PyTree:
        """This host's rollout as its part of the arrays of the whole mesh."""
        if (mesh := self.runner.mesh) is None:
            is_apart = self.config.num_actor_devices
            return jax.device_put(rollout, self.runner.devices[0]) if is_apart else rollout
        local = Mesh(np.array(self.runner.devices), (AXIS,))

        def join(spec: Any, x: Array) -> Array:
            x = jax.device_put(x, NamedSharding(local, spec))
            shape, axis = list(x.shape), len(spec) - 1
            shape[axis] *= mesh.size // local.size
            shards = [shard.data for shard in x.addressable_shards]
            return jax.make_array_from_single_device_arrays(
                tuple(shape), NamedSharding(mesh, spec), shards
            )

        return jax.tree.map(join, jax.tree.broadcast(ROLLOUT_LAYOUT, rollout), rollout)
