"""What the two runners share: a run's state, its devices, and an update from a rollout."""

import abc
import functools
import types
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt32

from jaxrl.core.config.options import apart
from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.tracing import Floats, free_floats, with_traced
from jaxrl.core.errors import DivergedError
from jaxrl.core.records import Context, Metrics, Packed, Trajectory
from jaxrl.core.trees import dotted
from jaxrl.envs.moving import moved
from jaxrl.feeds.clocks import Until
from jaxrl.feeds.feed import ActorStates, Collected, EpisodeTotals
from jaxrl.networks.policy import Policy, at_home
from jaxrl.ops.masking import masked, sum_devices
from jaxrl.training.learning.actors import Actor
from jaxrl.training.learning.scheduling import Scheduled
from jaxrl.training.runners import devices
from jaxrl.training.runners.devices import BY_ENV, SHARED
from jaxrl.training.runners.playing import (
    CompiledPlayer,
    Inputs,
    Rules,
    compiled_form,
    init_actors,
    player_of,
)
from jaxrl.training.runners.streams import LEARN, START, WEIGHTS, Origin, key_at, origin_of
from jaxrl.training.runners.summary import RunningReturn, Summary

# Page's cumulative sum: a run stops once its blow-ups are this many ahead of that share of steps.
_MOST_BLOW_UPS, _ALLOWED_SHARE = 20, 0.02


class Envs(NamedTuple):
    """Both compiled, or both on the host."""

    train: Any
    test: Any = None


class RunState(NamedTuple):
    """All of a run. `BY_ENV_FIELDS` are split over devices, and the rest is the same on each."""

    learner: Any
    actors: Any  # None on the host runner, whose environments cannot be stored
    origin: Origin
    updates: Int[Array, ""]
    diverged_at: Int[Array, ""]  # the first update with a non-finite loss, or 0
    blow_ups: Float[Array, ""]  # recent ones, beyond the share of steps that is allowed
    summary: Summary
    lagged_params: PyTree  # from before the latest update, if policy_lag = 1
    test_actors: ActorStates | None
    test_summary: Summary | None
    running_return: RunningReturn
    steps: UInt32[Array, ""] | None  # the clock's, where they do not follow from `updates`
    stored: PyTree  # the feed's, by environment

    @property
    def logged(self) -> tuple[Summary, Summary | None, RunningReturn]:
        """The arguments of `report`."""
        return self.summary, self.test_summary, self.running_return

    @property
    def acting_params(self) -> PyTree:
        return self.learner.params if self.lagged_params is None else self.lagged_params


LEARNER = "state.learner"  # in a checkpoint
BY_ENV_FIELDS = ("actors", "test_actors", "stored")
LAYOUT = RunState._make(BY_ENV if name in BY_ENV_FIELDS else SHARED for name in RunState._fields)


class Advanced(NamedTuple):
    """With a `failure`, `state` is the last good one, and nothing can advance from it.

    The same holds for each run that has `diverged`, while any others can go on.
    """

    state: RunState
    seconds: dict[str, float]  # by phase
    failure: BaseException | None = None
    diverged: Mapping[int, DivergedError] = {}  # by a run's place in its group


class Running(NamedTuple):
    """A runner that has compiled, and started whatever it takes to advance."""

    # From a state, the most updates, whether they open a log interval, and limits.
    advance: Callable[[RunState, int, bool, Until], Advanced]
    # The replay buffer for a state, which a later update may have taken over and written to.
    buffer_of: Callable[[RunState], PyTree] = lambda state: state.stored


class Program(NamedTuple):
    """A jitted function, with the shapes of its arguments and how they lie over the devices."""

    function: Any
    arguments: tuple[Any, ...]
    layout: tuple[Any, ...]


