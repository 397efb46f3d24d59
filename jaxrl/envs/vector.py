"""What the pools of Gymnasium and envpool share: when an episode opens, and what it shows."""

import abc
from typing import Any

import jax
import numpy as np

from jaxrl.core.records import TimeStep
from jaxrl.core.spaces import Spec


class VectorPool(abc.ABC):
    """The `Pool` of `count` environments, which its subclass steps together as `vector`."""

    def __init__(self, vector: Any, spec: Spec, count: int) -> None:
        self.vector, self.spec = vector, spec
        self._seen, self._structure = jax.tree.flatten(spec.observation)
        self._shapes = [(count, *x.shape) for x in jax.tree.leaves(spec.action_parts)]
        self._restarts: Any = np.ones(count, bool)

    def reset(self) -> TimeStep:
        self._restarts, no = np.ones_like(self._restarts), np.zeros_like(self._restarts)
        observation, info = self._reset()
        return self._timestep(observation, no, no, no, info)

    def step(self, action: Any) -> TimeStep:
        actions = jax.tree.leaves(action)
        # envpool aborts the process on a wrong length.
        if (shapes := [x.shape for x in actions]) != self._shapes:
            raise ValueError(f"actions have shapes {shapes}, but must have {self._shapes}")
        return self._timestep(*self._step(actions))

    def interrupt(self, which: np.ndarray) -> None:
        self._restarts = self._restarts | which

    def close(self) -> None:
        vector, self.vector = self.vector, None  # envpool's threads end with its last reference.
        vector.close()

    @abc.abstractmethod
    def _reset(self) -> tuple[list[np.ndarray], Any]:
        """The observation's arrays, and an `info`."""

    @abc.abstractmethod
    def _step(self, actions: list[np.ndarray]) -> tuple[Any, ...]:
        """The arguments of `_timestep`. The environments of `_restarts` are reset."""

    def _timestep(
        self, arrays: list[np.ndarray], reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> TimeStep:
        first, self._restarts = self._restarts, terminated | truncated
        typed = [np.asarray(x, space.dtype) for space, x in zip(self._seen, arrays, strict=True)]
        observation = jax.tree.unflatten(self._structure, typed)
        reward = np.float32(reward)
        return TimeStep(observation, reward, first, terminated, truncated & ~terminated)
