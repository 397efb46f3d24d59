"""Runs that differ only in their seeds and float settings, as one program over all devices."""

import contextlib
import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.sharding import NamedSharding
from jaxtyping import PyTree

from jaxrl.core.config import RunConfig
from jaxrl.core.records import is_key
from jaxrl.core.tracing import with_traced
from jaxrl.feeds.clocks import Until
from jaxrl.runners import devices
from jaxrl.runners.base import Advance, Advanced, Runner, RunState, failure_at
from jaxrl.runners.compiled import CompiledRunner
from jaxrl.runners.memory import memory_per_device


def can_be_mapped(runner: Runner, members: Iterable[RunConfig]) -> bool:
    """Whether these runs can be one program, and are at the same step after each update."""
    is_regular = runner.clock.is_steady and all(x.stop_at_return == math.inf for x in members)
    return is_regular and not runner.is_on_host and runner.mesh is None


class MappedRunner(CompiledRunner):
    """Its state has a first axis over runs. `runner` is any one's, and `floats` vary among them."""

    _runs_mesh: Any
    _owners: list[int]  # the run in each slot
    _seeds: np.ndarray
    _values: PyTree

    def __init__(self, runner: Runner, floats: list[str]) -> None:
        vars(self).update(vars(runner))
        self._floats = floats
        self.like = jax.eval_shape(runner.init, jax.random.key(0))
        self._init_jit = jax.jit(self._init_all, static_argnums=0)
        self._advance_jit = jax.jit(self._advance_all, static_argnums=0)

    def most_at_once(self) -> int:
        """As many as fit in half of the memory, if no array of an update were ever freed."""
        advance = partial(self.advance, updates=1, new_interval=jnp.array(True))  # type: ignore[arg-type]
        each, count = _bytes_of(jax.make_jaxpr(advance)(self.like)), jax.local_device_count()
        return max(1, memory_per_device(count) // 2 // each) * count

    def seated(self, size: int, configs: Mapping[int, RunConfig]) -> Self:
        """For a batch of `size`, with `configs` in some of its seats and copies in the others."""
        batch, (mesh, slots) = copy.copy(self), devices.spread_runs(size)
        batch._runs_mesh, batch.seats, taken = mesh, [(x,) for x in configs], list(configs)
        batch._owners = [taken.index(x) if x in configs else 0 for x in slots]
        padded = [configs[taken[owner]] for owner in batch._owners]
        batch._seeds = np.array([x.seed for x in padded], np.uint32)
        batch._values = {n: np.float32([getattr(x, n) for x in padded]) for n in self._floats}  # type: ignore[arg-type]
        return batch

    def first_state(self, restored: list[RunState]) -> RunState:
        """From one state for each run, or from none."""
        if not restored:
            return self._init_jit(self._runs_mesh, self._seeds, self._values)
        states = (restored[i] for i in self._owners)
        stacked = jax.tree.map(lambda *x: (jnp if is_key(x[0]) else np).stack(x), *states)
        return jax.device_put(stacked, NamedSharding(self._runs_mesh, devices.BY_RUN))

    def advance_all(self, state: RunState, count: int, is_new: bool) -> RunState:
        shared = (np.int32(count), np.bool_(is_new))
        return self._advance_jit(self._runs_mesh, state, self._values, *shared)

    @contextlib.contextmanager
    def running(self, state: RunState) -> Iterator[Advance]:
        arguments = (self._runs_mesh, state, self._values, np.int32(1), np.True_)
        compiled, lost = self._advance_jit.lower(*arguments).compile(), set[int]()

        def advance(state: RunState, count: int, is_new: bool, until: Until) -> Advanced:
            after = compiled(state, self._values, np.int32(count), np.bool_(is_new))
            ends = self.each(jax.device_get((after.diverged_at, after.blow_ups)))
            diverged = {
                i: failure_at(self.clock.step(int(update), None), blow_ups)
                for i, (update, blow_ups) in enumerate(ends)
                if update and i not in lost
            }
            lost.update(diverged)
            return Advanced(state if diverged else after, {}, diverged=diverged)

        yield advance

    def _one(self, values: PyTree) -> CompiledRunner:
        return CompiledRunner(with_traced(self.config, values), self.envs, self.context)

    def _init_all(self, mesh: Any, seeds: Any, values: PyTree) -> RunState:
        init = devices.over_runs(lambda seed, x: self._one(x).init(jax.random.key(seed)), mesh)
        return init(seeds, values)

    def _advance_all(self, mesh: Any, state: RunState, values: PyTree, *shared: Any) -> RunState:
        def advance(state: RunState, values: PyTree, *shared: Any) -> RunState:
            return self._one(values).advance(state, *shared)

        return devices.over_runs(advance, mesh, len(shared))(state, values, *shared)


def _bytes_of(jaxpr: Any) -> int:
    return sum(
        sum(x.aval.size * x.aval.dtype.itemsize for x in step.outvars if hasattr(x.aval, "size"))
        + sum(map(_bytes_of, jaxprs_in_params(step.params)))
        for step in jaxpr.eqns
    )
