"""The jitted programs that act for host environments."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, SingleDeviceSharding
from jaxtyping import Array, PyTree

from jaxrl.core.config.tracing import Floats
from jaxrl.core.records import BY_ROW, TimeStep, Trajectory
from jaxrl.envs.hosted import HostEnv
from jaxrl.feeds.feed import ActorStates
from jaxrl.ops.kernels.sparse import select
from jaxrl.training.learning.actors import Actor
from jaxrl.training.runners import playing
from jaxrl.training.runners.base import Program
from jaxrl.training.runners.devices import AXIS, BY_COLUMN, BY_ENV, SHARED, per_device
from jaxrl.training.runners.playing import Choice, Inputs

TRAJECTORY_LAYOUT = Trajectory._make([BY_COLUMN] * BY_ROW + [BY_ENV] * 4)

FIRST = 1  # among the signals

_SIGNALS = ("float32", "bool", "bool", "bool", "float32", "bool")


class ActingPrograms:
    """The programs that act for one group of environments, on some of this host's devices.

    Each step writes its row into buffers on the device, so an observation is sent there once. Of
    a stack of frames only the newest is sent, and the device keeps the `stack` that it joins.
    Where environments may wait, each has its own `row`, and one that waits keeps it and its carry.
    """

    def __init__(
        self,
        actor_with: Callable[[Floats], Actor],
        env: HostEnv,
        devices: list[Any],
        rules: playing.Rules,
        *,
        keeps_observations: bool,
        num_parts: int,
    ) -> None:
        def program(function: Any, inputs: Any, outputs: Any, **options: Any) -> Any:
            mapped = per_device(function, mesh if mesh.size > 1 else None, inputs, outputs)
            return jax.jit(mapped, out_shardings=jax.tree.map(self.sharding, outputs), **options)

        def finish(stack: Any, sent: PyTree, signals: Array, table: Array) -> PyTree:
            outcomes, last = _unpack(None, table), self._timestep(stack, sent, signals)
            return playing.signals_of(outcomes, rules.timeout_is_terminal), outcomes, last

        def ends(floats: Floats, carry: PyTree, *after: PyTree) -> Array:
            return playing.interrupted(actor_with(floats), carry, self._timestep(*after)).terminated

        self._actor_with, self.length, self.spec = actor_with, rules.length, env.spec
        self.may_interrupt = actor_with({}).interrupts is not None
        self.keeps_observations, mesh = keeps_observations, Mesh(np.array(devices), (AXIS,))
        # A mesh is part of an array's type, so one of a single device would have all traced again.
        alone = SingleDeviceSharding(devices[0])
        self.sharding = lambda spec: NamedSharding(mesh, spec) if mesh.size > 1 else alone
        self.num_devices, self.num_parts = len(devices), num_parts
        self.is_remote = devices != jax.local_devices()[:1] or devices[0].platform != "cpu"
        # A CPU reads the host's memory where it is.
        self._frame_stack = env.frame_stack if self.is_remote else 1
        self._num_logged, self._may_wait = len(env.logged), env.may_wait
        # The choices so far, the row, the carries and the stacks.
        loop = (BY_COLUMN, BY_ENV if env.may_wait else SHARED, BY_ENV, BY_ENV)
        self._act_layouts = (*loop, SHARED, BY_ENV), (*loop, BY_ENV)

        self.start = program(self._new_actors, (SHARED, BY_ENV), BY_ENV)
        self.stack = program(self._blank_stack, BY_ENV, BY_ENV)
        parts = ([TRAJECTORY_LAYOUT] * num_parts, BY_ENV)
        self.join = program(_joined, parts, (TRAJECTORY_LAYOUT, BY_ENV))
        self.begin = program(self._blank_rows, (SHARED, BY_ENV), loop[:2])
        # A single row is not written in place, so that one blank serves every stretch.
        self.keeps_blank = self.length == 1
        donated = () if self.keeps_blank else 0
        self.act = program(self._act_and_record, *self._act_layouts, donate_argnums=donated)
        self.ends = program(ends, (SHARED, *[BY_ENV] * 4), BY_ENV)
        self.finish = program(finish, (*[BY_ENV] * 3, BY_COLUMN), (BY_COLUMN, BY_COLUMN, BY_ENV))
        self.jitted = functools.cache(functools.partial(jax.jit, donate_argnums=0))

    def zeros(self, like: Trajectory | None) -> Trajectory | None:
        if like is None:
            return None
        like = like if self.keeps_observations else like._replace(observation=None)
        layout = jax.tree.map(self.sharding, TRAJECTORY_LAYOUT)
        layout = jax.tree.broadcast(layout, like)
        return jax.tree.map(lambda at, x: jnp.zeros(x.shape, x.dtype, device=at), layout, like)

    def program(self, inputs: Inputs, count: int, mesh: Any) -> Program:
        """One step of `count` environments that are spread over `mesh`."""

        def arguments(inputs: Inputs) -> tuple[Any, ...]:
            actors, fixed = self._new_actors({}, jnp.arange(count)), (inputs, jnp.int32(0))
            stack, now = self._blank_stack(actors.number), self._blank_now(actors.number)
            return *self._blank_rows(fixed, actors), actors.carry, stack, fixed, now

        act = jax.jit(per_device(self._act_and_record, mesh, *self._act_layouts), donate_argnums=0)
        return Program(act, jax.eval_shape(arguments, inputs), self._act_layouts[0])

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

    def _new_actors(self, floats: Floats, numbers: Array) -> ActorStates:
        """Of a timestep, a feed needs only the shape of its `info`."""
        info = _unpack(*self._blank_now(numbers)[1:3]).info
        timestep = None if info is None else TimeStep._make([None] * 7 + [info])
        return playing.init_actors(self._actor_with(floats), numbers, None, timestep)

    def _blank_stack(self, numbers: Array) -> Any:
        return None if self._frame_stack == 1 else self.spec.blank_observation(len(numbers))

    def _blank_now(self, numbers: Array) -> tuple[Array, PyTree, Array, Array | None]:
        signals = jnp.zeros((len(numbers), len(_SIGNALS) + self._num_logged), jnp.float32)
        waiting = jnp.zeros(len(numbers), bool) if self._may_wait else None
        return numbers, self.to_send(self.spec.blank_observation(len(numbers))), signals, waiting

    def _blank_rows(self, fixed: PyTree, actors: ActorStates) -> tuple[Choice, Array]:
        row = jnp.zeros_like(actors.number) if self._may_wait else jnp.int32(0)
        stack, now = self._blank_stack(actors.number), self._blank_now(actors.number)
        like, *_ = jax.eval_shape(self._choose, row, actors.carry, stack, fixed, now)
        return jax.tree.map(lambda x: jnp.zeros((self.length, *x.shape), x.dtype), like), row

    def _choose(self, row: Array, carry: PyTree, stack: Any, fixed: PyTree, now: PyTree) -> PyTree:
        (inputs, index), numbers, timestep = fixed, now[0], self._timestep(stack, *now[1:3])
        at, actor = playing.position_at(index, self.length, row), self._actor_with(inputs.floats)
        choice, carry = playing.choose(actor, inputs, numbers, carry, timestep, at)
        choice = choice if self.keeps_observations else choice._replace(observation=None)
        return choice, carry, None if stack is None else timestep.observation

    def _act_and_record(self, choices: Choice, row: Array, before: PyTree, *others: Any) -> PyTree:
        def put(rows: Array, x: Array) -> Array:
            if waiting is None:
                return lax.dynamic_update_index_in_dim(rows, x, row, 0)
            return rows.at[row, jnp.arange(len(row))].set(x, mode="drop")

        (choice, carry, stack), waiting = self._choose(row, before, *others), others[-1][-1]
        choices, action = jax.tree.map(put, choices, choice), choice.action
        if waiting is not None:
            row, carry = row - waiting, select(waiting, before, carry)
        return choices, row + 1, carry, stack, jax.vmap(self.spec.env_action)(action)


def _joined(trajectories: list[Trajectory], totals: list[PyTree]) -> PyTree:
    """Each device puts its own shares of the pool's parts side by side."""

    def join(axis: int, parts: Iterable[PyTree]) -> PyTree:
        return jax.tree.map(lambda *x: jnp.concatenate(x, axis), *parts)

    rows, rest = (
        join(1, (x[:BY_ROW] for x in trajectories)),
        join(0, (x[BY_ROW:] for x in trajectories)),
    )
    return Trajectory(*rows, *rest), join(0, totals)


def pack(timestep: TimeStep) -> np.ndarray:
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
