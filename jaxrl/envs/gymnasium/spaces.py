"""From Gymnasium's spaces, which envpool shares, to jaxrl's."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from jaxrl.core.agents import JointSpec, Kind
from jaxrl.core.errors import ConfigError
from jaxrl.core.spaces import Box, Discrete, MultiDiscrete, Nested, Spec, narrowed
from jaxrl.envs.containers import kinds_of, plain_keys

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_INT32 = np.iinfo(np.int32)


def spec_of(observation_space: Any, action_space: Any, is_plain: bool) -> Spec:
    observation = _converted(partial(_observation, is_plain), observation_space, "observation")
    action = _converted(partial(_action, is_plain), action_space, "action")
    return Spec(observation, Nested.of(action))


def joint_spec_of(seen: Mapping[Any, Any], done: Mapping[Any, Any], state_size: int) -> JointSpec:
    """From each agent's spaces."""
    each = ((x, spec_of(seen[x[0]], done[x[0]], False)) for x in kinds_of(seen, done))
    return JointSpec.of((Kind(tuple(map(str, x)), spec) for x, spec in each), state_size)


def gymnasium_space(space: Any) -> spaces.Space:
    """The way back, for a space or for dicts and tuples of them."""
    if isinstance(space, dict):
        return spaces.Dict({str(name): gymnasium_space(x) for name, x in space.items()})
    if isinstance(space, tuple):
        return spaces.Tuple(map(gymnasium_space, space))
    if isinstance(space, Discrete):
        return spaces.Discrete(space.size, start=space.start)
    if isinstance(space, MultiDiscrete):
        sizes = np.reshape(space.sizes, space.shape)
        return spaces.MultiDiscrete(sizes, start=np.resize(space.starts or 0, space.shape))
    dtype: Any = np.dtype(space.dtype)
    if getattr(space, "low", ()):
        low, high = np.array([space.low, space.high], dtype).reshape(2, *space.shape)
        return spaces.Box(low, high, space.shape, dtype)
    if dtype.kind in "bf":
        low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
        return spaces.Box(low, high, space.shape, dtype)
    is_board = getattr(space, "holds", "counts") == "counts"  # which is not to pass for an image
    return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max - is_board, space.shape, dtype)


def _converted(convert: Callable[[Any], Any], space: Any, name: str) -> Any:
    if isinstance(space, spaces.Dict | Mapping):
        keys = plain_keys(space).items()
        return {new: _converted(convert, space[key], f"{name}[{key!r}]") for new, key in keys}
    if isinstance(space, spaces.Tuple):
        return tuple(_converted(convert, part, f"{name}[{i}]") for i, part in enumerate(space))
    if not isinstance(space, _ARRAYS):
        raise ConfigError(
            f"env's {name} is in the unsupported space {type(space).__name__}, which is not an "
            "array of one shape; wrap the environment to drop it or turn it into one"
        )
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        first = np.float64(space.start)
        if _exceeds_int32(first, first + getattr(space, "nvec", getattr(space, "n", 0)) - 1):
            raise ConfigError(
                f"env's {name} is in {space}, which goes past 32 bits; wrap the environment to "
                "count from 0, or use a Box"
            )
    return convert(space)


def _action(is_plain: bool, space: Any) -> Any:
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n), int(space.start), narrowed(int if is_plain else space.dtype))
    if isinstance(space, spaces.MultiDiscrete):
        return MultiDiscrete.of(space.nvec, space.dtype, space.start)
    if isinstance(space, spaces.MultiBinary):
        return MultiDiscrete.of(np.full(space.shape, 2), space.dtype)
    return Box.of_actions(space.shape, space.dtype, space.low, space.high, is_plain)


def _observation(is_plain: bool, space: Any) -> Any:
    if isinstance(space, spaces.Discrete) and (not is_plain or space.start == 0):
        return Discrete(int(space.n), int(space.start))
    box = Box.of_observations(space.shape, space.dtype, getattr(space, "high", 255), is_plain)
    if is_plain:
        return box
    if isinstance(space, spaces.MultiDiscrete):
        return MultiDiscrete.of(space.nvec, space.dtype, space.start)
    if isinstance(space, spaces.MultiBinary):
        return dataclasses.replace(box, holds="bits")
    would_wrap = space.dtype.itemsize == 8 and _exceeds_int32(space.low, space.high)
    return Box(box.shape) if would_wrap else box


def _exceeds_int32(low: Any, high: Any) -> bool:
    return bool(np.any(low < _INT32.min) or np.any(high > _INT32.max))
