"""The compiled runner: acting, stepping and learning as one XLA program."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int, PRNGKeyArray

from jaxrl.core.config import BaseConfig
from jaxrl.core.records import Metrics, Parts, Result
from jaxrl.envs.gymnax_adapter import GymnaxEnv
from jaxrl.ops.masking import masked, sum_devices
from jaxrl.runners import devices
from jaxrl.runners.rollout import Actors, init_actors, rollout
from jaxrl.runners.summary import Summary, count_dtype, log_ends


class RunState(NamedTuple):
    """All of a run. `actors` is split over devices, and the rest is the same on each."""

    learner: Any
    actors: Actors
    key: PRNGKeyArray
    updates: Int[Array, ""]
    diverged_at: Int[Array, ""]  # the first update with a non-finite loss, or 0
    summary: Summary


class CompiledRunner:
    """`init` and `advance` are pure, and left for the caller to compile.

    With `parts.axis_name` the caller maps them over `config.num_devices` devices. Without, the
    runner makes its own mesh.
    """

    def __init__(self, config: BaseConfig, env: GymnaxEnv, parts: Parts) -> None:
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
        return self._per_device(self._advance, _LAYOUT, shared, shared)(state, updates, new_interval)

    def train(self, key: PRNGKeyArray) -> Result:
        def interval(state: RunState, updates: Array) -> tuple[RunState, Metrics]:
            state = self.advance(state, updates, jnp.array(True))
            return state, self.row(state)

        sizes = np.diff(log_ends(self.config), prepend=0).astype(np.int32)
        state, metrics = lax.scan(interval, self.init(key), sizes)
        return Result(self.algorithm.policy(state.learner.params), state, metrics)

    def row(self, state: RunState) -> Metrics:
        dtype = count_dtype(self.config)
        step = state.updates.astype(dtype) * dtype.type(self.config.steps_per_update)
        return {"step": step, **state.summary.row()}

    def _per_device(self, function: Callable[..., RunState], *layout: Any) -> Callable[..., RunState]:
        if self.mesh is None:
            return function
        # Without the check, this is pmap's model: `learn` does every reduction itself.
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=layout, out_specs=_LAYOUT, check_vma=False
        )

    def _device_index(self) -> Array | int:
        return 0 if self.axis_name is None else lax.axis_index(self.axis_name)

    def _init(self, key: PRNGKeyArray) -> RunState:
        learner_key, actors_key, key = jax.random.split(key, 3)
        num_local = self.config.num_envs // self.config.num_devices
        indices = self._device_index() * num_local + jnp.arange(num_local)
        learner = self.algorithm.init(learner_key)
        actors = init_actors(self.algorithm, self.env, actors_key, indices)
        zero = jnp.zeros((), jnp.int32)
        *_, metrics = jax.eval_shape(self._collect_and_learn, learner, actors, key)
        return RunState(
            learner=learner,
            actors=actors,
            key=key,
            updates=zero,
            diverged_at=zero,
            summary=Summary.empty(self.config, metrics),
        )

    def _advance(self, state: RunState, updates: Array, new_interval: Array) -> RunState:
        state = state._replace(summary=masked(state.summary, ~new_interval))
        return lax.fori_loop(0, updates, lambda _, state: self._update(state), state)

    def _update(self, state: RunState) -> RunState:
        key = jax.random.fold_in(state.key, state.updates)
        if self.config.num_devices > 1:
            key = jax.random.fold_in(key, self._device_index())
        learner, actors, episodes, rows, metrics = self._collect_and_learn(
            state.learner, state.actors, key
        )
        updates = state.updates + 1
        diverges = (state.diverged_at == 0) & ~jnp.isfinite(metrics["loss"])
        return state._replace(
            learner=learner,
            actors=actors,
            updates=updates,
            diverged_at=jnp.where(diverges, updates, state.diverged_at),
            summary=state.summary.add(episodes, rows, metrics),
        )

    def _collect_and_learn(self, learner: Any, actors: Actors, key: PRNGKeyArray) -> Any:
        actors, trajectory, episodes = rollout(
            self.algorithm,
            self.env,
            learner.params,
            actors,
            self.config.rollout_length,
            timeout_is_terminal=self.config.timeout_is_terminal,
        )
        learner, metrics = self.algorithm.learn(learner, trajectory, key)
        rows = trajectory.valid.sum(dtype=jnp.float32)
        return learner, actors, *sum_devices((episodes, rows), self.axis_name), metrics


_LAYOUT = RunState(*[PartitionSpec()] * 6)._replace(actors=PartitionSpec(devices.AXIS))  # type: ignore[arg-type]
