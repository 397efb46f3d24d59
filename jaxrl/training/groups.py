"""A group of runs that advance as one: a single run, or many as one program over all devices."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.sharding import NamedSharding
from jaxtyping import PyTree

from jaxrl.core.config.options import value_of
from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.tracing import Floats
from jaxrl.core.records import Row, is_key
from jaxrl.core.trees import copied
from jaxrl.envs.hosted import HostEnv
from jaxrl.feeds.clocks import Until
from jaxrl.networks.policy import Policy
from jaxrl.ops.kernels.sparse import select
from jaxrl.training.evaluation import score_run
from jaxrl.training.memory import memory_per_device
from jaxrl.training.runners import compiled, devices
from jaxrl.training.runners.base import Advanced, Runner, Running, RunState, failure_at, first_state

Seat = tuple[int, ...]  # the index of a run in a group's arrays, which is empty if it is alone


class Seated(NamedTuple):
    """One run's state, where it lies."""

    state: RunState
    seat: Seat = ()


class Group:
    """One run. `runner` may be another's, whose config differs in its seed and these `floats`.

    Their values may be changed between chunks.
    """

    def __init__(self, runner: Runner, config: RunConfig, floats: Iterable[str] = ()) -> None:
        self.runner, self.configs, self.seats = runner, [config], list[Seat]([()])
        given: Floats = {name: np.float32(value_of(config, name)) for name in floats}
        self.floats = runner.free_floats(config) | given

    def init(self, starts: Sequence[Seated | None]) -> RunState:
        """A state of its own, in which each run goes on from its start, or is new without one."""
        if start := starts[0]:
            state = self.runner.place(start.state)
            return copied(state) if isinstance(start.state.updates, jax.Array) else state
        key = jax.random.key(self.configs[0].seed)
        lowered = self.runner.jitted(first_state).lower(key, self.floats)
        with ThreadPoolExecutor(1, "jaxrl-compiler") as pool:
            compiling = pool.submit(lowered.compile)
            self.runner.compile_ahead(lowered.out_info, self.floats)
        return self.runner.place(compiling.result()(key, self.floats))

    def running(self, state: RunState) -> AbstractContextManager[Running]:
        return self.runner.running(state, self.floats)

    def each(self, tree: PyTree) -> list[PyTree]:
        """Each run's own part, of a part of the state that is in the host's memory."""
        return [jax.tree.map(lambda x, at=at: x[at] if at else x, tree) for at in self.seats]

    def policies(self, state: RunState) -> list[Policy]:
        params = self.each(jax.tree.map(devices.fetch, state.learner.params))
        return [self.runner.policy(jax.device_put(x), self.floats) for x in params]

    def score(self, index: int, policy: Policy, episodes: int) -> Row:
        """The evaluation of one run, which `jaxrl eval` would repeat exactly."""
        means = _scores(self.runner, policy, self.configs[index].seed, episodes)
        return {name: float(x) for name, x in means.items()}

    def scores(self, state: RunState, episodes: int) -> list[Row]:
        """Those of all runs at once, which is quicker and may round otherwise."""
        return [self.score(i, x, episodes) for i, x in enumerate(self.policies(state))]


