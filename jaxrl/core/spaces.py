"""What an environment's observations and actions look like, in plain hashable values."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@dataclasses.dataclass(frozen=True)
class Discrete:
    """One of the integers `0 .. size - 1`."""

    size: int
    shape = ()
    dtype = "int32"


@dataclasses.dataclass(frozen=True)
class Box:
    """An array. Actions have flat bounds `low` and `high`; observations need none."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    @classmethod
    def bounded(cls, shape: Any, low: Any, high: Any) -> "Box":
        """Actions between bounds that broadcast to `shape`."""
        shape = tuple(int(n) for n in shape)
        low, high = (np.broadcast_to(np.float32(x), shape).ravel().tolist() for x in (low, high))
        return cls(shape, "float32", tuple(low), tuple(high))

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class MultiDiscrete:
    """An action of several choices, with flat `sizes`. `size` counts all of their options."""

    sizes: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str = "int32"

    @classmethod
    def of(cls, sizes: Any, dtype: Any = "int32") -> "MultiDiscrete":
        dtype = jax.dtypes.canonicalize_dtype(dtype).name
        return cls(tuple(int(n) for n in np.ravel(sizes)), np.shape(sizes), dtype)

    @property
    def size(self) -> int:
        return sum(self.sizes)


@dataclasses.dataclass(frozen=True)
class Codes:
    """An observation of small integers. Entry `i` of its last axis is below `sizes[i]`."""

    shape: tuple[int, ...]
    sizes: tuple[int, ...]
    dtype = "uint8"

    @property
    def size(self) -> int:
        return sum(self.sizes)


Space = Discrete | MultiDiscrete | Box

ACTION_MASK = "action_mask"
CELL_SIZES = (11, 6, 4)  # how many objects, colours and states a maze has


@dataclasses.dataclass(frozen=True)
class Spec:
    """`observation` is a space, or dicts, tuples and lists of them."""

    observation: Any
    action: Space

    @property
    def has_action_mask(self) -> bool:
        """Whether observations have an entry that is 0 for each option that may not be taken."""
        mask = self.observation.get(ACTION_MASK) if isinstance(self.observation, dict) else None
        is_discrete = not isinstance(self.action, Box)
        return is_discrete and isinstance(mask, Box) and mask.shape == (self.action.size,)

    def blank_observation(self, *leading: int) -> Any:
        return jax.tree.map(lambda s: jnp.zeros((*leading, *s.shape), s.dtype), self.observation)

    def shaped(self, observation: Any, leading: tuple[int, ...]) -> Any:
        """Observations in their spaces' shapes, whether or not they were `flattened`."""
        return jax.tree.map(
            lambda s, x: x.reshape(*leading, *s.shape), self.observation, observation
        )

    def has_shapes_of(self, other: "Spec") -> bool:
        def shapes(spec: Spec) -> Any:
            return jax.tree.map(
                lambda s: (type(s), s.shape, getattr(s, "sizes", s.size)),
                (spec.observation, spec.action),
            )

        return shapes(self) == shapes(other)

    def env_action(self, action: jax.Array) -> jax.Array:
        """One sample from a policy's distribution, as the environment takes it."""
        if isinstance(self.action, Discrete):
            return action
        if isinstance(self.action, MultiDiscrete):
            return action.reshape(self.action.shape).astype(self.action.dtype)
        low, high = np.array([self.action.low, self.action.high], np.float32)
        return jnp.clip(action, low, high).reshape(self.action.shape)


def flattened(tree: Any, num_leading: int) -> Any:
    """Each array with at most one axis after its leading ones.

    A TPU pads an array's last two axes to tiles of 8 x 128, so 10 x 4 grows fiftyfold.
    """
    return jax.tree.map(
        lambda x: lax.collapse(x, num_leading) if x.ndim > num_leading + 1 else x, tree
    )
