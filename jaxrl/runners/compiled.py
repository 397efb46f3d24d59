"""The compiled runner: acting, stepping and learning as one XLA program."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Int, PRNGKeyArray

from jaxrl.core.config import BaseConfig
from jaxrl.core.records import CompiledEnv, Parts, Result
from jaxrl.ops.masking import masked, sum_devices
from jaxrl.runners import devices
from jaxrl.runners.rollout import Actors, init_actors, rollout
from jaxrl.runners.streams import LEARN, WEIGHTS, Origin, key_at, origin_of
from jaxrl.runners.summary import Summary, count_dtype, log_ends


class RunState(NamedTuple):
    """All of a run. `actors` is split over devices, and the rest is the same on each."""

    learner: Any
    actors: Actors
    origin: Origin
    updates: Int[Array, ""]
    diverged_at: Int[Array, ""]  # the first update with a non-finite loss, or 0
    summary: Summary


class CompiledRunner:
    """`init` and `advance` are pure, and left for the caller to compile.

    With `parts.axis_name` the caller maps them over `config.num_devices` devices. Without, the
    runner makes its own mesh.
    """

    def __init__(self, config: BaseConfig, env: CompiledEnv, parts: Parts) -> None:
        self.config, self.env, self.mesh = config, env, None
        if parts.axis_name is None and config.num_devices > 1:
            self.mesh = devices.make_mesh(config.num_devices)
            parts = parts._replace(axis_name=devices.AXIS)
        self.axis_name = parts.axis_name
        self.algorithm = config._build(parts)
        # `init` needs the names of the metrics. Under jit, the trace that finds them is reused.
        self._collect_and_learn = jax.jit(self._collect_and_learn, inline=True)  # type: ignore[method-assign]

    def init(self, key: PRNGKeyArray) -> RunState:
        return self._per_device(self._init, PartitionSpec())(key)

    def advance(self, state: RunState, updates: Array, new_interval: Array) -> RunState:
        """Run `updates` more updates, after emptying the summary if `new_interval`."""
        shared = PartitionSpec()
        return self._per_device(self._advance, _LAYOUT, shared, shared)(
            state, updates, new_interval
        )

    def train(self, key: PRNGKeyArray) -> Result:
        def interval(state: RunState, updates: Array) -> tuple[RunState, Any]:
            state = self.advance(state, updates, jnp.array(True))
            return state, (self.step(state), state.summary.episodes, state.summary.report())

        sizes = jnp.array(np.diff(log_ends(self.config), prepend=0), jnp.int32)
        state, (step, episodes, means) = lax.scan(interval, self.init(key), sizes)
        metrics = {
            "step": step,
            "episodes": episodes,
            **jax.tree.map(jnp.transpose, means).unpack(),
        }
        return Result(self.algorithm.policy(state.learner.params), state, metrics)

    def place(self, state: RunState) -> RunState:
        """Put a restored state where `advance` expects it."""
        if self.mesh is None:
            return state
        return jax.device_put(state, jax.tree.map(partial(NamedSharding, self.mesh), _LAYOUT))

    def step(self, state: RunState) -> Array:
        dtype = count_dtype(self.config)
        return state.updates.astype(dtype) * dtype.type(self.config.steps_per_update)

    def _per_device(
        self, function: Callable[..., RunState], *layout: Any
    ) -> Callable[..., RunState]:
        if self.mesh is None:
            return function
        # Without the check, this is pmap's model: `learn` does every reduction itself.
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=layout, out_specs=_LAYOUT, check_vma=False
        )

    def _device_index(self) -> Array | int:
        return 0 if self.axis_name is None else lax.axis_index(self.axis_name)

    def _init(self, key: PRNGKeyArray) -> RunState:
        origin, zero = origin_of(key), jnp.zeros((), jnp.int32)
        num_local = self.config.num_envs // self.config.num_devices
        numbers = self._device_index() * num_local + jnp.arange(num_local, dtype=jnp.int32)
        learner = self.algorithm.init(key_at(origin, WEIGHTS, 0, 0))
        actors = init_actors(self.algorithm, self.env, origin, numbers)
        *_, metrics = jax.eval_shape(self._collect_and_learn, learner, actors, origin, zero)
        return RunState(
            learner=learner,
            actors=actors,
            origin=origin,
            updates=zero,
            diverged_at=zero,
            summary=Summary.empty(self.config, metrics.names),
        )

    def _advance(self, state: RunState, updates: Array, new_interval: Array) -> RunState:
        state = state._replace(summary=masked(state.summary, ~new_interval))
        return lax.fori_loop(0, updates, lambda _, state: self._update(state), state)

    def _update(self, state: RunState) -> RunState:
        learner, actors, episodes, metrics = self._collect_and_learn(
            state.learner, state.actors, state.origin, state.updates
        )
        updates = state.updates + 1
        diverges = (state.diverged_at == 0) & ~jnp.isfinite(metrics.unpack()["loss"])
        return state._replace(
            learner=learner,
            actors=actors,
            updates=updates,
            diverged_at=jnp.where(diverges, updates, state.diverged_at),
            summary=state.summary.add(episodes, metrics),
        )

    def _collect_and_learn(
        self, learner: Any, actors: Actors, origin: Origin, update: Array
    ) -> Any:
        actors, trajectory, episodes = rollout(
            self.config, self.algorithm, self.env, learner.params, actors, origin, update
        )
        key = key_at(origin, LEARN, self._device_index(), update)
        learner, metrics = self.algorithm.learn(learner, trajectory, key)
        return learner, actors, sum_devices(episodes, self.axis_name), metrics


_LAYOUT = RunState(*[PartitionSpec()] * 6)._replace(actors=PartitionSpec(devices.AXIS))  # type: ignore[arg-type]
