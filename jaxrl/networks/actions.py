"""From a network's flat outputs to a distribution over actions, and masking that."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrl.core.spaces import Discrete, MultiDiscrete, Space
from jaxrl.ops.distributions import Categorical, DiagonalGaussian, Distribution, MultiCategorical


def distribution_of(owner: nn.Module, output: Array, space: Space) -> Distribution:
    if isinstance(space, Discrete):
        return Categorical(output)
    if isinstance(space, MultiDiscrete):
        return MultiCategorical(_by_choice(output, space, -jnp.inf))
    log_std = owner.param("log_std", nn.initializers.zeros, output.shape[-1:], jnp.float32)
    return DiagonalGaussian(output, jnp.broadcast_to(log_std, output.shape))


def form_of(space: Space) -> tuple[type[Distribution], tuple[int, ...]]:
    """The distribution for `space`, and the shape of its first field for one observation."""
    if isinstance(space, MultiDiscrete):
        return MultiCategorical, (len(space.sizes), max(space.sizes))
    return Categorical if isinstance(space, Discrete) else DiagonalGaussian, (space.size,)


def with_mask(distribution: Distribution, mask: Array, space: Space) -> Distribution:
    """A mask that allows nothing, as in many a final observation, is ignored."""
    allowed = mask != 0
    if isinstance(space, MultiDiscrete):
        allowed = _by_choice(allowed, space, False)
    allowed |= ~allowed.any(-1, keepdims=True)
    return distribution._replace(logits=jnp.where(allowed, distribution[0], -jnp.inf))  # type: ignore[call-arg]


def as_features(action: Array, space: Space) -> Array:
    """One action as a vector of `space.size` floats, with each choice one-hot."""
    if isinstance(space, Discrete):
        return jax.nn.one_hot(action, space.size, dtype=jnp.float32)
    if isinstance(space, MultiDiscrete):
        parts = [x == np.arange(n) for x, n in zip(action.ravel(), space.sizes, strict=True)]
        return jnp.concatenate(parts, dtype=jnp.float32)
    return action.ravel().astype(jnp.float32)


def _by_choice(flat: Array, space: MultiDiscrete, filler: float) -> Array:
    """From every option of every choice `[..., size]`, to `[..., choices, most options]`."""
    if flat.shape[-1] != space.size:
        raise ValueError(f"{flat.shape[-1]} logits, where {space.sizes} needs {space.size}")
    sizes, options = np.array(space.sizes)[:, None], np.arange(max(space.sizes))
    indices = np.cumsum(sizes, 0) - sizes + np.minimum(options, sizes - 1)
    return jnp.where(options < sizes, flat[..., indices], filler)
