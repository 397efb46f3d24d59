"""A convolutional or dense layer, in the fastest form that the device and shapes allow."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl.ops.kernels.forms import by_platform, forced, is_for_cpu
from jaxrl.ops.kernels.images import Layer
from jaxrl.ops.kernels.native import building, primitives

_HALF_VECTOR = 8  # Computing so many outputs twice is faster than XLA's computing them once.
_LEAST_BITS = 128  # With fewer, the gain is not worth needing a compiler.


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


def dense(x: Array, weight: Float[Array, "O I"], bias: Float[Array, "O"]) -> Float[Array, "*N O"]:
    """`x @ weight.T + bias`. For many booleans, a CPU adds up the weights of the true ones."""

    def plain(x: Array, weight: Array, bias: Array) -> Array:
        return jnp.einsum("...i,oi->...o", x.astype(weight.dtype), weight) + bias

    def as_images(x: Array, weight: Array) -> tuple[Array, Array]:
        return x.reshape(-1, 1, 1, x.shape[-1]), weight.T[None, None]

    def adding(x: Array, weight: Array, bias: Array) -> Array:
        return primitives.apply(layer, *as_images(x, weight), bias).reshape(*x.shape[:-1], -1)

    layer, is_bits = Layer(1, "VALID"), x.dtype == bool and x.shape[-1] >= _LEAST_BITS
    if is_bits and is_native(layer, *jax.eval_shape(as_images, x, weight)):
        return by_platform(plain, x, weight, bias, cpu=adding)
    return plain(x, weight, bias)


def is_native(layer: Layer, x: Array, kernel: Array) -> bool:
    return primitives.suits(layer, x, kernel) and has_native_form()


def has_native_form() -> bool:
    """A machine that trains on an accelerator never compiles it."""
    return forced.value == "auto" and is_for_cpu() and building.is_available()
