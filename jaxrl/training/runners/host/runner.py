"""The host runner: environments step in Python, and only acting and learning are compiled."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, PyTree

from jaxrl.core.config.options import apart
from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.tracing import Floats
from jaxrl.core.errors import DivergedError
from jaxrl.core.records import Context
from jaxrl.feeds.clocks import Until
from jaxrl.feeds.feed import Collected
from jaxrl.training.runners import base
from jaxrl.training.runners.base import LAYOUT, Advanced, Envs, Program, Running, RunState
from jaxrl.training.runners.devices import (
    AXIS,
    BY_ENV,
    SHARED,
    actor_devices,
    local_copy,
    per_device,
)
from jaxrl.training.runners.host.acting import TRAJECTORY_LAYOUT, ActingPrograms
from jaxrl.training.runners.host.player import Stopwatch
from jaxrl.training.runners.host.pools import Pools, Request
from jaxrl.training.runners.playing import Inputs, Rules
from jaxrl.training.runners.streams import seeds_at

_ROLLOUT_LAYOUT = (TRAJECTORY_LAYOUT, BY_ENV, BY_ENV)  # with its totals, and the test group's
_UPDATE_LAYOUT = (LAYOUT, BY_ENV, SHARED, _ROLLOUT_LAYOUT, SHARED, SHARED, SHARED)


class HostRunner(base.Runner):
    phases = ("time/act", "time/step", "time/transfer", "time/learn", "time/wait")
    is_on_host = True

    def __init__(self, config: RunConfig, envs: Envs, context: Context, mesh: Any = None) -> None:
        super().__init__(config, envs, context, mesh)
        self.devices = jax.local_devices()[:1]
        if self.mesh is not None and mesh is None:
            self.devices = self.mesh.local_devices
        # Programs on several devices wait for each other, and acting must not wait for learning.
        acting = self.devices[:1] if config.policy_lag else self.devices
        if config.num_actor_devices and mesh is None:
            hosts = 1 if self.mesh is None else jax.process_count()
            acting = actor_devices(config.num_actor_devices, self.devices, hosts)
        self.acting = [
            ActingPrograms(
                self.actor_with,
                env,
                acting,
                Rules(self.algorithm.feed.stretch, config.timeout_is_terminal),
                keeps_observations=not is_test,
                num_parts=1 if is_test else config.num_actor_threads,
            )
            for is_test, env in enumerate(envs)
            if env is not None
        ]
        update = per_device(self._open_and_update, self.mesh, _UPDATE_LAYOUT, (LAYOUT, SHARED))
        self.update = jax.jit(update, donate_argnums=1)

    @contextlib.contextmanager
    def running(self, state: RunState, floats: Floats) -> Iterator[Running]:
        # A buffer is updated in place. So the newest serves every state that is kept from earlier.
        newest = state.stored

        def update(
            state: RunState, number: int, is_new: bool, until: Until, watch: Stopwatch
        ) -> tuple[RunState, bool]:
            nonlocal newest
            rollout = self._rollout(pools, state, number, floats, watch)
            parts = state._replace(stored=None), state.stored
            state, pauses = self.update(*parts, np.bool_(is_new), rollout, floats, self.data, until)
            newest = state.stored
            return state, bool(np.asarray(pauses))

        def advance(state: RunState, count: int, is_new: bool, until: Until) -> Advanced:
            watch, first, diverged = Stopwatch(), int(state.updates), {}
            failure: BaseException | None = None
            if self.mesh is None:
                # As it will be after an update, which would otherwise compile twice.
                state, until = jax.device_put((state, until), self.devices[0])
            try:
                for number in range(first, first + count):
                    new, pauses = update(state, number, is_new and number == first, until, watch)
                    watch.lap("learn")
                    if pauses and new.diverged_at:
                        diverged = {0: self.failure(new)}
                        break
                    state = new
                    if pauses:
                        break
            except DivergedError as error:  # while playing, and so perhaps on this host alone
                step = int(self.clock.step(number + 1, state.steps))
                failure = DivergedError(step, error.cause)
            except BaseException as error:  # Whatever it is, the caller has `state` to save first.
                failure = error
            return Advanced(state, {x: watch.seconds[x] for x in self.phases}, failure, diverged)

        with Pools(self.algorithm.feed, self.config.num_actor_threads, self._to_learner) as pools:
            self._open(pools, state, floats)
            yield Running(advance, lambda _: newest)

    def programs(self) -> dict[str, Program]:
        state, count = self.like, self.config.num_envs
        _, trajectory, totals, _ = self.shapes(count)
        test = self.shapes(self.num_test_envs).totals if self.envs.test else None
        inputs = Inputs(state.acting_params, state.origin, np.float32(0))
        rollout = (trajectory, totals, test)
        arguments: Any = (
            state._replace(stored=None),
            state.stored,
            np.True_,
            rollout,
            {},
            self.context.dataset,
            self.clock.plan(0, 0)[1],
        )
        update = Program(self.update, arguments, _UPDATE_LAYOUT)
        return {"update": update, "step": self.acting[0].program(inputs, count, self.mesh)}

    def _open(self, pools: Pools, state: RunState, floats: Floats) -> None:
        first, host = 0, 0 if self.mesh is None else jax.process_index()
        counts = (self.config.num_envs, self.num_test_envs)
        options = self._options(np.float32(self.position(state)[1]), floats)
        for programs, env, count in zip(self.acting, self.envs, counts, strict=False):
            local = count * len(self.devices) // self.config.num_devices
            numbers = first + host * local + np.arange(local, dtype=np.int32)
            like = self.shapes(local // programs.num_parts).spare
            # Each part has some of every device's environments, so that joining moves nothing.
            shares = numbers.reshape(programs.num_devices, programs.num_parts, -1).swapaxes(0, 1)
            for share in map(np.ravel, shares):
                pool = env.open(seeds_at(state.origin, share, int(state.updates)))
                pools.add(programs, pool, share, apart(floats)[0], {} if first else options, like)
            first += count

    def _options(self, step: Any, floats: Floats) -> Floats:
        scheduled = self.jitted(base.Runner.options_at)(step) if self._scheduled.moves else {}
        options = scheduled | apart(floats)[1]
        return options and jax.device_get(options)

    def _rollout(
        self, pools: Pools, state: RunState, update: int, floats: Floats, watch: Stopwatch
    ) -> PyTree:
        def request(params: PyTree, update: int) -> Request:
            arrays = (params, state.origin)
            if self.config.policy_lag or jax.process_count() > 1:  # Acting has fewer devices.
                arrays = local_copy(arrays)
            if self.config.num_actor_devices:  # now, before the learner's device is busy again
                arrays = jax.device_put(arrays, self.acting[0].sharding(SHARED))
            step = np.float32(self.clock.step(update, state.steps))
            return Inputs(*arrays, step, apart(floats)[0], self._options(step, floats)), update

        now = functools.partial(request, state.acting_params, update)
        if self.config.policy_lag:
            goes_on = (update + 1) % self.config.num_updates
            following = request(state.learner.params, update + 1) if goes_on else None
            rollout, acting = pools.collect_ahead(now, following)
        else:
            rollout, acting = pools.collect(*now())
        watch.lap("wait" if self.config.policy_lag else "acting")
        for phase, spent in acting.seconds.items():
            watch.seconds[phase] += spent
        return rollout

    def _to_learner(self, rollout: PyTree) -> PyTree:
        """This host's rollout as its part of the arrays of the whole mesh."""
        if (mesh := self.mesh) is None:
            is_apart = self.config.num_actor_devices
            return jax.device_put(rollout, self.devices[0]) if is_apart else rollout
        local = Mesh(np.array(self.devices), (AXIS,))

        def join(spec: Any, x: Array) -> Array:
            x = jax.device_put(x, NamedSharding(local, spec))
            shape, axis = list(x.shape), len(spec) - 1
            shape[axis] *= mesh.size // local.size
            shards = [shard.data for shard in x.addressable_shards]
            return jax.make_array_from_single_device_arrays(
                tuple(shape), NamedSharding(mesh, spec), shards
            )

        return jax.tree.map(join, jax.tree.broadcast(_ROLLOUT_LAYOUT, rollout), rollout)

    def shapes(self, count: int) -> Collected:
        """Of what `count` environments collect."""

        def collect(state: RunState) -> Collected:
            numbers = jnp.arange(count, dtype=jnp.int32)
            return self.collect(state, self.start(state.origin, numbers))

        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.like)
        return jax.eval_shape(collect, like)

    def _open_and_update(
        self,
        state: RunState,
        stored: PyTree,
        is_new: Array,
        rollout: PyTree,
        floats: Floats,
        data: Any,
        until: Until,
    ) -> tuple[RunState, Array]:
        """The next state, and whether to pause there."""
        state = base.open_interval(state, is_new)._replace(stored=stored)
        state = self.varied(floats, data)._update(state, *rollout)
        return state, self._pauses(state, until)
