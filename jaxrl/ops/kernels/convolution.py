"""A convolutional layer, in the fastest form that the device and shapes allow."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl.ops.kernels.forms import by_platform
from jaxrl.ops.kernels.images import Layer
from jaxrl.ops.kernels.native import calling, primitives

MOST_WEIGHTS = 9 * 128**2  # More would not stay in cache.

_WIDEST_VECTOR, _MOST_IN_IMAGE = 16, 2**24  # as the C++ has them
_HALF_VECTOR = 8  # Computing so many outputs twice is faster than XLA's computing them once.


def convolve(
    layer: Layer,
    x: Float[Array, "N H W C"],
    kernel: Float[Array, "KH KW C O"],
    bias: Float[Array, "O"],
) -> Float[Array, "N h w O"]:
    def native(x: Array, kernel: Array, bias: Array) -> Array:
        return primitives.apply(layer, x, widened(kernel), widened(bias))[..., : len(bias)]

    def widened(x: Array) -> Array:
        return jnp.concatenate([x, x], -1) if len(bias) == _HALF_VECTOR else x

    suits = is_native(layer, x, jax.eval_shape(widened, kernel))
    cpu = native if suits else layer.by_products
    return by_platform(layer.by_xla, x, kernel, bias, cpu=cpu)


def is_native(layer: Layer, x: Array, kernel: Array) -> bool:
    size, width, channels, outputs = kernel.shape
    return (
        primitives.suits(x, kernel, MOST_WEIGHTS)
        and (x.dtype, x.ndim) == (jnp.float32, 4)
        and layer.stride <= size == width
        and layer.padding in ("SAME", "VALID")
        and (layer.padding == "SAME" or size <= min(x.shape[1:3]))
        and outputs % _WIDEST_VECTOR == 0
        and math.prod(x.shape[1:3]) * max(channels, outputs) <= _MOST_IN_IMAGE
        and has_native_form()
    )


def has_native_form() -> bool:
    return calling.has_library("convolution")
