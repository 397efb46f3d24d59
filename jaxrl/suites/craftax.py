"""Craftax and Craftax-Classic, as `craftax:NAME`."""

import dataclasses
import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from craftax.craftax_env import make_craftax_env_from_name
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrl import extend
from jaxrl.core.config.settings import checked
from jaxrl.core.errors import unknown
from jaxrl.extend import TimeStep

__all__ = ["Craftax"]

_NAMES = [
    f"Craftax{game}-{view}-v1" for game in ("", "-Classic") for view in ("Symbolic", "Pixels")
]
_BLOCK_PIXELS = 16


class Craftax(extend.Env):
    """A Craftax environment as an `extend.Env`. `options` replace fields of its parameters."""

    has_costly_reset = True

    def __init__(self, env: Any, params: Any = None, **options: Any) -> None:
        params = env.default_params if params is None else params
        fields = {x.name: getattr(params, x.name) for x in dataclasses.fields(params)}
        for name, value in options.items():
            if name not in fields:
                raise unknown("env_options entry", name, fields)
            least = 1 if name == "max_timesteps" else None
            options[name] = checked(
                f"env_options.{name}", value, type(fields[name]), at_least=least
            )
        self.env, self.params = env, params.replace(**options)
        self.time_limit = self.params.max_timesteps
        self.observation_space = spaces.Box(0, 1, env.observation_space(self.params).shape)
        self.action_space = spaces.Discrete(env.action_space(self.params).n)
        # The game takes seconds to trace, so each of these is traced once.
        self.reset = jax.jit(self.reset, inline=True)  # type: ignore[method-assign]
        self.step = jax.jit(self.step, inline=True)  # type: ignore[method-assign]

    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        observation, state = self.env.reset_env(key, self.params)
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state), TimeStep(
            observation
        )

    def step(self, state: PyTree, action: Array, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        observation, state, reward, done, info = self.env.step_env(key, state, action, self.params)
        terminated = self.env.is_terminal(state, self.params.replace(max_timesteps=2**31 - 1))
        # Its "score" is left out, since Crafter's score is of the rates and not of one episode.
        rates = {name.lower(): x for name, x in info.items() if name.startswith("Achievements/")}
        return state, TimeStep(observation, reward, False, terminated, done, info=rates)

    def render(self, state: PyTree) -> np.ndarray:
        return np.asarray(_painter(type(state).__module__.split(".")[1])(state))


@functools.cache
def _painter(game: str) -> Any:
    renderer = importlib.import_module(f"craftax.{game}.renderer")
    return jax.jit(renderer.make_craftax_pixel_renderer(_BLOCK_PIXELS))


def make(env: Any, **options: Any) -> Craftax:
    if isinstance(env, str):
        env = make_craftax_env_from_name(env, auto_reset=False)
    return Craftax(env, **options)


def names() -> list[str]:
    return list(_NAMES)
