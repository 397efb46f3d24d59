"""What an environment's observations and actions look like, in plain values."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl.core.bounds import gaussian_frame, representable
from jaxrl.core.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class Discrete:
    """One of `size` integers from `start` on."""

    size: int
    start: int = 0
    dtype: str = "int32"
    shape = ()

    def action(self, sample: jax.Array) -> jax.Array:
        return (sample + self.start if self.start else sample).astype(self.dtype)


@dataclasses.dataclass(frozen=True)
class Box:
    """An array. An action has flat bounds, and an observation may say how to read it."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    # Where a new policy's Gaussian lies and how wide it is, unless those are 0 and 1 throughout.
    centre: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()
    # "bits" are never standardised. uint8 with two or more axes is pixels, unless it is "counts".
    holds: str = ""
    # Whether its floats are all 0 or 1. That changes no shape, so a policy suits either kind.
    is_binary: bool = dataclasses.field(default=False, compare=False, repr=False)

    @classmethod
    def of_actions(cls, shape: Any, dtype: Any, low: Any, high: Any, is_plain: bool) -> "Box":
        """Between bounds that broadcast to `shape`."""
        shape = tuple(int(n) for n in shape)
        bounds = np.array([np.broadcast_to(x, shape).ravel() for x in (low, high)], np.float64)
        frame: tuple[np.ndarray, ...] = ()
        if is_plain:
            dtype, bounds = "float32", bounds.astype(np.float32)
        else:
            dtype = narrowed(dtype)
            bounds = representable(bounds, dtype)
            frame = gaussian_frame(*bounds)
        flat: list[Any] = [tuple(x.tolist()) for x in (*bounds, *frame)]
        return cls(shape, dtype, *flat)

    @classmethod
    def of_observations(cls, shape: Any, dtype: Any, high: Any, is_plain: bool) -> "Box":
        """Bytes are an image only if they are declared to go up to 255."""
        shape = tuple(int(n) for n in shape)
        dtype = jax.dtypes.canonicalize_dtype(dtype).name.replace("float64", "float32")
        is_board = not is_plain and dtype == "uint8" and len(shape) > 1 and np.max(high) < 255
        return cls(shape, dtype, holds="counts" if is_board else "")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def has_unit_scale(self) -> bool:
        """Whether an observation is pixels or booleans, which a network sees between 0 and 1."""
        is_pixels = self.dtype == "uint8" and len(self.shape) > 1 and self.holds != "counts"
        return is_pixels or self.is_binary or self.dtype == "bool"

    def action(self, sample: jax.Array) -> jax.Array:
        """The nearest one in this space."""
        low, high = np.array([self.low, self.high], np.float32)
        x = sample.astype(jnp.float32).reshape(self.size)
        x = x if jnp.issubdtype(self.dtype, jnp.floating) else jnp.round(x)
        return jnp.clip(x, low, high).reshape(self.shape).astype(self.dtype)


@dataclasses.dataclass(frozen=True)
class MultiDiscrete:
    """Several choices, with flat `sizes` and `starts`. `size` counts all of their options."""

    sizes: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str = "int32"
    starts: tuple[int, ...] = ()  # unless all are 0

    @classmethod
    def of(cls, sizes: Any, dtype: Any = "int32", starts: Any = 0) -> "MultiDiscrete":
        flat = [tuple(int(n) for n in np.ravel(x)) for x in (sizes, starts)]
        dtype = jax.dtypes.canonicalize_dtype(dtype).name
        return cls(flat[0], np.shape(sizes), dtype, flat[1] if any(flat[1]) else ())

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def action(self, sample: jax.Array) -> jax.Array:
        choices = sample + np.array(self.starts, np.int32) if self.starts else sample
        return choices.reshape(self.shape).astype(self.dtype)


@dataclasses.dataclass(frozen=True)
class Nested:
    """An action that is dicts and tuples of the others.

    A policy samples it as one vector: all of its `choices`, and then all of its `numbers`.
    """

    parts: Any

    @classmethod
    def of(cls, parts: Any) -> "Space":
        """One space alone is an action as it is."""
        return cls(parts) if isinstance(parts, dict | tuple) else parts

    @property
    def choices(self) -> MultiDiscrete:
        parts = (x for x in jax.tree.leaves(self.parts) if not isinstance(x, Box))
        return MultiDiscrete.of([n for x in parts for n in getattr(x, "sizes", [x.size])])

    @property
    def numbers(self) -> Box:
        boxes = [x for x in jax.tree.leaves(self.parts) if isinstance(x, Box)]
        flat = Box((sum(x.size for x in boxes),))
        if not any(x.scale for x in boxes):
            return flat
        centre = tuple(c for x in boxes for c in x.centre or [0.0] * x.size)
        scale = tuple(s for x in boxes for s in x.scale or [1.0] * x.size)
        return dataclasses.replace(flat, centre=centre, scale=scale)

    @property
    def size(self) -> int:
        return self.choices.size + self.numbers.size

    def action(self, sample: jax.Array) -> Any:
        count = len(self.choices.sizes)
        choices, numbers = sample[:count].astype(jnp.int32), sample[count:]

        def take(space: Any) -> jax.Array:
            nonlocal choices, numbers
            if isinstance(space, Box):
                part, numbers = jnp.split(numbers, [space.size])
            else:
                part, choices = jnp.split(choices, [math.prod(space.shape)])
            return space.action(part).reshape(space.shape)

        return jax.tree.map(take, self.parts)