class Runner(abc.ABC):
    """With `context.axis_name` the caller maps it over devices. Without, it makes its own mesh."""

    phases: tuple[str, ...] = ()  # the metrics that time a log interval
    is_on_host = False

    options: Floats = {}  # noqa: RUF012  # of the environment, in place of the config's

    def __init__(self, config: RunConfig, envs: Envs, context: Context, mesh: Any = None) -> None:
        self.config, self.envs, self.mesh = config, envs, None
        self._another: Any = partial(type(self), envs=envs, mesh=mesh)
        self._given = context
        self._jitted: dict[Any, Any] = {}
        if context.axis_name is None and config.num_devices > 1:
            self.mesh = mesh or devices.make_mesh(config.num_devices)
            context = context._replace(axis_name=devices.AXIS)
        self.context, self.axis_name = context, context.axis_name
        self._scheduled = Scheduled(config, context)
        self.algorithm = self._scheduled.algorithm
        self.clock = self.algorithm.feed.clock(config)
        self.num_test_envs = config.test_group_size if envs.test else 0
        # `init` traces these to find the shapes of a state, and `advance` reuses those traces.
        self._player = self._player_of(envs.train)
        self._learn = partial(jax.jit(partial(_learn, self), inline=True), {}, None)
        self._settings: Floats = {}  # in place of those that `_player` was made with

    @abc.abstractmethod
    def running(self, state: RunState, floats: Floats) -> AbstractContextManager[Running]:
        """Other `floats` need no new compile."""

    @abc.abstractmethod
    def programs(self) -> dict[str, Program]:
        """What `running` compiles for each "update" and, on the host, for each "step"."""

    def compile_ahead(self, like: RunState, floats: Floats) -> None:  # noqa: B027
        """Compile whatever `running` will that needs only a state's shapes."""

    @functools.cached_property
    def data(self) -> Any:
        """The dataset on the devices. As a program's argument, it is not compiled into that."""
        return devices.replicated(self.context.dataset, self.mesh)

    @property
    def scored_env(self) -> Any:
        return getattr(self.envs.train, "scored", self.envs.train)

    def free_floats(self, config: RunConfig) -> Floats:
        """Those that its programs take as arguments. On the host, every step would pay for them."""
        return {} if self.is_on_host else free_floats(config)

    def varied(self, floats: Floats, data: Any = None) -> Self:
        """This runner within a program that takes some settings, options or `data` as arguments."""
        if not floats and data is None:
            return self
        settings, options = apart(floats)
        context = self._given if data is None else self._given._replace(dataset=data)
        runner = self._another(with_traced(self.config, settings), context=context)
        runner.options = self.options | options
        runner._player, runner._settings = self._player, self._settings | settings
        runner._learn = partial(self._learn.func, runner._settings, data)
        return runner

    def actor_with(self, floats: Floats) -> Actor:
        return self.varied(floats).algorithm.actor

    def options_at(self, step: Any) -> Floats:
        return self._scheduled.options_at(step) | self.options

    def jitted(self, function: Callable[..., Any], **options: Any) -> Any:
        """`function`, with this runner as its first argument. It compiles once for each runner."""
        if function not in self._jitted:
            self._jitted[function] = jax.jit(types.MethodType(function, self), **options)
        return self._jitted[function]

    @functools.cached_property
    def like(self) -> RunState:
        """The shapes of a state."""
        floats = self.free_floats(self.config)
        return jax.eval_shape(self.jitted(first_state), jax.random.key(0), floats)

    def init(self, key: PRNGKeyArray) -> RunState:
        return devices.per_device(self._init, self.mesh, SHARED, LAYOUT)(key)

    def collect(self, state: RunState, actors: ActorStates, spare: Any = None) -> Collected:
        """The data of the next update, within a program. On the host it has the right shapes."""
        spare = spare or self.blank(state, actors)
        return self.algorithm.feed.collect(self._playing(state), actors, state.updates, spare)

    def blank(self, state: RunState, actors: ActorStates) -> Trajectory | None:
        return self.algorithm.feed.blank(self._playing(state), actors, state.updates)

    def start(self, origin: Origin, numbers: Array, *, is_test: bool = False) -> ActorStates:
        options = {} if is_test else self.options_at(jnp.float32(0))
        env = compiled_form(self.envs.test if is_test else self.envs.train)
        started = moved(env, options).reset(key_at(origin, START, numbers, 0))
        return init_actors(self.algorithm.actor, numbers, *started)

    def policy(self, params: PyTree, floats: Floats | None = None) -> Policy:
        name = None if self.context.has_own_env else self.config.env
        options = self.options | apart(floats or {})[1]
        return at_home(self.algorithm.actor.policy(params), name, self.config.env_options, options)

    def place(self, state: RunState) -> RunState:
        """Give each device its share of a whole state, which every host has in its own memory."""
        if self.mesh is None:
            return jax.device_put(state)
        return jax.tree.map(
            partial(devices.spread, self.mesh), jax.tree.broadcast(LAYOUT, state), state
        )

    def position(self, state: RunState) -> tuple[int, int]:
        """The updates and the steps so far."""
        updates, counted = jax.device_get((state.updates, state.steps))
        return int(updates), int(self.clock.step(int(updates), counted))

    def failure(self, state: RunState) -> DivergedError:
        """Of a state that has diverged."""
        step = self.position(state._replace(updates=state.diverged_at))[1]
        return failure_at(step, state.blow_ups)

    def step(self, state: RunState) -> Array:
        dtype = self.clock.dtype
        return self.clock.step(state.updates.astype(dtype), state.steps).astype(dtype)

    def _player_of(self, env: Any) -> Callable[[Actor, Inputs], CompiledPlayer]:
        rules = Rules(
            self.algorithm.feed.stretch,
            self.config.timeout_is_terminal,
            self.config.resets_per_rollout,
        )
        return player_of(self.actor_with, compiled_form(env), rules)

    def _playing(self, state: RunState, tester: Any = None) -> CompiledPlayer:
        step = self.step(state).astype(jnp.float32)
        options = {} if tester else self.options_at(step)
        inputs = Inputs(state.acting_params, state.origin, step, self._settings, options)
        return (tester or self._player)(self.algorithm.actor, inputs)

    def _pauses(self, state: RunState, until: Until) -> Array:
        running = state.running_return
        pauses = running.has_reached(until.running_return, self.config.num_envs)
        pauses |= (state.diverged_at > 0) | (running.episodes >= until.episodes)
        return pauses | self.clock.has_reached(state.steps, until)

    def _device_index(self) -> Array | int:
        return 0 if self.axis_name is None else lax.axis_index(self.axis_name)

    def _init(self, key: PRNGKeyArray) -> RunState:
        """One device's first state."""

        def start(first: int, count: int) -> ActorStates:
            local = count // config.num_devices
            numbers = first + self._device_index() * local + jnp.arange(local, dtype=jnp.int32)
            return self.start(origin, numbers, is_test=first > 0)

        config, origin, zero = self.config, origin_of(key), jnp.zeros((), jnp.int32)
        learner = self.algorithm.init(key_at(origin, WEIGHTS, 0, 0))
        nothing, test = partial(Summary.empty, self.clock.dtype), self.envs.test
        state = RunState(
            learner=learner,
            actors=None if config.is_offline else start(0, config.num_envs),
            origin=origin,
            updates=zero,
            diverged_at=zero,
            blow_ups=jnp.zeros((), jnp.float32),
            summary=nothing(),
            lagged_params=learner.params if config.policy_lag else None,
            test_actors=test and start(config.num_envs, self.num_test_envs),
            test_summary=test and nothing(env=test),
            running_return=RunningReturn(jnp.zeros((), jnp.float32), jnp.zeros((), jnp.uint32)),
            steps=self.clock.start(),
            stored=None,
        )
        trajectory = jax.eval_shape(self.collect, state, state.actors).trajectory
        stored = self.algorithm.feed.init(trajectory)
        *_, metrics = jax.eval_shape(self._learn, learner, stored, trajectory, *self._when(state))
        state = state._replace(summary=nothing(metrics.names, self.envs.train), stored=stored)
        return state._replace(actors=None, test_actors=None) if self.is_on_host else state

    def _when(self, state: RunState) -> tuple[Origin, Array, Array]:
        return state.origin, state.updates, self.step(state).astype(jnp.float32)

    def _learned(
        self,
        learner: Any,
        stored: Any,
        trajectory: Trajectory,
        origin: Origin,
        update: Array,
        step: Array,
    ) -> tuple[Any, Any, Packed]:
        @partial(jax.jit, inline=True)  # traced once, however often the feed asks
        def learn(learner: Any, batch: Any, key: PRNGKeyArray) -> tuple[Any, Packed, Any]:
            learner, metrics = algorithm.learn(learner, batch, key)
            priority = (
                metrics.pop("priority") if getattr(metrics.get("priority"), "ndim", 0) else None
            )
            return learner, Packed.of(metrics), priority

        algorithm, values = self._scheduled.at(step)
        key = key_at(origin, LEARN, self._device_index(), update)
        learner, stored, metrics = algorithm.feed.serve(learn, learner, stored, trajectory, key)
        if values:
            metrics = metrics.joined(Packed.of({f"schedule/{n}": x for n, x in values.items()}))
        if trajectory is not None:
            learner = learner._replace(params=algorithm.actor.observe(learner.params, trajectory))
        return learner, stored, metrics

    def _update(
        self, state: RunState, trajectory: Trajectory, totals: EpisodeTotals, test: Any
    ) -> RunState:
        learner, stored, metrics = self._learn(
            state.learner, state.stored, trajectory, *self._when(state)
        )
        updates, total = state.updates + 1, self._summed(totals)
        is_sound = state.diverged_at == 0
        blow_ups = jnp.maximum(state.blow_ups + total.blow_ups - _ALLOWED_SHARE * total.rows, 0)
        fails = ~jnp.isfinite(metrics.unpack()["loss"]) | (blow_ups > _MOST_BLOW_UPS)
        return state._replace(
            learner=learner,
            stored=stored,
            updates=updates,
            diverged_at=jnp.where(is_sound & fails, updates, state.diverged_at),
            blow_ups=jnp.where(is_sound, blow_ups, state.blow_ups),
            summary=state.summary.add(total, metrics, self.algorithm.feed.is_learning(stored)),
            test_summary=state.test_summary and state.test_summary.add(self._summed(test)),
            running_return=state.running_return.add(total),
            steps=self.clock.add(state.steps, total.rows),
            lagged_params=state.learner.params if self.config.policy_lag else None,
        )

    def _summed(self, totals: EpisodeTotals) -> EpisodeTotals:
        info = None if totals.info is None else totals.info.sum(0)
        counts, info = sum_devices((jnp.stack(totals[:-1]).sum(1), info), self.axis_name)
        return EpisodeTotals(*counts)._replace(info=info)


