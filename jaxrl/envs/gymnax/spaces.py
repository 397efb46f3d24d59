"""From gymnax's spaces and observations to jaxrl's."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from gymnax.environments import spaces
from jaxtyping import PyTree

from jaxrl.core.errors import ConfigError
from jaxrl.core.spaces import Box, Discrete, MultiDiscrete, Nested, Space
from jaxrl.envs.containers import plain_keys


def plain(observation: PyTree) -> PyTree:
    """The observation in built-in containers, which a run folder can describe."""
    if isinstance(observation, Mapping):
        return {new: plain(observation[key]) for new, key in plain_keys(observation).items()}
    if isinstance(observation, tuple | list):
        return tuple(plain(part) for part in observation)
    return observation


def action_space_of(space: Any, is_plain: bool) -> Space:
    parts = _actions(space, is_plain)
    if isinstance(parts, tuple) and all(isinstance(x, Discrete) for x in parts):
        return MultiDiscrete.of([part.size for part in parts])
    return Nested.of(parts)


def _actions(space: Any, is_plain: bool) -> Any:
    if isinstance(space, spaces.Dict) and space.spaces:
        return {name: _actions(part, is_plain) for name, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple) and space.spaces:
        return tuple(_actions(part, is_plain) for part in space.spaces)
    if isinstance(space, spaces.Discrete) and space.n > 0:
        return Discrete(int(space.n))
    if isinstance(space, spaces.Box):
        # A bound is often a Python number, and means its nearest float32.
        kind = np.float32 if np.dtype(space.dtype) == np.float32 else float
        low, high = np.asarray(space.low, kind), np.asarray(space.high, kind)
        return Box.of_actions(np.atleast_1d(space.shape), space.dtype, low, high, is_plain)
    raise ConfigError(
        f"env has the unsupported action space {' '.join(repr(space).split())}; wrap it so that "
        "its actions are a Discrete, a Box, or a Dict or Tuple of them"
    )


def observation_space_of(observation: PyTree, declared: Any, is_plain: bool) -> PyTree:
    """Shapes come from a real observation. The declared space only tells what its numbers mean."""
    parts = getattr(declared, "spaces", None)
    if isinstance(observation, dict):
        parts = {str(k): x for k, x in parts.items()} if isinstance(parts, Mapping) else {}
        return {
            name: observation_space_of(x, parts.get(str(name)), is_plain)
            for name, x in observation.items()
        }
    if isinstance(observation, tuple):
        parts = dict(enumerate(parts or ()))
        return tuple(
            observation_space_of(x, parts.get(i), is_plain) for i, x in enumerate(observation)
        )
    if not isinstance(observation, jax.ShapeDtypeStruct):
        raise ConfigError(
            f"env gives observations of the unsupported type {type(observation).__name__}; make "
            "them an array, or a dict or tuple of arrays"
        )
    if isinstance(declared, spaces.Discrete) and observation.shape == ():
        return Discrete(int(declared.n))
    choices = list(parts) if isinstance(declared, spaces.Tuple) else [declared]  # type: ignore[arg-type]
    is_choices = all(isinstance(x, spaces.Discrete) for x in choices)
    if not is_plain and is_choices and observation.shape == (len(choices),):
        return MultiDiscrete.of([x.n for x in choices])
    high = getattr(declared, "high", 255)
    return Box.of_observations(observation.shape, observation.dtype, high, is_plain)
