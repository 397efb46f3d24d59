"""Playing host environments: a Python loop around one jitted step."""

import collections
import functools
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, SingleDeviceSharding
from jaxtyping import Array, PyTree

from jaxrl.core.errors import DivergedError
from jaxrl.core.records import BY_ROW, TimeStep, Trajectory
from jaxrl.envs.blow_ups import is_finite
from jaxrl.envs.hosted import HostEnv, Pool
from jaxrl.feeds.feed import Actors
from jaxrl.kernels.sparse import select
from jaxrl.learning.algorithm import Algorithm
from jaxrl.runners import playing
from jaxrl.runners.base import Program
from jaxrl.runners.devices import AXIS, BY_COLUMN, BY_ENV, SHARED, per_device
from jaxrl.runners.playing import Choice, Inputs
from jaxrl.runners.streams import seeds_at

TRAJECTORY_LAYOUT = Trajectory._make([BY_COLUMN] * BY_ROW + [BY_ENV] * 4)

_LOOP = (BY_COLUMN, SHARED, BY_ENV, BY_ENV)  # the choices so far, the row, the carries and stacks
_ACT_LAYOUTS = (*_LOOP, SHARED, BY_ENV), (*_LOOP, BY_ENV)
_SIGNALS = ("float32", "bool", "bool", "bool", "float32", "bool")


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


