"""Torsos map a batch of observations to features `[N, F]`."""

import math
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxrl.networks.layers import Linear

_GAIN = math.sqrt(2)


class MLP(nn.Module):
    """Dense layers on every array of the observation, flattened and joined."""

    hidden_sizes: Sequence[int] = (64, 64)
    activation: Callable[[Array], Array] = nn.tanh

    @nn.compact
    def __call__(self, observations: PyTree) -> Float[Array, "N F"]:
        arrays = [_to_float(x).reshape(len(x), -1) for x in jax.tree.leaves(observations)]
        x = jnp.concatenate(arrays, axis=-1)
        for index, size in enumerate(self.hidden_sizes):
            x = self.activation(Linear(size, _GAIN, name=f"dense_{index}")(x))
        return x


class MinAtarCNN(nn.Module):
    """Sixteen 3x3 filters, then dense layers (Young and Tian, 2019). Channels come last."""

    hidden_sizes: Sequence[int] = (128,)
    activation: Callable[[Array], Array] = nn.relu

    @nn.compact
    def __call__(self, observations: Array) -> Float[Array, "N F"]:
        conv = nn.Conv(
            16, (3, 3), padding="VALID", kernel_init=nn.initializers.orthogonal(_GAIN), name="conv"
        )
        x = self.activation(conv(_to_float(observations)))
        return MLP(self.hidden_sizes, self.activation, name="mlp")(x)


def _to_float(batch: Array) -> Array:
    is_pixels = batch.dtype == jnp.uint8 and batch.ndim > 2
    return batch.astype(jnp.float32) / 255 if is_pixels else batch.astype(jnp.float32)