@dataclasses.dataclass(frozen=True)
class Codes:
    """An observation of small integers. Entry `i` of its last axis is below `sizes[i]`."""

    shape: tuple[int, ...]
    sizes: tuple[int, ...]
    dtype = "uint8"

    @classmethod
    def of_cells(cls, *shape: int) -> "Codes":
        """MiniGrid's object, colour and state, in turn along the last axis."""
        return cls(shape, (CELL_SIZES * shape[-1])[: shape[-1]])

    @property
    def size(self) -> int:
        return sum(self.sizes)


Space = Discrete | MultiDiscrete | Box | Nested

ACTION_MASK, ACHIEVED, DESIRED = "action_mask", "achieved_goal", "desired_goal"
CELL_SIZES = (11, 6, 4)  # how many objects, colours and states a maze has


@dataclasses.dataclass(frozen=True)
class Spec:
    """An environment's spaces. `observation` is one, or dicts and tuples of them.

    `action.size` is the number of outputs that a policy needs.
    """

    observation: Any
    action: Space
    privileged: tuple[str, ...] = dataclasses.field(default=(), repr=False)  # only critics see them
    reading: tuple[str, ...] = dataclasses.field(default=(), repr=False)  # a policy's `env_reading`

    @property
    def public(self) -> "Spec":
        """Without the privileged entries of the observation."""
        if not self.privileged:
            return self
        shown = {name: x for name, x in self.observation.items() if name not in self.privileged}
        return Spec(shown, self.action, reading=self.reading)

    @property
    def lead(self) -> "Spec":
        """Those of the first agent, where there are several."""
        return self

    @property
    def scales_own_heads(self) -> bool:
        """Whether the Gaussian of a user's network is stretched over the action's bounds."""
        return "unscaled_heads" not in self.reading

    @property
    def has_action_mask(self) -> bool:
        """Whether observations have an entry that is 0 for each option that may not be taken."""
        mask = self.observation.get(ACTION_MASK) if isinstance(self.observation, dict) else None
        choices = self.action.choices if isinstance(self.action, Nested) else self.action
        is_array = isinstance(mask, Box | MultiDiscrete) and mask.shape == (choices.size,)
        return is_array and not isinstance(choices, Box)

    @property
    def action_parts(self) -> Any:
        """The spaces of the arrays of an action."""
        return self.action.parts if isinstance(self.action, Nested) else self.action

    def blank_observation(self, *leading: int) -> Any:
        return jax.tree.map(lambda s: jnp.zeros((*leading, *s.shape), s.dtype), self.observation)

    def shaped(self, observation: Any, leading: tuple[int, ...]) -> Any:
        """Observations in their spaces' shapes, whether or not they were `flattened`."""
        return jax.tree.map(
            lambda s, x: x.reshape(*leading, *s.shape), self.observation, observation
        )

    def has_shapes_of(self, other: "Spec") -> bool:
        """Whether a policy for one suits the other. Types and bounds may differ."""

        def shape(s: Any) -> Any:
            options = (getattr(s, name, None) for name in ("sizes", "start", "starts"))
            return type(s), s.shape, s.size, *options

        ours, theirs = (named((x.observation, x.action_parts)) for x in (self, other))
        return jax.tree.map(shape, ours) == jax.tree.map(shape, theirs)

    def env_action(self, sample: jax.Array) -> Any:
        """One sample from a policy's distribution, as the environment takes it."""
        return self.action.action(sample)

    def admitted(self, action: Any) -> Any:
        """An action for a like space, within this one's bounds and in its types."""
        return jax.tree.map(
            lambda s, x: s.action(x) if isinstance(s, Box) else x.astype(s.dtype),
            self.action_parts,
            action,
        )


def narrowed(dtype: Any) -> str:
    """A policy acts in 32 bits, even in JAX's 64-bit mode."""
    return np.dtype(dtype).name.replace("64", "32")


def named(tree: Any) -> Any:
    """With every key as text."""
    if isinstance(tree, Mapping):
        return {str(key): named(part) for key, part in tree.items()}
    return tuple(map(named, tree)) if isinstance(tree, tuple) else tree


def arranged(spaces: Any, observation: Any, name: str = "observation") -> Any:
    """`observation` in the containers of `spaces`, from any kind of mapping or sequence."""
    if isinstance(spaces, dict):
        found = {str(k): x for k, x in observation.items()} if hasattr(observation, "items") else {}
        if missing := [key for key in spaces if str(key) not in found]:
            raise ConfigError(f"{name} lacks {missing}; it must be a dict with {list(spaces)}")
        return {k: arranged(part, found[str(k)], f"{name}[{k!r}]") for k, part in spaces.items()}
    if isinstance(spaces, tuple):
        if isinstance(observation, Mapping) or len(observation) != len(spaces):
            raise ConfigError(f"{name} must be a tuple of {len(spaces)} parts, as in training")
        return tuple(arranged(s, observation[i], f"{name}[{i}]") for i, s in enumerate(spaces))
    return observation


def flattened(tree: Any, num_leading: int) -> Any:
    """Each array with at most one axis after its `num_leading` first.

    A TPU pads an array's last two axes to tiles of 8 x 128, so 10 x 4 grows fiftyfold.
    """
    return jax.tree.map(
        lambda x: lax.collapse(x, num_leading) if x.ndim > num_leading + 1 else x, tree
    )
