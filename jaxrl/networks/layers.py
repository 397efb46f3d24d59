"""The layers of the built-in networks. Weights are float32, whatever the type of the input."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxrl.networks import modes
from jaxrl.ops.kernels.convolution import convolve
from jaxrl.ops.kernels.dense import ACTIVATIONS, dense
from jaxrl.ops.kernels.images import Layer
from jaxrl.ops.kernels.orthogonal import orthogonal

GAIN = math.sqrt(2)

_EPSILON = 1e-3


class Linear(nn.Module):
    """`nn.Dense` with orthogonal weights, or Glorot's without `gain`, as `[outputs, inputs]`.

    With wide inputs, XLA's CPU backend computes the gradient in this layout a fifth faster.
    """

    size: int
    gain: float | None

    @nn.compact
    def __call__(self, x: Array, _activation: Callable[[Array], Array] | None = None) -> Array:
        init: Any = nn.initializers.glorot_uniform()
        if self.gain is not None:
            init = partial(orthogonal, self.gain)
        weight = self.param("weight", init, (self.size, x.shape[-1]), jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.size,), jnp.float32)
        # A CPU multiplies `[B, 1, F]`, as one observation under vmap is, a row at a time.
        rows = x.reshape(*(n for n in x.shape[:-1] if n != 1), x.shape[-1])
        dtype = jnp.float32 if x.dtype == bool else x.dtype
        y = dense(rows, weight.astype(dtype), bias.astype(dtype), _activation)
        return y.reshape(*x.shape[:-1], self.size)

    @nn.nowrap  # so that an activation's own parameters belong to the caller
    def activated(self, activation: Callable[[Array], Array], x: Array) -> Array:
        """`activation(self(x))`. A CPU takes a narrow layer and its tanh or ReLU as one kernel."""
        return self(x, activation) if activation in ACTIVATIONS else activation(self(x))


class Conv(nn.Module):
    """A square convolution of float images `[N, H, W, C]`, with the parameters of `nn.Conv`.

    On a CPU it trains many times faster than `nn.Conv`. `padding` is "SAME" or "VALID". With
    `rectifies` a ReLU comes first, and with `pools` a 3x3 max pool of stride 2 comes last. Both
    are faster here than as layers of their own.
    """

    features: int
    size: int
    stride: int = 1
    padding: str = "SAME"
    kernel_init: nn.initializers.Initializer = nn.initializers.orthogonal(GAIN)
    rectifies: bool = dataclasses.field(default=False, kw_only=True)
    pools: bool = dataclasses.field(default=False, kw_only=True)

    @nn.compact
    def __call__(self, x: Float[Array, "N H W C"]) -> Float[Array, "N h w features"]:
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
        dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else jnp.float32
        x, kernel, bias = (array.astype(dtype) for array in (x, kernel, bias))
        return convolve(
            Layer(self.stride, self.padding, self.rectifies, self.pools), x, kernel, bias
        )


class BatchRenorm(nn.Module):
    """BatchNorm whose outputs in learning are those of the running statistics (Ioffe, 2017).

    The gradient is still BatchNorm's. For its first `warm_up` steps it is BatchNorm throughout.
    """

    momentum: float = 0.99
    warm_up: int = 100_000

    @nn.compact
    def __call__(self, x: Array) -> Array:
        size, ones, zeros = x.shape[-1:], nn.initializers.ones, nn.initializers.zeros
        scale, bias = self.param("scale", ones, size), self.param("bias", zeros, size)
        mean = self.variable("batch_stats", "mean", jnp.zeros, size, jnp.float32)
        variance = self.variable("batch_stats", "var", jnp.ones, size, jnp.float32)
        steps = self.variable("batch_stats", "steps", jnp.zeros, (), jnp.float32)
        centre, std = mean.value, jnp.sqrt(variance.value + _EPSILON)
        if now := modes.mode():
            new_mean, new_variance = modes.batch_moments(x, -1, now)
            new_std, is_warm = jnp.sqrt(new_variance + _EPSILON), steps.value >= self.warm_up
            ratio = jnp.where(is_warm, jnp.clip(new_std / std, 1 / 3, 3), 1)
            shift = jnp.where(is_warm, jnp.clip((new_mean - centre) / std, -5, 5), 0)
            std = new_std / lax.stop_gradient(ratio)
            centre = new_mean - lax.stop_gradient(shift) * std
            mean.value += (1 - self.momentum) * (new_mean - mean.value)
            variance.value += (1 - self.momentum) * (new_variance - variance.value)
            steps.value += 1
        return x * (scale / std) + (bias - centre * scale / std)