class MappedGroup(Group):
    """Its state has a first axis over `size` seats. `configs` take some, and copies fill the rest.

    A program rounds differently for another `size`.
    """

    def __init__(
        self, runner: Runner, configs: Mapping[int, RunConfig], floats: Iterable[str], size: int
    ) -> None:
        self.runner, self.configs, self.seats = runner, [*configs.values()], [(x,) for x in configs]
        (self._mesh, slots), taken = devices.spread_runs(size), list(configs)
        self._owners = [taken.index(x) if x in configs else 0 for x in slots]
        padded = [self.configs[owner] for owner in self._owners]
        self._seeds = np.array([x.seed for x in padded], np.uint32)
        self.floats = {n: np.array([getattr(x, n) for x in padded], np.float32) for n in floats}

    def init(self, starts: Sequence[Seated | None]) -> RunState:
        """Runs that lie in the state of another group of this size never leave the devices."""
        sharding = NamedSharding(self._mesh, devices.BY_RUN)
        new = stacked = None
        if None in starts:
            init = self.runner.jitted(_init_all, static_argnums=0)
            new = init(self._mesh, self._seeds, self.floats)
        if alone := {i: x.state for i, x in enumerate(starts) if x and not x.seat}:
            padded = (alone.get(owner, alone[min(alone)]) for owner in self._owners)
            stacked = jax.tree.map(lambda *x: (jnp if is_key(x[0]) else np).stack(x), *padded)
            stacked = jax.device_put(stacked, sharding)
        sources = [
            start if start and start.seat else Seated(stacked if start else new, seat)  # type: ignore[arg-type]
            for start, seat in zip(starts, self.seats, strict=True)
        ]
        state, slots = sources[0].state, np.arange(len(self._owners))
        for source in {id(x.state): x.state for x in sources}.values():
            rows, is_taken = slots.copy(), np.zeros(len(slots), bool)
            for seat, own in zip(self.seats, sources, strict=True):
                if own.state is source:
                    rows[seat], is_taken[seat] = own.seat[0], True
            if source is not state or (rows != slots).any():
                state = jax.device_put(_taken(state, source, rows, is_taken), sharding)
        return state

    @contextlib.contextmanager
    def running(self, state: RunState) -> Iterator[Running]:
        program = self.runner.jitted(_advance_all, static_argnums=0)
        data = devices.replicated(self.runner.context.dataset, self._mesh)
        program = program.lower(
            self._mesh, state, self.floats, np.int32(1), np.True_, data
        ).compile()
        lost: set[int] = set()

        def advance(state: RunState, count: int, is_new: bool, until: Until) -> Advanced:
            after = program(state, self.floats, np.int32(count), np.bool_(is_new), data)
            ends = self.each(jax.device_get((after.diverged_at, after.blow_ups)))
            diverged = {
                i: failure_at(self.runner.clock.step(int(update), None), blow_ups)
                for i, (update, blow_ups) in enumerate(ends)
                if update and i not in lost
            }
            lost.update(diverged)
            return Advanced(state if diverged else after, {}, diverged=diverged)

        yield Running(advance)

    def scores(self, state: RunState, episodes: int) -> list[Row]:
        if isinstance(self.runner.scored_env, HostEnv):
            return super().scores(state, episodes)
        score = self.runner.jitted(_score_all, static_argnums=(0, 1))
        means = jax.device_get(score(self._mesh, episodes, state.learner.params, self._seeds))
        return [{name: float(x) for name, x in own.items()} for own in self.each(means)]


def can_be_mapped(runner: Runner, members: Iterable[RunConfig] = ()) -> bool:
    """Whether these runs can be one program, and are at the same step after each update."""
    is_regular = runner.clock.is_steady and all(x.stop_at_return == math.inf for x in members)
    return is_regular and not runner.is_on_host and runner.mesh is None


def most_mapped(runner: Any) -> int:
    """As many runs as fit in half of the memory, if no array of an update were ever freed."""
    update = jax.make_jaxpr(lambda state: runner.advance(state, 1, jnp.array(True)))(runner.like)
    count = jax.local_device_count()
    return max(1, memory_per_device(count) // 2 // _bytes_of(update)) * count


def _scores(runner: Runner, policy: Policy, seed: Any, episodes: int) -> Any:
    return score_run(policy, runner.scored_env, seed, episodes, runner.config.log_info)


def _init_all(runner: Runner, mesh: Any, seeds: Any, floats: Floats) -> RunState:
    def init(seed: Any, floats: Floats) -> RunState:
        return first_state(runner, jax.random.key(seed), floats)

    return devices.over_runs(init, mesh)(seeds, floats)


def _advance_all(runner: Any, mesh: Any, state: RunState, floats: Floats, *shared: Any) -> RunState:
    def advance(state: RunState, floats: Floats, count: Any, is_new: Any, data: Any) -> RunState:
        return compiled.advance(runner, state, count, is_new, None, floats, data)

    return devices.over_runs(advance, mesh, len(shared))(state, floats, *shared)


def _score_all(runner: Runner, mesh: Any, episodes: int, params: PyTree, seeds: Any) -> Any:
    def score(params: PyTree, seed: Any) -> Any:
        return _scores(runner, runner.policy(params), seed, episodes)

    return devices.over_runs(score, mesh)(params, seeds)


@jax.jit
def _taken(state: RunState, source: RunState, rows: Any, is_taken: Any) -> RunState:
    return select(is_taken, jax.tree.map(lambda x: x[rows], source), state)


def _bytes_of(jaxpr: Any) -> int:
    return sum(
        sum(x.aval.size * x.aval.dtype.itemsize for x in step.outvars if hasattr(x.aval, "size"))
        + sum(map(_bytes_of, jaxprs_in_params(step.params)))
        for step in jaxpr.eqns
    )