def _learn(runner: Runner, floats: Floats, data: Any, *arguments: Any) -> tuple[Any, Any, Packed]:
    return runner.varied(floats, data)._learned(*arguments)


def first_state(runner: Runner, key: PRNGKeyArray, floats: Floats) -> RunState:
    return runner.varied(floats).init(key)


def with_learned(state: RunState, arrays: Mapping[str, Any]) -> RunState:
    """A first state, with some of its learner's arrays replaced, by their names in a checkpoint."""

    def replaced(tree: PyTree, prefix: str) -> PyTree:
        return jax.tree.map_with_path(lambda path, x: arrays.get(dotted(prefix, path), x), tree)

    lagged = replaced(state.lagged_params, f"{LEARNER}.params")
    return state._replace(learner=replaced(state.learner, LEARNER), lagged_params=lagged)


def failure_at(step: int, blow_ups: Any) -> DivergedError:
    """Of a run that has diverged with these `blow_ups` in its state."""
    if blow_ups <= _MOST_BLOW_UPS:
        return DivergedError(step)
    return DivergedError(step, DivergedError.COMMON if blow_ups < np.inf else DivergedError.UNENDED)


def open_interval(state: RunState, is_new: Array) -> RunState:
    """Empty the summaries if a log interval `is_new`."""
    summary, test_summary = masked((state.summary, state.test_summary), ~is_new)
    return state._replace(summary=summary, test_summary=test_summary)


def report(
    summary: Summary, test_summary: Summary | None, running: RunningReturn, xp: Any = np
) -> Metrics:
    """Every metric but the step and the times."""
    test = {} if test_summary is None else test_summary.report(xp, "test/")
    return summary.report(xp) | {"running_return": running.value} | test
