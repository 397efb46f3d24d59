"""The end of a network: from features to a value and a distribution over allowed actions."""

from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl.core.errors import ConfigError
from jaxrl.core.spaces import Box, Discrete, MultiDiscrete, Nested, Space
from jaxrl.networks.interface import Outputs
from jaxrl.networks.layers import Linear
from jaxrl.ops import Categorical, DiagonalGaussian, Hybrid, MultiCategorical, SquashedGaussian
from jaxrl.ops.distributions import Distribution

# An entropy bonus with nothing to learn would raise `log_std` until the samples overflowed.
_LOG_STD_LIMITS = (-15.0, 10.0)
_LEAST_STD = 1e-3


def outputs_of(owner: Any, actor: Float[Array, "T B F"], critic: Float[Array, "T B F"]) -> Outputs:
    """An algorithm may give `owner` a `head` in place of both, or a `critic_head` for one."""
    if owner.head is not None:
        outputs = Outputs(*owner.head(actor))
    else:
        # A small policy head makes the first policy nearly uniform.
        output = Linear(owner.action_space.size, 0.01, name="policy_head")(actor)
        if owner.squashes:
            distribution = _squashed(owner, output, actor)
        else:
            space = owner.action_space
            distribution = in_bounds(distribution_of(owner, output, space), space)
        if owner.critic_head is None:
            return Outputs(distribution, Linear(1, 1.0, name="value_head")(critic)[..., 0])
        outputs = Outputs(distribution, owner.critic_head(critic))
    chex.assert_tree_shape_prefix(outputs, actor.shape[:2], custom_message="A head keeps T and B")
    return outputs


def _squashed(owner: Any, mean: Array, features: Array) -> Any:
    frame = frame_of(owner.action_space, "squash_actions", "leave it out")
    if owner.has_std_head:
        raw = Linear(mean.shape[-1], 0.01, name="std_head")(features)
        log_std = jnp.log(jax.nn.softplus(raw) + _LEAST_STD)
    else:
        log_std = _shared_log_std(owner, mean)
    return SquashedGaussian(*jnp.broadcast_arrays(mean, log_std, *frame))


def _shared_log_std(owner: nn.Module, mean: Array) -> Array:
    return _limited(owner.param("log_std", nn.initializers.zeros, mean.shape[-1:], jnp.float32))


def distribution_of(owner: nn.Module, output: Array, space: Space) -> Distribution:
    space = _flat(space)
    if isinstance(space, Discrete):
        return Categorical(output)
    if isinstance(space, MultiDiscrete):
        return MultiCategorical(_by_choice(output, space, -jnp.inf))
    if isinstance(space, Nested):
        logits, mean = jnp.split(output, [space.choices.size], -1)
        numbers = distribution_of(owner, mean, space.numbers)
        return Hybrid(_by_choice(logits, space.choices, -jnp.inf), *numbers)
    return DiagonalGaussian(output, jnp.broadcast_to(_shared_log_std(owner, output), output.shape))


def in_bounds(distribution: Distribution, space: Space) -> Distribution:
    """From a Gaussian over numbers near ±1, to one in the units of the action's bounds."""
    numbers = space.numbers if isinstance(space, Nested) else space
    is_gaussian = isinstance(distribution, DiagonalGaussian | Hybrid)
    if not (is_gaussian and isinstance(numbers, Box) and numbers.scale):
        return distribution
    unit: Any = distribution
    centre, scale = np.array([numbers.centre, numbers.scale], np.float32)
    return unit._replace(mean=centre + scale * unit.mean, log_std=unit.log_std + np.log(scale))


