"""gymnax environments, resetting on the step after an episode ends."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from gymnax.environments.environment import Environment
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrl.core.errors import ConfigError, one_line
from jaxrl.core.records import TimeStep
from jaxrl.core.spaces import Box, Nested, Spec
from jaxrl.envs.gymnax_spaces import action_space_of, observation_space_of, plain
from jaxrl.kernels.loops import with_bounded_loops
from jaxrl.kernels.sparse import replace_rows, select
from jaxrl.kernels.threefry import STANDARD

# Games whose step has a `while_loop`, and its most passes. Asterix tries seven slots.
_MOST_PASSES = {"gymnax.environments.minatar.asterix": 7}

# Tasks whose step limit is part of the task, so that nothing follows it.
_FINITE_HORIZONS = {
    "gymnax.environments.bsuite.discounting_chain",
    "gymnax.environments.minatar.freeway",
    "gymnax.environments.misc.bernoulli_bandit",
    "gymnax.environments.misc.gaussian_bandit",
    "gymnax.environments.misc.meta_maze",
    "gymnax.environments.misc.point_robot",
}


def is_plain(env: Any) -> bool:
    """Whether `step_env` and `reset_env` are all there is. A wrapper would forward those."""
    return all(
        getattr(type(env), name, None) is getattr(Environment, name) and name not in vars(env)
        for name in ("step", "reset")
    )


class GymnaxEnv:
    """The `CompiledEnv` of one gymnax environment. With `version` 1 it takes wrappers too."""

    draws_ahead = False  # Its state may be far larger than a row of the rollout.

    def __init__(self, env: Any, params: Any, version: int) -> None:
        self.env, self.params, self._is_plain = env, params, is_plain(env)
        self._has_horizon = version > 1 and any(
            base.__module__ in _FINITE_HORIZONS for base in type(self._innermost).__mro__
        )
        self.most_steps = getattr(params, "max_steps_in_episode", math.inf)
        action = action_space_of(env.action_space(params), version)
        parts = action.parts if isinstance(action, Nested) else action
        blank = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), parts)
        try:
            self._state_shapes, observation = jax.eval_shape(self._first_step, blank)
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(
                f"env fails on its first reset and step ({one_line(error)}); check env_options, "
                f"and that {type(env).__name__} follows the interface of gymnax 1.1"
            ) from error
        declared = env.observation_space(params)
        self.spec = Spec(observation_space_of(observation, declared, version), action, version)
        # MinAtar's floats are all 0 or 1. A rollout of booleans is a quarter of the size, and
        # `encode` turns them back before any network sees them.
        is_minatar = type(env).__module__.startswith("gymnax.environments.minatar.")
        self._stored = Box(observation.shape, "bool") if is_minatar else self.spec.observation

    @property
    def _innermost(self) -> Any:
        return self.env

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
        return state, self._timestep(observation, reward, terminated, truncated)

    def _timestep(self, observation: Any, reward: Any, terminated: Any, truncated: Any) -> TimeStep:
        terminated, truncated = (jnp.asarray(x, bool).reshape(()) for x in (terminated, truncated))
        terminated = terminated | truncated if self._has_horizon else terminated
        return TimeStep(
            observation=observation,
            reward=jnp.asarray(reward, jnp.float32).reshape(()),
            first=jnp.array(False),
            terminated=terminated,
            truncated=truncated & ~terminated,
        )

    def _first_step(self, action: Array) -> tuple[PyTree, PyTree]:
        key = jax.random.key(0, impl=STANDARD)
        observation, state = self._raw_reset(key)
        before = jax.tree.map(jnp.asarray, (plain(observation), state))
        state, timestep = self._raw_step(before[1], action, key)
        # Where `reset_env` writes 0 and `step_env` 0.5, the field is a float.
        observation, state = select(timestep.first, before, (plain(timestep.observation), state))
        return state, observation

    def _typed(self, state: PyTree, timestep: TimeStep) -> tuple[PyTree, TimeStep]:
        """Give resets and steps the same types, as loops and branches require."""
        state, observation = jax.tree.map(
            lambda like, x: jnp.asarray(x, like.dtype),
            (self._state_shapes, self._stored),
            (state, plain(timestep.observation)),
        )
        return state, timestep._replace(observation=observation)
