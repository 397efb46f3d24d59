"""The compiled runner: acting, stepping and learning as one XLA program."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jaxrl.core.config import BaseConfig
from jaxrl.core.records import CompiledEnv, Parts, Result
from jaxrl.runners.base import LAYOUT, Advance, Envs, Runner, RunState, open_interval, report
from jaxrl.runners.devices import SHARED, per_device
from jaxrl.runners.rollout import Actors, init_actors, rollout
from jaxrl.runners.streams import START, WEIGHTS, Origin, key_at, origin_of
from jaxrl.runners.summary import count_dtype, log_ends


class CompiledRunner(Runner):
    """`init`, `advance` and `train` are pure, and left for the caller to compile."""

    donates = True

    def __init__(self, config: BaseConfig, envs: Envs, parts: Parts) -> None:
        super().__init__(config, envs, parts)
        self._collect = jax.jit(partial(rollout, config, self.algorithm, envs.train), inline=True)

    def advance(self, state: RunState, updates: Array, new_interval: Array) -> RunState:
        """Run `updates` more updates, after emptying the summary if `new_interval`."""
        advance = per_device(self._advance, self.mesh, (LAYOUT, SHARED, SHARED), LAYOUT)
        return advance(state, updates, new_interval)

    def train(self, key: PRNGKeyArray) -> Result:
        def interval(state: RunState, updates: Array) -> tuple[RunState, Any]:
            state = self.advance(state, updates, jnp.array(True))
            return state, (self.step(state), (state.summary, state.test_summary))

        sizes = jnp.array(np.diff(log_ends(self.config), prepend=0), jnp.int32)
        state, (step, summaries) = lax.scan(interval, self.init(key), sizes)
        summary, test_summary = jax.tree.map(jnp.transpose, summaries)
        metrics = {"step": step, **report(summary, test_summary, jnp)}
        return Result(self.algorithm.policy(state.learner.params), state, metrics)

    @contextlib.contextmanager
    def running(self, state: RunState) -> Iterator[Advance]:
        lowered = jax.jit(self.advance, donate_argnums=0).lower(state, np.int32(1), np.True_)
        advance = lowered.compile()
        yield lambda state, count, is_new: (advance(state, np.int32(count), np.bool_(is_new)), {})

    def step(self, state: RunState) -> Array:
        dtype = count_dtype(self.config)
        return state.updates.astype(dtype) * dtype.type(self.config.steps_per_update)

    def _init(self, key: PRNGKeyArray) -> RunState:
        origin, zero, count = origin_of(key), jnp.zeros((), jnp.int32), self.config.num_envs
        learner = self.algorithm.init(key_at(origin, WEIGHTS, 0, 0))
        actors = self._start(self.envs.train, origin, 0, count)
        _, trajectory, _ = jax.eval_shape(self._collect, learner.params, actors, origin, zero)
        _, metrics = jax.eval_shape(self._learn, learner, trajectory, origin, zero)
        test = self.envs.test and self._start(self.envs.test, origin, count, self.num_test_envs)
        return self._new_state(learner, origin, metrics)._replace(actors=actors, test_actors=test)

    def _start(self, env: CompiledEnv, origin: Origin, first: int, count: int) -> Actors:
        """This device's share of the `count` environments from number `first` on."""
        local = count // self.config.num_devices
        numbers = first + self._device_index() * local + jnp.arange(local, dtype=jnp.int32)
        return init_actors(self.algorithm, numbers, *env.reset(key_at(origin, START, numbers, 0)))

    def _advance(self, state: RunState, updates: Array, new_interval: Array) -> RunState:
        return lax.fori_loop(
            0, updates, self._collect_and_learn, open_interval(state, new_interval)
        )

    def _collect_and_learn(self, _: Array, state: RunState) -> RunState:
        params, clock, test = state.acting_params, (state.origin, state.updates), None
        actors, trajectory, episodes = self._collect(params, state.actors, *clock)
        if state.test_actors is not None:
            test_actors, _, test = rollout(  # type: ignore[assignment]
                self.config, self.algorithm, self.envs.test, params, state.test_actors, *clock
            )
            state = state._replace(test_actors=test_actors)
        return self._update(state._replace(actors=actors), trajectory, episodes, test)
