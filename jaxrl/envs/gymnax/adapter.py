"""gymnax environments, resetting on the step after an episode ends."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
from gymnax.environments.environment import Environment
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrl.core.errors import ConfigError, one_line, unknown_info
from jaxrl.core.readings import Reading
from jaxrl.core.records import TimeStep
from jaxrl.core.spaces import Box, Nested, Spec
from jaxrl.envs.batched import Batched
from jaxrl.envs.gymnax import seaquest
from jaxrl.envs.gymnax.spaces import action_space_of, observation_space_of, plain
from jaxrl.envs.moving import numbers_of, with_attributes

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


class OneGymnax:
    """A gymnax environment as an `Env`. A wrapper is reset with every episode."""

    logged: tuple[str, ...] = ()

    def __init__(self, env: Any, params: Any, reading: Reading, innermost: Any = None) -> None:
        self.env, self.params, self._is_plain = env, params, is_plain(env)
        self.reading = reading
        self._has_horizon = not reading.no_horizons and any(
            base.__module__ in _FINITE_HORIZONS for base in type(innermost or env).__mro__
        )

    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        reset = self.env.reset_env if self._is_plain else self.env.reset
        observation, state = reset(key, self.params)
        return state, TimeStep(plain(observation))

    def step(self, state: PyTree, action: Array, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        arguments = (key, state, action, self.params)
        if self._is_plain:
            game = seaquest if seaquest.has_own_pace(self.env, self.params) else self.env
            observation, state, reward, terminated, info = game.step_env(*arguments)
            truncated = self.env.is_truncated(state, self.params)
        else:
            _, state, reward, terminated, truncated, info = self.env.step(*arguments)
            observation = info["final_observation"]
        return state, self._timestep(observation, reward, terminated, truncated, info)

    def _timestep(
        self, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> TimeStep:
        for name in self.logged:
            numbers = [key for key, x in info.items() if getattr(x, "size", jnp.isscalar(x)) == 1]
            if name not in numbers:
                raise unknown_info(name, numbers)
        terminated, truncated = (jnp.asarray(x, bool).reshape(()) for x in (terminated, truncated))
        terminated = terminated | truncated if self._has_horizon else terminated
        info = {name: info[name] for name in self.logged}
        return TimeStep(plain(observation), reward, False, terminated, truncated, info=info)


class GymnaxEnv(Batched):
    def __init__(self, one: OneGymnax) -> None:
        env, params = self.env, self.params = one.env, one.params
        self.most_steps = getattr(params, "max_steps_in_episode", math.inf)
        # gymnax's own tasks are a few bounded formulas, which a check would slow.
        is_stock = type(env).__module__.startswith("gymnax.environments.")
        self.may_blow_up = not (is_stock and is_plain(env) and "step_env" not in vars(env))
        action = action_space_of(env.action_space(params), one.reading.plain_spaces)
        try:
            super().__init__(one, action.parts if isinstance(action, Nested) else action)
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(
                f"env fails on its first reset and step ({one_line(error)}); check env_options, "
                f"and that {type(env).__name__} follows the interface of gymnax 1.1"
            ) from error
        (state, timestep), declared = self._like, env.observation_space(params)
        seen = stored = observation_space_of(
            timestep.observation, declared, one.reading.plain_spaces
        )
        # MinAtar's floats are all 0 or 1. A rollout of booleans is a quarter of the size, and
        # `encode` turns them back before any network sees them.
        if type(env).__module__.startswith("gymnax.environments.minatar."):
            seen, stored = dataclasses.replace(seen, is_binary=True), Box(seen.shape, "bool")
        self.spec = Spec(seen, action)
        self._like = state, timestep._replace(observation=stored)
        self._most_passes = _MOST_PASSES.get(type(env).__module__, 0)

    def methods(self, *names: str) -> list[Any]:
        return [getattr(self.env, name, None) for name in names]

    def logging(self, names: tuple[str, ...]) -> Self:
        return type(self)(with_attributes(self._one, {"logged": names})).drawing(self._ranges)

    @property
    def _movable(self) -> list[str]:
        return [name for name in numbers_of(self.params) if name != "max_steps_in_episode"]

    def _one_with(self, options: Mapping[str, Any]) -> OneGymnax:
        changes = {"params": dataclasses.replace(self._one.params, **options)} if options else {}
        return with_attributes(self._one, changes)
