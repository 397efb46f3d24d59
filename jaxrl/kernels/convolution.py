"""A convolutional layer, in the fastest form that the device and its shapes allow."""

from functools import partial

from jaxtyping import Array, Float

from jaxrl.kernels.forms import by_platform, forced, is_for_cpu
from jaxrl.kernels.images import Layer
from jaxrl.kernels.native import building, primitives


def convolve(
    layer: Layer,
    x: Float[Array, "N H W C"],
    kernel: Float[Array, "KH KW C O"],
    bias: Float[Array, "O"],
) -> Float[Array, "N h w O"]:
    is_native = primitives.suits(layer, x, kernel) and has_native_form()
    cpu = partial(primitives.apply, layer) if is_native else layer.by_products
    return by_platform(layer.by_xla, x, kernel, bias, cpu=cpu)


def has_native_form() -> bool:
    """A machine that trains on an accelerator never compiles it."""
    return forced.value == "auto" and is_for_cpu() and building.is_available()
