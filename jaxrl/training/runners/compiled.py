"""The compiled runner: acting, stepping and learning as one XLA program."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrl.core.config.tracing import Floats
from jaxrl.core.records import Result
from jaxrl.core.trees import copied
from jaxrl.feeds.clocks import NEVER, Until
from jaxrl.ops.kernels.loops import repeat_while
from jaxrl.training.runners import base
from jaxrl.training.runners.base import LAYOUT, Advanced, Program, Running, RunState
from jaxrl.training.runners.devices import SHARED, per_device

_ADVANCE_LAYOUT = (LAYOUT, SHARED, SHARED, SHARED)


class CompiledRunner(base.Runner):
    """`init`, `advance` and `train` are pure, and left for the caller to compile."""

    def advance(
        self, state: RunState, updates: Array, new_interval: Array, until: Until | None = None
    ) -> RunState:
        """Run up to `updates` more updates, after emptying the summary if `new_interval`."""

        def advance(data: Any, *arguments: Any) -> RunState:
            return self.varied({}, data)._advance(*arguments)

        mapped = per_device(advance, self.mesh, (SHARED, *_ADVANCE_LAYOUT), LAYOUT)
        return mapped(self.mesh and self.context.dataset, state, updates, new_interval, until)

    def train(self, state: RunState, until_step: Any, *, is_new: bool) -> Result:
        plan: Any = self.clock.plan_interval
        if not is_new or until_step is not None:
            lap = self.clock.lap(state.updates, state.steps)
            plan = partial(self.clock.plan_part, lap=lap, until_step=until_step)

        def interval(state: RunState, index: Array) -> tuple[RunState, Any]:
            count, until = plan(index, state.updates, state.steps)
            state = self.advance(state, count, jnp.array(True), until)
            return state, (self.step(state), state.logged)

        intervals = jnp.arange(len(self.clock.updates))
        state, (step, logged) = lax.scan(interval, state, intervals)
        summary, test_summary, running = jax.tree.map(jnp.transpose, logged)
        metrics = {"step": step, **base.report(summary, test_summary, running, jnp)}
        return Result(self.policy(state.learner.params), state, metrics)

    @contextlib.contextmanager
    def running(self, state: RunState, floats: Floats) -> Iterator[Running]:
        compiled = self._compiled(state, floats)

        def checked(state: RunState, count: int, is_new: bool, until: Until) -> Advanced:
            before = copied(state._replace(stored=None))  # A buffer is too large to copy.
            state = compiled(state, np.int32(count), np.bool_(is_new), until, floats, self.data)
            if not state.diverged_at:
                return Advanced(state, {})
            # Go back and repeat the good updates. Checking each one first would slow every run.
            if state.stored is not None:
                before = before._replace(stored=state.stored)
            elif good := int(state.diverged_at) - int(before.updates) - 1:
                before = compiled(
                    before, np.int32(good), np.bool_(is_new), until, floats, self.data
                )
            return Advanced(before, {}, diverged={0: self.failure(state)})

        yield Running(checked)

    def compile_ahead(self, like: RunState, floats: Floats) -> None:
        if self.mesh is None:  # Shapes do not say where arrays lie.
            self._compiled(like, floats)

    def programs(self) -> dict[str, Program]:
        floats = self.free_floats(self.config)
        return {"update": self._program(self.like, floats, self.context.dataset)}

    def _compiled(self, state: RunState, floats: Floats) -> Any:
        program = self._program(state, floats, self.data)
        return program.function.lower(*program.arguments).compile()  # which JAX remembers

    def _program(self, state: RunState, floats: Floats, data: Any) -> Program:
        arguments = (state, np.int32(1), np.True_, self.clock.plan(0, 0)[1], floats, data)
        return Program(
            self.jitted(advance, donate_argnums=0), arguments, (*_ADVANCE_LAYOUT, SHARED, SHARED)
        )

    def _advance(
        self, state: RunState, updates: Array, new_interval: Array, until: Until | None
    ) -> RunState:
        def goes_on(loop: tuple[Array, RunState, Any], count: int) -> Array:
            done, state, _ = loop
            is_due = done + count <= updates
            if until is None:  # Under vmap, one test then serves all runs.
                return is_due
            if count > 1:  # No one can tell in advance which update will reach these.
                is_due &= (until.episodes == NEVER) & jnp.isinf(until.running_return)
            return is_due & ((done == 0) | ~self._pauses(state, until))

        def update(loop: tuple[Array, RunState, Any]) -> tuple[Array, RunState, Any]:
            done, state, spare = loop
            actors, trajectory, totals, spare = self.collect(state, state.actors, spare)
            test_actors, test_totals = self._test(state)
            state = state._replace(actors=actors, test_actors=test_actors)
            return done + 1, self._update(state, trajectory, totals, test_totals), spare

        state = base.open_interval(state, new_interval)
        start = (jnp.int32(0), state, self.blank(state, state.actors))
        return repeat_while(goes_on, update, start, together=self.algorithm.feed.together)[1]

    def _test(self, state: RunState) -> tuple[Any, Any]:
        if state.test_actors is None:
            return None, None
        player = self._playing(state, self._player_of(self.envs.test))
        feed, arguments = self.algorithm.feed, (player, state.test_actors, state.updates)
        collected = feed.collect(*arguments, feed.blank(*arguments))
        return collected.actors, collected.totals


def advance(
    runner: CompiledRunner,
    state: RunState,
    count: Array,
    is_new: Array,
    until: Any,
    floats: Floats,
    data: Any,
) -> RunState:
    return runner.varied(floats, data).advance(state, count, is_new, until)
