"""From Gymnasium's spaces and vector interface, which envpool shares, to jaxrl's."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from jaxrl.core.errors import ConfigError
from jaxrl.core.records import TimeStep
from jaxrl.core.spaces import Box, Discrete, MultiDiscrete, Space, Spec


def spec_of(observation_space: spaces.Space, action_space: spaces.Space) -> Spec:
    return Spec(_observation_space(observation_space), _action_space(action_space))


class VectorPool:
    """The `Pool` of a vector environment that resets on the step after an episode ends."""

    def __init__(self, vector: Any, spec: Spec, count: int, seeds: list[int] | None) -> None:
        self.vector, self.spec, self._seeds = vector, spec, seeds
        self._last: Any = np.ones(count, bool)
        self._interrupted: np.ndarray | None = None

    def reset(self) -> TimeStep:
        observation, info = self.vector.reset(seed=self._seeds)
        self._last, no = np.ones_like(self._last), np.zeros_like(self._last)
        return self._timestep(observation, no, no, no, info)

    def step(self, action: np.ndarray) -> TimeStep:
        # envpool aborts the process on a wrong length.
        if action.shape != (shape := (len(self._last), *self.spec.action.shape)):
            raise ValueError(f"actions have shape {action.shape}, but must have {shape}")
        observation, reward, terminated, truncated, info = self.vector.step(action)
        if (which := self._interrupted) is not None and which.any():
            observation, _ = self.vector.reset(options={"reset_mask": which})
            reward, terminated, truncated = (x * ~which for x in (reward, terminated, truncated))
            self._last = self._last | which
        self._interrupted = None
        return self._timestep(observation, reward, terminated, truncated, info)

    def interrupt(self, which: np.ndarray) -> None:
        self._interrupted = which & ~self._last

    def reseed(self, seeds: list[int]) -> None:
        self._seeds = seeds

    def close(self) -> None:
        vector, self.vector = self.vector, None  # envpool's threads end with its last reference.
        vector.close()

    def _timestep(
        self, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> TimeStep:
        first, self._last = self._last, terminated | truncated
        observation, reward = _conform(self.spec.observation, observation), np.float32(reward)
        return TimeStep(observation, reward, first, terminated, truncated & ~terminated)


def _conform(space: Any, x: Any) -> Any:
    if isinstance(space, dict):
        return {name: _conform(part, x[name]) for name, part in space.items()}
    if isinstance(space, tuple):
        return tuple(map(_conform, space, x))
    return np.asarray(x, space.dtype)


def _action_space(space: spaces.Space) -> Space:
    if isinstance(space, spaces.Discrete) and space.start == 0:
        return Discrete(int(space.n))
    if isinstance(space, spaces.MultiDiscrete) and not space.start.any():
        return MultiDiscrete.of(space.nvec, space.dtype)
    if isinstance(space, spaces.MultiBinary):
        return MultiDiscrete.of(np.full(space.shape, 2), space.dtype)
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return Box.bounded(space.shape, space.low, space.high)
    raise ConfigError(
        f"env has the unsupported action space {' '.join(repr(space).split())}; wrap it so that "
        "its actions are one Discrete or MultiDiscrete that starts at 0, or one Box of floats"
    )


def _observation_space(space: spaces.Space, name: str = "observation") -> Any:
    if isinstance(space, spaces.Dict | Mapping):
        return {key: _observation_space(part, f"{name}[{key!r}]") for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_observation_space(part, f"{name}[{i}]") for i, part in enumerate(space))
    if isinstance(space, spaces.Discrete) and space.start == 0:
        return Discrete(int(space.n))
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        dtype = jax.dtypes.canonicalize_dtype(space.dtype).name.replace("float64", "float32")
        return Box(tuple(int(n) for n in space.shape or ()), dtype)
    raise ConfigError(
        f"env's {name} is in the unsupported space {type(space).__name__}; wrap the environment "
        "to drop it or turn it into an array"
    )
