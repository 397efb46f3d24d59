"""gymnax environments, resetting on the step after an episode ends."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces
from gymnax.environments.environment import Environment
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrl.core.errors import ConfigError, one_line
from jaxrl.core.records import TimeStep
from jaxrl.core.spaces import Box, Discrete, MultiDiscrete, Space, Spec
from jaxrl.kernels.loops import with_bounded_loops
from jaxrl.kernels.sparse import replace_rows, select
from jaxrl.kernels.threefry import STANDARD

# Games whose step has a `while_loop`, and its most passes. Asterix tries seven slots.
_MOST_PASSES = {"gymnax.environments.minatar.asterix": 7}


class GymnaxEnv:
    """The `CompiledEnv` of one gymnax environment."""

    draws_ahead = False  # Its state may be far larger than a row of the rollout.

    def __init__(self, env: Any, params: Any) -> None:
        self.env, self.params = env, params
        # A wrapper changes `step` and `reset` but forwards `step_env` and `reset_env`, so to
        # call those would bypass it without a word.
        self._is_plain = all(
            getattr(type(env), name, None) is getattr(Environment, name)
            for name in ("step", "reset")
        )
        action = _action_space(env.action_space(params))
        blank = jax.ShapeDtypeStruct(action.shape, action.dtype)
        try:
            self._state_shapes, observation = jax.eval_shape(self._first_step, blank)
        except Exception as error:
            raise ConfigError(
                f"env fails on its first reset and step ({one_line(error)}); check env_options, "
                "and that it follows the interface of gymnax 1.1"
            ) from error
        self.spec = Spec(_observation_space(observation, env.observation_space(params)), action)
        # MinAtar's floats are all 0 or 1. A rollout of booleans is a quarter of the size, and
        # `encode` turns them back before any network sees them.
        is_minatar = type(env).__module__.startswith("gymnax.environments.minatar.")
        self._stored = Box(observation.shape, "bool") if is_minatar else self.spec.observation

    def reset(self, keys: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        return jax.vmap(self._reset)(keys)

    draw = reset

    def step(
        self, state: PyTree, last: Array, action: Array, keys: PRNGKeyArray, drawn: PyTree = None
    ) -> tuple[PyTree, TimeStep]:
        step = self._step
        if passes := _MOST_PASSES.get(type(self.env).__module__):
            step = with_bounded_loops(step, passes)
        stepped = jax.vmap(step)(state, action, keys)
        if drawn is not None:
            return select(last, drawn, stepped)
        return replace_rows(last, stepped, lambda: self.reset(keys))

    def _reset(self, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        observation, state = self._raw_reset(key)
        no = jnp.array(False)
        return self._typed(state, TimeStep(observation, jnp.float32(0), ~no, no, no))

    def _step(self, state: PyTree, action: Array, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        return self._typed(*self._raw_step(state, action, key))

    def _raw_reset(self, key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
        reset = self.env.reset_env if self._is_plain else self.env.reset
        return reset(key, self.params)

    def _raw_step(self, state: PyTree, action: Array, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        arguments = (key, state, action, self.params)
        if self._is_plain:
            observation, state, reward, terminated, _ = self.env.step_env(*arguments)
            truncated = self.env.is_truncated(state, self.params)
        else:
            _, state, reward, terminated, truncated, info = self.env.step(*arguments)
            observation = info["final_observation"]
        terminated, truncated = (jnp.asarray(x, bool).reshape(()) for x in (terminated, truncated))
        return state, TimeStep(
            observation=observation,
            reward=jnp.asarray(reward, jnp.float32).reshape(()),
            first=jnp.array(False),
            terminated=terminated,
            truncated=truncated & ~terminated,
        )

    def _first_step(self, action: Array) -> tuple[PyTree, PyTree]:
        key = jax.random.key(0, impl=STANDARD)
        before = jax.tree.map(jnp.asarray, self._raw_reset(key))
        state, timestep = self._raw_step(before[1], action, key)
        # Where `reset_env` writes 0 and `step_env` 0.5, the field is a float.
        observation, state = select(timestep.first, before, (timestep.observation, state))
        return state, _plain(observation)

    def _typed(self, state: PyTree, timestep: TimeStep) -> tuple[PyTree, TimeStep]:
        """Give resets and steps the same types, as loops and branches require."""
        state, observation = jax.tree.map(
            lambda like, x: jnp.asarray(x, like.dtype),
            (self._state_shapes, self._stored),
            (state, _plain(timestep.observation)),
        )
        return state, timestep._replace(observation=observation)


def _plain(observation: PyTree) -> PyTree:
    """The observation in built-in containers, which a run folder can describe."""
    if isinstance(observation, Mapping):
        return {name: _plain(part) for name, part in observation.items()}
    if isinstance(observation, tuple | list):
        return tuple(_plain(part) for part in observation)
    return observation


def _action_space(space: Any) -> Space:
    if isinstance(space, spaces.Discrete) and space.n > 0:
        return Discrete(int(space.n))
    parts = space.spaces if isinstance(space, spaces.Tuple) else ()
    if parts and all(isinstance(part, spaces.Discrete) and part.n > 0 for part in parts):
        return MultiDiscrete.of([part.n for part in parts])
    if isinstance(space, spaces.Box) and jnp.issubdtype(space.dtype, jnp.floating):
        return Box.bounded(np.atleast_1d(space.shape), space.low, space.high)
    raise ConfigError(
        f"env has the unsupported action space {' '.join(repr(space).split())}; wrap it so that "
        "its actions are one Discrete, a Tuple of them, or one Box of floats"
    )


def _observation_space(observation: PyTree, declared: Any) -> PyTree:
    """Shapes come from a real observation. The declared space only tells what is discrete."""
    parts = getattr(declared, "spaces", None)
    if isinstance(observation, dict):
        parts = parts if isinstance(parts, Mapping) else {}
        return {name: _observation_space(x, parts.get(name)) for name, x in observation.items()}
    if isinstance(observation, tuple):
        parts = dict(enumerate(parts or ()))
        return tuple(_observation_space(x, parts.get(i)) for i, x in enumerate(observation))
    if not isinstance(observation, jax.ShapeDtypeStruct):
        raise ConfigError(
            f"env gives observations of the unsupported type {type(observation).__name__}; make "
            "them an array, or a dict or tuple of arrays"
        )
    if isinstance(declared, spaces.Discrete) and observation.shape == ():
        return Discrete(int(declared.n))
    # Learning is in float32, even in JAX's 64-bit mode.
    return Box(observation.shape, observation.dtype.name.replace("float64", "float32"))
