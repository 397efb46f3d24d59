"""From one JAX environment that never resets itself to a batch that follows our convention."""

import abc
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrl.core.errors import ConfigError, blaming
from jaxrl.core.records import TimeStep
from jaxrl.core.spaces import Box, Spec
from jaxrl.envs.blow_ups import screened
from jaxrl.ops.kernels.sparse import replace_rows, select, update_rows
from jaxrl.ops.kernels.threefry import STANDARD


class Env(abc.ABC):
    """One environment as two pure JAX functions. jaxrl batches it, and resets it after each end.

    Give it an `observation_space` and an `action_space` from `gymnasium.spaces`. For `record`,
    it may have a `render(state)`, which is not traced and gives bytes `[height, width, 3]`.
    """

    observation_space: Any
    action_space: Any
    time_limit = 0  # the steps after which `step` truncates, if you know
    has_costly_reset = False  # If so, a CPU resets only those of a batch that have ended.
    privileged: tuple[str, ...] = ()  # vectors in a dict observation that only critics may see

    @abc.abstractmethod
    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        """The state of a new episode, and `TimeStep(observation)`."""

    @abc.abstractmethod
    def step(self, state: PyTree, action: Any, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        """The next state, and `TimeStep(observation, reward, terminated=..., truncated=...)`."""


class Batched:
    """The `CompiledEnv` of anything with the two functions of an `Env`."""

    draws_ahead = False  # Its state may be far larger than a row of the rollout.
    has_costly_reset = False
    may_blow_up = True
    logged: tuple[str, ...]  # the names along the last axis of a timestep's `info`
    spec: Spec

    def __init__(self, one: Any, action_parts: Any) -> None:
        def first_step(action: Any) -> PyTree:
            key = jax.random.key(0, impl=STANDARD)
            state, opened = jax.tree.map(jnp.asarray, one.reset(key))
            after, timestep = one.step(state, action, key)
            self.logged = tuple(sorted(timestep.info or ()))
            # Where a reset writes 0 and a step 0.5, the field is a float.
            both = ((state, opened.observation), (after, timestep.observation))
            state, observation = select(jnp.array(False), *both)
            return state, _signals(timestep)._replace(observation=observation)

        blank = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), action_parts)
        self._one, self._like = one, jax.eval_shape(first_step, blank)

    def reset(self, keys: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        def reset(key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
            (state, opened), signals = self._one.reset(key), self._like[1][1:]
            nothing = TimeStep(opened.observation, *jax.tree.map(jnp.zeros_like, signals))
            return self._typed(state, nothing._replace(first=True))

        return jax.vmap(reset)(keys)

    draw = reset

    def step(
        self, state: PyTree, last: Array, action: Array, keys: PRNGKeyArray, drawn: PyTree = None
    ) -> tuple[PyTree, TimeStep]:
        stepped = jax.vmap(self._step)(state, action, keys)
        if drawn is not None:
            return select(last, drawn, stepped)
        if self.has_costly_reset:
            return update_rows(last, stepped, lambda chosen: self.reset(keys[chosen]))
        return replace_rows(last, stepped, lambda: self.reset(keys))

    def _step(self, state: PyTree, action: Array, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        state, timestep = self._one.step(state, action, key)
        state, timestep = self._typed(state, _signals(timestep))
        return state, screened(timestep, action, jnp) if self.may_blow_up else timestep

    def _typed(self, state: PyTree, timestep: TimeStep) -> tuple[PyTree, TimeStep]:
        """Give resets and steps the same types, as loops and branches require."""
        return jax.tree.map(
            lambda like, x: jnp.asarray(x, like.dtype), self._like, (state, timestep)
        )


class OwnEnv(Batched):
    def __init__(self, env: Env, has_plain_spaces: bool) -> None:
        from jaxrl.envs.gymnasium.spaces import spec_of  # which is slow to import

        with blaming(f"env {type(env).__name__}"):
            self.spec = spec_of(env.observation_space, env.action_space, has_plain_spaces)
            super().__init__(env, self.spec.action_parts)
            seen = (self._like[1].observation, self.spec.observation)
            given, declared = jax.tree.map(lambda x: list(x.shape), seen)
            if given != declared:
                raise ConfigError(f"observations have shapes {given}, but their space {declared}")
            self.spec = with_privileged(self.spec, env.privileged)
        self.has_costly_reset, self.render = env.has_costly_reset, getattr(env, "render", None)
        self._like = self._like[0], self._like[1]._replace(observation=self.spec.observation)
        self.time_limit, self.most_steps = env.time_limit, env.time_limit or math.inf


def with_privileged(spec: Spec, names: tuple[str, ...]) -> Spec:
    entries = spec.observation if isinstance(spec.observation, dict) else {}
    vectors = [name for name, x in entries.items() if isinstance(x, Box) and len(x.shape) == 1]
    hidden = set(names)
    if hidden and not (hidden <= set(vectors) and hidden < set(entries)):
        raise ConfigError(
            f"privileged is {names!r}, but must be a tuple of some of the vectors in a "
            f"dict observation, here {vectors}, and leave the actor something to see"
        )
    return dataclasses.replace(spec, privileged=tuple(sorted(hidden)))


def _signals(timestep: TimeStep) -> TimeStep:
    def one(x: Any, dtype: Any) -> Any:
        return None if x is None else jnp.asarray(x, dtype).reshape(())

    kinds = (jnp.float32, bool, bool, bool, jnp.float32, bool)
    new = TimeStep(timestep.observation, *map(one, timestep._replace(first=False)[1:], kinds))
    numbers = [one(x, jnp.float32) for _, x in sorted((timestep.info or {}).items())]
    info = jnp.stack(numbers) if numbers else None
    return new._replace(truncated=new.truncated & ~new.terminated, info=info)
