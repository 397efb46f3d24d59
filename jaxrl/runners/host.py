"""The host runner: environments step outside JAX, while acting and learning are jitted."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrl.core.config import RunConfig
from jaxrl.core.errors import ConfigError
from jaxrl.core.records import Context, Result
from jaxrl.feeds.clocks import Until
from jaxrl.feeds.feed import Collected
from jaxrl.runners import base
from jaxrl.runners.base import LAYOUT, Envs, Program, RunState
from jaxrl.runners.collector import Collector
from jaxrl.runners.devices import BY_ENV, SHARED, actor_devices, local_copy, per_device
from jaxrl.runners.playing import Inputs
from jaxrl.runners.session import ROLLOUT_LAYOUT, Session
from jaxrl.runners.streams import origin_of

_UPDATE_LAYOUT = (LAYOUT, SHARED, *ROLLOUT_LAYOUT, BY_ENV)  # and last, what the feed stores


def refuse_tracing(name: str, *arguments: PyTree) -> None:
    # The new array finds a jit around a call whose own arguments are all concrete.
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((arguments, jnp.asarray(0)))):
        raise ConfigError(
            f"{name} cannot be traced by jit, vmap or pmap on this env: envpool and Gymnasium "
            "step in Python, outside any JAX program; call it directly, in a loop over seeds or "
            "settings, or use a gymnax environment"
        )


class HostRunner(base.Runner):
    phases = ("time/act", "time/step", "time/transfer", "time/learn", "time/wait")
    is_on_host = True

    def __init__(self, config: RunConfig, envs: Envs, context: Context, mesh: Any = None) -> None:
        super().__init__(config, envs, context, mesh)
        self.devices = jax.local_devices()[:1]
        if self.mesh is not None and mesh is None:
            self.devices = self.mesh.local_devices
        # Programs on several devices wait for each other, and acting must not wait for learning.
        acting = self.devices[:1] if config.policy_lag else self.devices
        if config.num_actor_devices and mesh is None:
            hosts = 1 if self.mesh is None else jax.process_count()
            acting = actor_devices(config, self.devices, hosts)
        self.collectors = [
            Collector(
                self.algorithm,
                env,
                acting,
                timeout_is_terminal=config.timeout_is_terminal,
                keeps_observations=not is_test,
                num_parts=1 if is_test else config.num_actor_threads,
            )
            for is_test, env in enumerate(envs)
            if env is not None
        ]
        update = per_device(self._open_and_update, self.mesh, _UPDATE_LAYOUT, LAYOUT)
        # A buffer is updated in place. So the newest serves every state that is kept from earlier.
        self.update, self.stored = jax.jit(update, donate_argnums=5), None
        self._first_state = jax.jit(self.init)

    def train(self, key: PRNGKeyArray, state: Any = None, until_step: Any = None) -> Result:
        if state is None:
            state = self._first_state(key)
        else:  # An update writes over the buffer, and this one is the caller's.
            stored = jax.tree.map(jnp.copy, state.stored)
            state = self.place(state._replace(origin=origin_of(key), stored=stored))
        position, rows = self.position(state), []
        clock = self.clock.in_lap(int(self.clock.lap(*position)))
        pause = math.inf if until_step is None else int(until_step)
        if position[1] >= pause:
            raise ConfigError(f"until_step is {pause}, but state is at {position[1]}; raise it")
        with self.running(state) as advance:
            while clock.interval(*position) < len(clock.updates) and position[1] < pause:
                count, until = clock.plan(*position, pause)
                state, seconds, failure, diverged = advance(state, count, True, until)
                if failure is not None or diverged:
                    raise failure or diverged[0]
                position, logged = self.position(state), jax.device_get(state.logged)
                times = {phase: np.float32(x) for phase, x in seconds.items()}
                rows.append({"step": clock.dtype.type(position[1])} | base.report(*logged) | times)
        metrics = jax.device_put({name: np.array([row[name] for row in rows]) for name in rows[0]})
        return Result(self.policy(local_copy(state.learner.params)), state, metrics)

    @contextlib.contextmanager
    def running(self, state: RunState) -> Iterator[base.Advance]:
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "stored", None)
            yield Session(self, state, stack).advance

    def programs(self) -> dict[str, Program]:
        state, count = jax.eval_shape(self.init, jax.random.key(0)), self.config.num_envs
        _, trajectory, totals, _ = self.shapes(state, count)
        test = self.shapes(state, self.num_test_envs).totals if self.envs.test else None
        inputs = Inputs(state.acting_params, state.origin, np.float32(0))
        arguments = (state._replace(stored=None), np.True_, trajectory, totals, test, state.stored)
        update = Program(self.update, arguments, _UPDATE_LAYOUT)
        return {"update": update, "step": self.collectors[0].program(inputs, count, self.mesh)}

    def buffer_of(self, state: RunState) -> PyTree:
        return state.stored and (self.stored or state.stored)

    def shapes(self, state: RunState, count: int) -> Collected:
        """Of what `count` environments collect."""

        def collect(state: RunState) -> Collected:
            numbers = jnp.arange(count, dtype=jnp.int32)
            return self.collect(state, self.start(self.envs.train, state.origin, numbers))

        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)
        return jax.eval_shape(collect, like)

    def pauses(self, state: RunState, until: Until) -> bool:
        """Wait for the update that gives `state`."""
        few = RunState._make([None] * len(state))._replace(
            diverged_at=state.diverged_at, running_return=state.running_return, steps=state.steps
        )
        return bool(self._pauses(jax.device_get(few), until))

    def _open_and_update(self, state: RunState, is_new: Array, *rollout: Any) -> RunState:
        state = base.open_interval(state, is_new)._replace(stored=rollout[-1])
        return self._update(state, *rollout[:-1])