def frame_of(space: Space, user: str, fix: str) -> tuple[np.ndarray, np.ndarray]:
    """The centre and the half-range of an action, for a `user` that squashes it."""
    parts = jax.tree.leaves(space.parts if isinstance(space, Nested) else space)
    if others := [type(x).__name__ for x in parts if not isinstance(x, Box)]:
        raise ConfigError(f"env has a {others[0]} action, but {user} needs continuous ones; {fix}")
    bounds = np.concatenate([np.array([x.low, x.high], np.float32) for x in parts], 1)
    if not (np.abs(bounds) < 1e30).all():
        raise ConfigError(
            f"env's actions are unbounded, but {user} squashes them between two bounds; give the "
            f"action space finite ones, or {fix}"
        )
    return (bounds[1] + bounds[0]) / 2, (bounds[1] - bounds[0]) / 2


def can_squash(space: Space) -> bool:
    try:
        frame_of(space, "", "")
    except ConfigError:
        return False
    return True


def form_of(space: Space) -> tuple[type[Distribution], tuple[int, ...]]:
    """The distribution for `space`, and the shape of its first field for one observation."""
    space = _flat(space)
    if isinstance(space, Nested):
        return Hybrid, form_of(space.choices)[1]
    if isinstance(space, MultiDiscrete):
        return MultiCategorical, (len(space.sizes), max(space.sizes))
    return Categorical if isinstance(space, Discrete) else DiagonalGaussian, (space.size,)


def with_mask(distribution: Distribution, mask: Array, space: Space) -> Distribution:
    """A mask that allows nothing, as in many a final observation, is ignored."""
    allowed, space = mask != 0, space.choices if isinstance(space, Nested) else space
    if isinstance(space, MultiDiscrete):
        allowed = _by_choice(allowed, space, False)
    allowed |= ~allowed.any(-1, keepdims=True)
    return type(distribution)(jnp.where(allowed, distribution[0], -jnp.inf), *distribution[1:])


def as_features(sample: Array, space: Space) -> Array:
    """One sample as `space.size` floats: choices one-hot, and numbers as the head gives them."""
    space = _flat(space)
    if isinstance(space, Discrete):
        return jax.nn.one_hot(sample, space.size, dtype=jnp.float32)
    if isinstance(space, MultiDiscrete):
        parts = [x == np.arange(n) for x, n in zip(sample.ravel(), space.sizes, strict=True)]
        return jnp.concatenate(parts, dtype=jnp.float32)
    if isinstance(space, Nested):
        choices, numbers = jnp.split(sample, [len(space.choices.sizes)])
        return jnp.append(as_features(choices, space.choices), as_features(numbers, space.numbers))
    x = sample.ravel().astype(jnp.float32)
    return (x - np.float32(space.centre)) / np.float32(space.scale) if space.scale else x  # type: ignore[arg-type]


def _flat(space: Space) -> Space:
    """Only an action with both choices and numbers needs a distribution of its own."""
    if not isinstance(space, Nested) or (space.choices.size and space.numbers.size):
        return space
    return space.choices if space.choices.size else space.numbers


@jax.custom_vjp
def _limited(log_std: Array) -> Array:
    return jnp.clip(log_std, *_LOG_STD_LIMITS)


def _only_inward(log_std: Array, gradient: Array) -> tuple[Array]:
    """With `clip`'s own gradient, a parameter that had crossed a limit could never come back."""
    return (jnp.where((log_std - _limited(log_std)) * gradient < 0, 0, gradient),)


_limited.defvjp(lambda log_std: (_limited(log_std), log_std), _only_inward)


def _by_choice(flat: Array, space: MultiDiscrete, filler: float) -> Array:
    """From every option of every choice `[..., size]`, to `[..., choices, most options]`."""
    if flat.shape[-1] != space.size:
        raise ValueError(f"{flat.shape[-1]} logits, where {space.sizes} needs {space.size}")
    sizes, options = np.array(space.sizes)[:, None], np.arange(max(space.sizes))
    indices = np.cumsum(sizes, 0) - sizes + np.minimum(options, sizes - 1)
    return jnp.where(options < sizes, flat[..., indices], filler)
