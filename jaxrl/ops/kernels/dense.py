"""A dense layer with its activation.

Around a narrow product, XLA's CPU backend spends twice its time on packing it and on the kernels
of the bias and the activation. So there one native call does all of it. Wide ones are left to XLA.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl.ops.kernels.native import calling, primitives

ACTIVATIONS = (None, jax.nn.tanh, jax.nn.relu)  # in the order of the C++

_MOST_WEIGHTS = 128**2
_MOST_ON_BITS = 9 * 128**2  # With booleans, it adds up only the weights of the true ones.


class Dense(NamedTuple):
    activation: Callable[[Array], Array] | None

    @property
    def library(self) -> str:
        return "dense"

    @property
    def options(self) -> tuple[int, ...]:
        return (ACTIVATIONS.index(self.activation),)

    def results(self, x: Any, weight: Any) -> list[Any]:
        return [
            x.update(shape=(*x.shape[:2], weight.shape[1]), dtype=weight.dtype, weak_type=False)
        ]

    def by_xla(self, x: Array, weight: Array, bias: Array) -> Array:
        y = jnp.einsum("...i,oi->...o", x.astype(weight.dtype), weight) + bias
        return self.activation(y) if self.activation else y


def dense(
    x: Array, weight: Float[Array, "O I"], bias: Float[Array, "O"], activation: Any = None
) -> Float[Array, "*N O"]:
    """`activation(x @ weight.T + bias)`, with one of `ACTIVATIONS`. `x` may be booleans."""
    layer, most = Dense(activation), _MOST_ON_BITS if x.dtype == bool else _MOST_WEIGHTS
    suits = x.dtype in (bool, jnp.float32) and primitives.suits(x, weight, most)
    if not (suits and calling.has_library(layer.library)):
        return layer.by_xla(x, weight, bias)
    y = primitives.apply(layer, x.reshape(-1, x.shape[-1]), weight, bias)
    return y.reshape(*x.shape[:-1], -1)
