"""Torsos map a batch of observations to features `[N, F]`, computing in `dtype`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from jaxrl.networks.layers import GAIN, BatchRenorm, Conv, Linear


class MLP(nn.Module):
    """Dense layers on every array of the observation, flattened and joined."""

    hidden_sizes: Sequence[int] = (64, 64)
    activation: Callable[[Array], Array] = nn.tanh
    dtype: DTypeLike = dataclasses.field(default="float32", kw_only=True)

    @nn.compact
    def __call__(self, observations: PyTree) -> Float[Array, "N F"]:
        arrays = jax.tree.leaves(observations)
        is_bits = all(x.dtype == bool for x in arrays) and jnp.dtype(self.dtype) == jnp.float32
        if not (is_bits and self.hidden_sizes):  # which a dense layer takes faster as they are
            arrays = [to_float(x, self.dtype) for x in arrays]
        x = jnp.concatenate([x.reshape(len(x), x.size // len(x)) for x in arrays], axis=-1)
        for index, size in enumerate(self.hidden_sizes):
            x = Linear(size, GAIN, name=f"dense_{index}").activated(self.activation, x)
        return x


class RenormedMLP(nn.Module):
    """An `MLP` with batch renormalisation on its input and after each activation, as CrossQ's."""

    hidden_sizes: Sequence[int] = (256, 256)
    activation: Callable[[Array], Array] = nn.relu

    @nn.compact
    def __call__(self, observations: PyTree) -> Float[Array, "N F"]:
        x = BatchRenorm(name="norm")(MLP(())(observations))
        for index, size in enumerate(self.hidden_sizes):
            x = self.activation(Linear(size, 1.0, name=f"dense_{index}")(x))
            x = BatchRenorm(name=f"norm_{index}")(x)
        return x


class MinAtarCNN(nn.Module):
    """Sixteen 3x3 filters, then dense layers (Young and Tian, 2019). Channels come last."""

    hidden_sizes: Sequence[int] = (128,)
    activation: Callable[[Array], Array] = nn.relu
    dtype: DTypeLike = dataclasses.field(default="float32", kw_only=True)

    @nn.compact
    def __call__(self, observations: Array) -> Float[Array, "N F"]:
        x = Conv(16, 3, padding="VALID", name="conv")(to_float(observations, self.dtype))
        mlp = MLP(self.hidden_sizes, self.activation, dtype=self.dtype, name="mlp")
        return mlp(self.activation(x))


class NatureCNN(nn.Module):
    """Three convolutions and a dense layer (Mnih et al., 2015). Channels come first or last.

    With 0 `features`, it has no dense layer.
    """

    features: int = 512
    dtype: DTypeLike = "float32"
    activation: Callable[[Array], Array] = dataclasses.field(default=nn.relu, kw_only=True)

    @nn.compact
    def __call__(self, observations: Array) -> Float[Array, "N F"]:
        x = to_float(channels_last(observations), self.dtype)
        for index, (depth, size, stride) in enumerate([(32, 8, 4), (64, 4, 2), (64, 3, 1)]):
            rectifies = index > 0 and self.activation is nn.relu
            x = x if index == 0 or rectifies else self.activation(x)
            x = Conv(depth, size, stride, "VALID", rectifies=rectifies, name=f"conv_{index}")(x)
        x = self.activation(x).reshape(len(x), -1)
        return self.activation(Linear(self.features, GAIN, name="dense")(x)) if self.features else x


class ImpalaCNN(nn.Module):
    """Per depth, a convolution, a pool and two residual blocks (Espeholt et al., 2018).

    Channels come first or last. Weights start as Glorot's, as in the Procgen baseline.
    """

    depths: Sequence[int] = (16, 32, 32)
    features: int = 256
    dtype: DTypeLike = "float32"

    @nn.compact
    def __call__(self, observations: Array) -> Float[Array, "N F"]:
        x = to_float(channels_last(observations), self.dtype)
        for stage, depth in enumerate(self.depths):
            conv = partial(Conv, depth, 3, kernel_init=nn.initializers.glorot_uniform())
            x = conv(pools=True, name=f"conv_{stage}")(x)
            for block in range(2):
                inner = conv(rectifies=True, name=f"block_{stage}_{block}_inner")(x)
                x = x + conv(rectifies=True, name=f"block_{stage}_{block}_outer")(inner)
        x = nn.relu(x).reshape(len(x), -1)
        return nn.relu(Linear(self.features, None, name="dense")(x))


class PerImage(nn.Module):
    """A copy of `cnn` for each array that is an image, and `mlp` for all the others, joined."""

    cnn: nn.Module
    mlp: nn.Module
    images: tuple[int, ...]  # their places among the observation's arrays

    @nn.compact
    def __call__(self, observations: PyTree) -> Float[Array, "N F"]:
        arrays = jax.tree.leaves(observations)
        features = [
            self.cnn.copy(name=f"cnn_{index}")(with_channels(arrays[index]))
            for index in self.images
        ]
        if others := [x for index, x in enumerate(arrays) if index not in self.images]:
            features.append(self.mlp(others))
        return jnp.concatenate(features, -1)


@functools.cache  # so that two networks of one config are equal
def activation_named(name: str) -> Callable[[Array], Array]:
    plain = getattr(nn, name.removeprefix("normed_"))
    return partial(_normed, plain) if name.startswith("normed_") else plain


def _normed(activation: Callable[[Array], Array], x: Array) -> Array:
    return activation(nn.LayerNorm(dtype=x.dtype)(x))


def with_channels(images: Array) -> Array:
    """Grey frames get a channel, and a stack of colour frames has all of theirs last."""
    if images.ndim == 5:
        return lax.collapse(jnp.moveaxis(jax.vmap(channels_last)(images), 1, -2), 3)
    return images[..., None] if images.ndim == 3 else images


def channels_last(images: Array) -> Array:
    """Images whose first axis is their shortest have their channels there, as envpool's do."""
    return jnp.moveaxis(images, 1, -1) if images.shape[1] < min(images.shape[2:]) else images


def to_float(batch: Array, dtype: DTypeLike) -> Array:
    is_pixels = batch.dtype == jnp.uint8 and batch.ndim > 2
    return batch.astype(dtype) / 255 if is_pixels else batch.astype(dtype)
