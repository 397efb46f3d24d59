"""From one JAX environment that never resets itself to a batch that follows our convention."""

import abc
import copy
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrl.core.config.options import OPTION, Spans
from jaxrl.core.errors import ConfigError, blaming, one_line
from jaxrl.core.records import TimeStep
from jaxrl.core.spaces import Box, Spec
from jaxrl.envs.blow_ups import screened
from jaxrl.envs.moving import (
    check_known,
    numbers_of,
    refuse_derived,
    with_attributes,
    with_checked_attributes,
)
from jaxrl.ops.kernels.loops import with_bounded_loops
from jaxrl.ops.kernels.sparse import replace_rows, select, update_rows
from jaxrl.ops.kernels.threefry import STANDARD, sibling_key


class Env(abc.ABC):
    """One environment as two pure JAX functions. jaxrl batches it, and resets it after each end.

    Give it an `observation_space` and an `action_space` from `gymnasium.spaces`. For `record`,
    it may have a `render(state)`, which is not traced and gives bytes `[height, width, 3]`.
    `env_options` replace those of its attributes that are numbers, perhaps with traced ones.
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
    _ranges: Spans = {}  # noqa: RUF012  # With any, a state is a pair that ends in their draws.
    _most_passes = 0  # of the `while_loop`s in a step, if it has some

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
            drawn = self._drawn(key)
            (state, opened), signals = self._one_with(drawn).reset(key), self._like[1][1:]
            nothing = TimeStep(opened.observation, *jax.tree.map(jnp.zeros_like, signals))
            return self._typed((state, drawn) if drawn else state, nothing._replace(first=True))

        return jax.vmap(reset)(keys)

    draw = reset

    def step(
        self, state: PyTree, last: Array, action: Array, keys: PRNGKeyArray, drawn: PyTree = None
    ) -> tuple[PyTree, TimeStep]:
        step = (
            with_bounded_loops(self._step, self._most_passes) if self._most_passes else self._step
        )
        stepped = jax.vmap(step)(state, action, keys)
        if drawn is not None:
            return select(last, drawn, stepped)
        if self.has_costly_reset:
            return update_rows(last, stepped, lambda chosen: self.reset(keys[chosen]))
        return replace_rows(last, stepped, lambda: self.reset(keys))

    def moved(self, options: Mapping[str, Any]) -> Self:
        """With other values of some options, which may be traced."""
        env = copy.copy(self)
        env._one = self._one_with(options)
        return env

    def drawing(self, ranges: Spans) -> Self:
        """With options that are drawn for each episode."""
        if not ranges:
            return self
        env, number = copy.copy(self), jax.ShapeDtypeStruct((), jnp.float32)
        env._ranges = ranges
        env._like = (self._like[0], dict.fromkeys(ranges, number)), self._like[1]
        return env

    def check_option(self, name: str) -> None:
        def first_step(value: Array) -> PyTree:
            one, key = self._one_with({name: value}), jax.random.key(0, impl=STANDARD)
            action = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.spec.action_parts)
            return one.step(jax.tree.map(jnp.asarray, one.reset(key)[0]), action, key)

        check_known(name, self._movable)
        try:
            traced = jax.make_jaxpr(first_step)(np.float32(0)).jaxpr
        except (TypeError, jax.errors.JAXTypeError) as error:
            raise ConfigError(
                f"{OPTION}{name} cannot move, since env needs a Python number there "
                f"({one_line(error)}); use it only with jax.numpy, or give it one number"
            ) from error
        read = (x for step in traced.eqns for x in step.invars)
        if not any(x is traced.invars[0] for x in (*read, *traced.outvars)):
            raise ConfigError(
                f"{OPTION}{name} cannot move, since neither step nor reset reads it; name a "
                "number that they do read"
            )

    @property
    def _movable(self) -> list[str]:
        return numbers_of(self._one)

    def _one_with(self, options: Mapping[str, Any]) -> Any:
        return with_attributes(self._one, options)

    def _drawn(self, key: PRNGKeyArray) -> dict[str, Array]:
        if not self._ranges:
            return {}
        low, high = np.array(list(self._ranges.values()), np.float32).T
        values = jax.random.uniform(sibling_key(key), low.shape, jnp.float32, low, high)
        return dict(zip(self._ranges, values, strict=True))

    def _step(self, state: PyTree, action: Array, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        state, drawn = state if self._ranges else (state, {})
        state, timestep = self._one_with(drawn).step(state, action, key)
        state, timestep = self._typed((state, drawn) if drawn else state, _signals(timestep))
        return state, screened(timestep, action, jnp) if self.may_blow_up else timestep

    def _typed(self, state: PyTree, timestep: TimeStep) -> tuple[PyTree, TimeStep]:
        """Give resets and steps the same types, as loops and branches require."""
        return jax.tree.map(
            lambda like, x: jnp.asarray(x, like.dtype), self._like, (state, timestep)
        )


class OwnEnv(Batched):
    build: Callable[..., Any] | None = None  # its suite's, which takes other options

    def __init__(self, env: Env, options: Mapping[str, Any], has_plain_spaces: bool) -> None:
        from jaxrl.envs.gymnasium.spaces import spec_of  # which is slow to import

        env = with_checked_attributes(env, options)
        with blaming(f"env {type(env).__name__}"):
            self._take(env, spec_of(env.observation_space, env.action_space, has_plain_spaces))
            self.spec = with_privileged(self.spec, env.privileged)

    def _take(self, env: Any, spec: Spec) -> None:
        self.spec = spec
        super().__init__(env, spec.action_parts)
        seen = (self._like[1].observation, spec.observation)
        given, declared = jax.tree.map(lambda x: list(x.shape), seen)
        if given != declared:
            raise ConfigError(f"observations have shapes {given}, but their space {declared}")
        self.has_costly_reset, self.can_render = env.has_costly_reset, hasattr(env, "render")
        self._like = self._like[0], self._like[1]._replace(observation=self.spec.observation)
        self.time_limit, self.most_steps = env.time_limit, env.time_limit or math.inf

    def methods(self, *names: str) -> list[Any]:
        return [getattr(self._one, name, None) for name in names]

    def render(self, state: PyTree) -> Any:
        state, drawn = state if self._ranges else (state, {})
        return self._one_with(drawn).render(state)

    def check_option(self, name: str) -> None:
        super().check_option(name)
        if name in getattr(self.build, "keywords", ()):
            refuse_derived(self.build, name, self.build.keywords[name])  # type: ignore[arg-type, union-attr]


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
