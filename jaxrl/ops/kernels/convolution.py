"""A convolutional or dense layer, in the fastest form that the device and shapes allow."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl.ops.kernels.forms import by_platform, forced, is_for_cpu
from jaxrl.ops.kernels.images import Layer
from jaxrl.ops.kernels.native import building, primitives

_LEAST_BITS = 128  # With fewer, the gain is not worth needing a compiler.


def convolve(
    layer: Layer,
    x: Float[Array, "N H W C"],
    kernel: Float[Array, "KH KW C O"],
    bias: Float[Array, "O"],
) -> Float[Array, "N h w O"]:
    is_native = primitives.suits(layer, x, kernel) and has_native_form()
    cpu = partial(primitives.apply, layer) if is_native else layer.by_products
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
    if (
        is_bits
        and primitives.suits(layer, *jax.eval_shape(as_images, x, weight))
        and has_native_form()
    ):
        return by_platform(plain, x, weight, bias, cpu=adding)
    return plain(x, weight, bias)


def has_native_form() -> bool:
    """A machine that trains on an accelerator never compiles it."""
    return forced.value == "auto" and is_for_cpu() and building.is_available()