class Collector:
    """The programs that act for one group of environments, on some of this host's devices.

    Each step writes its row into buffers on the device, so an observation is sent there once. Of
    a stack of frames only the newest is sent, and the device keeps the `stack` that it joins.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        env: HostEnv,
        devices: list[Any],
        *,
        timeout_is_terminal: bool,
        keeps_observations: bool,
        num_parts: int,
    ) -> None:
        def program(function: Any, inputs: Any, outputs: Any, **options: Any) -> Any:
            mapped = per_device(function, mesh if mesh.size > 1 else None, inputs, outputs)
            return jax.jit(mapped, out_shardings=jax.tree.map(self.sharding, outputs), **options)

        def finish(stack: Any, sent: PyTree, signals: Array) -> PyTree:
            outcomes, last = _unpack(None, signals), self._timestep(stack, sent, signals[-1])
            return playing.signals_of(outcomes, timeout_is_terminal), outcomes, last

        def ends(carry: PyTree, *after: PyTree) -> Array:
            return playing.interrupted(self.actor, carry, self._timestep(*after)).terminated

        self.actor, self.length, self.spec = algorithm.actor, algorithm.feed.stretch, env.spec
        self.keeps_observations, mesh = keeps_observations, Mesh(np.array(devices), (AXIS,))
        # A mesh is part of an array's type, so one of a single device would have all traced again.
        alone = SingleDeviceSharding(devices[0])
        self.sharding = lambda spec: NamedSharding(mesh, spec) if mesh.size > 1 else alone
        self.num_devices, self.num_parts = len(devices), num_parts
        self.is_remote = devices != jax.local_devices()[:1] or devices[0].platform != "cpu"
        # A CPU reads the host's memory where it is.
        self._num_logged, self._frame_stack = (
            len(env.logged),
            env.frame_stack if self.is_remote else 1,
        )

        self.start = program(self._new_actors, BY_ENV, BY_ENV)
        self.stack = program(self._blank_stack, BY_ENV, BY_ENV)
        parts = ([TRAJECTORY_LAYOUT] * num_parts, BY_ENV)
        self.join = program(_joined, parts, (TRAJECTORY_LAYOUT, BY_ENV))
        self.begin = program(self._blank_rows, (SHARED, BY_ENV), _LOOP[:2])
        self.act = program(self._act_and_record, *_ACT_LAYOUTS, donate_argnums=0)
        self.ends = program(ends, (BY_ENV,) * 4, BY_ENV)
        self.finish = program(finish, (BY_ENV, BY_ENV, BY_COLUMN), (BY_COLUMN, BY_COLUMN, BY_ENV))
        self.jitted = functools.cache(functools.partial(jax.jit, donate_argnums=0))

    def zeros(self, like: Trajectory | None) -> Trajectory | None:
        if like is None:
            return None
        like = like if self.keeps_observations else like._replace(observation=None)
        layout = jax.tree.map(self.sharding, TRAJECTORY_LAYOUT)
        return jax.jit(lambda: jax.tree.map(jnp.zeros_like, like), out_shardings=layout)()

    def program(self, inputs: Inputs, count: int, mesh: Any) -> Program:
        """One step of `count` environments that are spread over `mesh`."""

        def arguments(inputs: Inputs) -> tuple[Any, ...]:
            actors, fixed = self._new_actors(jnp.arange(count)), (inputs, jnp.int32(0))
            stack, now = self._blank_stack(actors.number), self._blank_now(actors.number)
            return *self._blank_rows(fixed, actors), actors.carry, stack, fixed, now

        act = jax.jit(per_device(self._act_and_record, mesh, *_ACT_LAYOUTS), donate_argnums=0)
        return Program(act, jax.eval_shape(arguments, inputs), _ACT_LAYOUTS[0])

    def to_send(self, observation: PyTree) -> PyTree:
        if self._frame_stack == 1:
            return observation
        return observation[:, -(observation.shape[1] // self._frame_stack) :]

    def _timestep(self, stack: Any, sent: PyTree, signals: Array) -> TimeStep:
        now = _unpack(sent, signals)
        if stack is None:
            return now
        filled = jnp.concatenate([sent] * (self._frame_stack - 1), 1)
        older = select(now.first, filled, stack[:, sent.shape[1] :])
        return now._replace(observation=jnp.concatenate([older, sent], 1))

    def _new_actors(self, numbers: Array) -> Actors:
        """Of a timestep, a feed needs only the shape of its `info`."""
        info = _unpack(*self._blank_now(numbers)[1:]).info
        timestep = None if info is None else TimeStep._make([None] * 7 + [info])
        return playing.init_actors(self.actor, numbers, None, timestep)

    def _blank_stack(self, numbers: Array) -> Any:
        return None if self._frame_stack == 1 else self.spec.blank_observation(len(numbers))

    def _blank_now(self, numbers: Array) -> tuple[Array, PyTree, Array]:
        signals = jnp.zeros((len(numbers), len(_SIGNALS) + self._num_logged), jnp.float32)
        return numbers, self.to_send(self.spec.blank_observation(len(numbers))), signals

    def _blank_rows(self, fixed: PyTree, actors: Actors) -> tuple[Choice, Array]:
        row, stack = jnp.int32(0), self._blank_stack(actors.number)
        now = self._blank_now(actors.number)
        like, *_ = jax.eval_shape(self._choose, row, actors.carry, stack, fixed, now)
        return jax.tree.map(lambda x: jnp.zeros((self.length, *x.shape), x.dtype), like), row

    def _choose(self, row: Array, carry: PyTree, stack: Any, fixed: PyTree, now: PyTree) -> PyTree:
        (inputs, index), numbers, timestep = fixed, now[0], self._timestep(stack, *now[1:])
        at = playing.position_at(index, self.length, row)
        choice, carry = playing.choose(self.actor, inputs, numbers, carry, timestep, at)
        choice = choice if self.keeps_observations else choice._replace(observation=None)
        return choice, carry, None if stack is None else timestep.observation

    def _act_and_record(self, choices: Choice, row: Array, *others: PyTree) -> PyTree:
        choice, *kept = self._choose(row, *others)
        choices = jax.tree.map(
            lambda rows, x: lax.dynamic_update_index_in_dim(rows, x, row, 0), choices, choice
        )
        return choices, row + 1, *kept, jax.vmap(self.spec.env_action)(choice.action)


class HostPlayer:
    """The `Player` of a running pool. Setting `stop` abandons a stretch."""

    inputs: Inputs  # These two are set for each rollout.
    watch: Stopwatch

    def __init__(
        self, collector: Collector, pool: Pool, numbers: np.ndarray, stop: threading.Event
    ) -> None:
        self._collector, self._pool, self._stop = collector, pool, stop
        self._timestep, self._is_over, self._stack = pool.reset(), None, collector.stack(numbers)

    def play(self, actors: Actors, index: int) -> playing.Played:
        run, watch, carry, timestep = self._collector, self.watch, actors.carry, self._timestep
        fixed = (self.inputs, np.int64(index).astype(np.int32))
        fixed = jax.device_put(fixed, run.sharding(SHARED)) if run.is_remote else fixed
        (choices, row), stack = run.begin(fixed, actors), self._stack
        signals, outcomes, by_env = _pack(timestep), [], run.sharding(BY_ENV)
        for _ in range(run.length):
            if self._stop.is_set():
                raise CancelledError
            now = (actors.number, run.to_send(timestep.observation), signals)
            if run.is_remote:  # On a CPU, the call itself takes a NumPy array for less.
                now = jax.device_put(now, by_env)
            watch.lap("transfer")
            choices, row, carry, stack, action = run.act(choices, row, carry, stack, fixed, now)
            action = jax.tree.map(np.asarray, action)
            watch.lap("act")
            if not is_finite(action):  # A physics engine may abort the process on a NaN.
                raise DivergedError(0)
            timestep = self._pool.step(action)
            watch.lap("step")
            if run.actor.interrupts is not None:
                sent = run.to_send(timestep.observation)
                ends: Any = np.asarray(run.ends(carry, stack, sent, _pack(timestep)))
                self._pool.interrupt(ends)
                timestep = timestep._replace(terminated=ends, truncated=timestep.truncated & ~ends)
            outcomes.append(signals := _pack(timestep))
            if self._is_over is not None:
                self._is_over |= timestep.last
                if self._is_over.all():
                    break
        outcomes += [signals] * (run.length - len(outcomes))
        rows, after, last = run.finish(stack, run.to_send(timestep.observation), np.stack(outcomes))
        self._timestep, self._stack = timestep, stack
        trajectory = Trajectory._make((*choices, *rows, actors.carry, carry, last, None))
        return actors._replace(carry=carry), trajectory, after

    def restart(self, actors: Actors, update: int) -> tuple[Self, Actors]:
        numbers = np.asarray(actors.number)
        self._pool.reseed(seeds_at(self.inputs.origin, numbers, update))
        self._timestep, self._is_over = self._pool.reset(), np.zeros(len(numbers), bool)  # type: ignore[assignment]
        return self, self._collector.start(numbers)

    def apply(self, function: Callable[..., Any], *arguments: PyTree) -> Any:
        return self._collector.jitted(function)(*arguments)

    def repeat(self, goes_on: Callable[..., Any], step: Callable[..., Any], start: Any) -> Any:
        while goes_on(start):
            start = step(start)
        return start


def _joined(trajectories: list[Trajectory], totals: list[PyTree]) -> PyTree:
    """Each device puts its own shares of the pool's parts side by side."""

    def join(axis: int, parts: Iterable[PyTree]) -> PyTree:
        return jax.tree.map(lambda *x: jnp.concatenate(x, axis), *parts)

    rows, rest = (
        join(1, (x[:BY_ROW] for x in trajectories)),
        join(0, (x[BY_ROW:] for x in trajectories)),
    )
    return Trajectory(*rows, *rest), join(0, totals)


def _pack(timestep: TimeStep) -> np.ndarray:
    """All but the observation as one array `[B, signals]`, since each transfer has a fixed cost."""
    _, reward, first, terminated, truncated, _, life_lost, info = timestep
    life_lost = terminated if life_lost is None else life_lost
    columns = [reward, first, terminated, truncated, timestep.raw_reward, life_lost]
    return np.array(columns if info is None else [*columns, *info.T], np.float32).T


def _unpack(observation: PyTree, signals: Array) -> TimeStep:
    columns = zip(_SIGNALS, jnp.moveaxis(signals, -1, 0), strict=False)
    timestep = TimeStep(observation, *(x.astype(dtype) for dtype, x in columns))
    info = signals[..., len(_SIGNALS) :]
    return timestep._replace(info=info if info.size else None)
