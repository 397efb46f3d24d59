"""`train`: a whole run as one function, which checks its arguments."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PRNGKeyArray

from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.settings import checked
from jaxrl.core.config.tracing import Floats
from jaxrl.core.errors import ConfigError
from jaxrl.core.records import Result, UserObjects, to_columns
from jaxrl.core.trees import copied, first_difference
from jaxrl.envs.hosted import refuse_tracing
from jaxrl.training.caching import compilation_cached
from jaxrl.training.driver import Driver
from jaxrl.training.floats import checked_floats
from jaxrl.training.groups import Group
from jaxrl.training.inert import refuse_inert
from jaxrl.training.runners import devices
from jaxrl.training.runners.base import Runner, RunState, first_state, with_learned
from jaxrl.training.runners.streams import as_key, origin_of


class Train(Protocol):
    def __call__(
        self, key: PRNGKeyArray, *, state: Any = None, until_step: Any = None, **settings: Any
    ) -> Result: ...


def build_trains(
    runner: Runner, own: UserObjects, axis_name: str | None = None, learned: Any = None
) -> Callable[[RunConfig], Train]:
    """A function that gives the `train` of `runner.config`, or of any other with its program.

    `learned` has the arrays that a new run takes over from another.
    """
    config = runner.config

    @jax.jit
    def run(key: PRNGKeyArray, floats: Floats, state: Any, until_step: Any, data: Any) -> Result:
        mapped: Any = runner
        if axis_name is not None:
            mapped = type(runner)(_over_axis(config, axis_name), runner.envs, runner.context)
            key = devices.first_replica(key, axis_name)
        mapped, is_new = mapped.varied(floats), state is None
        if is_new:
            state = with_learned(mapped.init(key), learned or {})
        else:
            state = _to_go_on_from(state, mapped, key)
        return mapped.varied({}, data).train(state, until_step, is_new=is_new)

    @functools.lru_cache(8)  # A user's own `jit` of the same function compiles nothing.
    def with_values(**free: Any) -> Train:
        @compilation_cached()
        def train(
            key: PRNGKeyArray, *, state: Any = None, until_step: Any = None, **hyperparameters: Any
        ) -> Result:
            """Train from `key`. Other keywords replace float settings, and may be traced.

            So does `env_options`, which is a dict of numbers.
            """
            key, changes = as_key(key), checked_floats(runner, hyperparameters)
            if changes:
                refuse_inert(config, runner.algorithm.actor, own.names, changes)
            if not (state is None or isinstance(state, RunState)):
                raise ConfigError(
                    f"state is a {type(state).__name__}; pass an earlier result.state"
                )
            part = (state, _checked_step(until_step))
            if not runner.is_on_host:
                result = run(key, free | changes, *part, runner.data)
                if own.env is not None or ":" in config.env:  # gymnax's need not be waited for.
                    _refuse_blow_ups(runner, result.state)
                return result
            refuse_tracing("train", key, changes, part)
            return _train_on_host(runner, key, changes, *part, learned)

        return train

    def of(other: RunConfig) -> Train:
        refuse_inert(other, runner.algorithm.actor, own.names)
        return with_values(**runner.free_floats(other))

    return of


def _refuse_blow_ups(runner: Runner, state: RunState) -> None:
    """Under `jit` or `vmap` nothing can be raised, and only the metrics show them."""
    if isinstance(state.diverged_at, jax.core.Tracer) or not state.diverged_at:
        return
    if (error := runner.failure(state)).cause != error.LOSS:
        raise error


def _train_on_host(
    runner: Runner, key: PRNGKeyArray, floats: Floats, state: Any, until_step: Any, learned: Any
) -> Result:
    if state is None:
        state = runner.jitted(first_state)(key, floats)
        state = runner.place(with_learned(state, learned)) if learned else state
    else:  # An update writes over the buffer, and this one is the caller's.
        state = _to_go_on_from(state, runner, key)
        state = runner.place(state._replace(stored=copied(state.stored)))
    position, pause = runner.position(state), math.inf if until_step is None else int(until_step)
    if position[1] >= pause:
        raise ConfigError(f"until_step is {pause}, but state is at {position[1]}; raise it")
    (group := Group(runner, runner.config)).floats = floats
    driver, rows = Driver(group, runner.clock.in_lap(int(runner.clock.lap(*position)))), []
    for now in driver.until(driver.start(state), pause):
        rows += now.rows * (now.is_logged or now.step >= pause)
    if now.failure or now.diverged:
        raise now.failure or now.diverged[0]
    policy = runner.policy(devices.local_copy(now.state.learner.params), floats)
    return Result(policy, now.state, jax.device_put(to_columns(rows, runner.clock.dtype)))


def _to_go_on_from(state: Any, runner: Runner, key: PRNGKeyArray) -> Any:
    """The state's open log interval is dropped, since other settings may log other metrics."""
    like = jax.eval_shape(runner.init, key)
    logs = jax.tree.map(jnp.zeros_like, (like.summary, like.test_summary))
    state = state._replace(summary=logs[0], test_summary=logs[1])
    if difference := first_difference(like, state, lambda x: x.shape):
        path, wanted, given = difference
        raise ConfigError(
            f"state{path} has shape {given}, but this run's has {wanted}; go on with the same "
            "env, network and sizes, and map over the states of several runs"
        )
    return state._replace(origin=origin_of(key))


def _checked_step(step: Any) -> Any:
    if isinstance(step, jax.core.Tracer):
        return step.astype(jnp.uint32)
    limits = {"at_least": 1, "at_most": 2**32 - 1}
    return None if step is None else np.uint32(checked("until_step", step, int, **limits))


def _over_axis(config: RunConfig, axis_name: str) -> RunConfig:
    """The config for the replicas of the user's own `pmap`."""
    try:
        size = lax.axis_size(axis_name)
    except NameError:
        raise ConfigError(
            f"axis_name is {axis_name!r}, but train is not mapped over that axis; call "
            f"jax.pmap(train, axis_name={axis_name!r}), or use num_devices instead"
        ) from None
    if config.num_devices not in (1, size):
        raise ConfigError(
            f"num_devices = {config.num_devices}, but axis {axis_name!r} has {size} replicas; "
            "leave num_devices out when you give axis_name"
        )
    return dataclasses.replace(config, num_devices=size)
