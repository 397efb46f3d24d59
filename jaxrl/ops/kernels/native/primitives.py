"""A native layer as three JAX primitives: itself, its tangent, and that tangent's transpose.

A `custom_vjp` would rule out `jax.jvp` and second derivatives. Here those take the plain form, and
so does an export. Every array has a first axis over groups, each with weights of its own.
"""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad
from jaxtyping import Array

from jaxrl.ops.kernels.native.calling import call, define, in_a_group, takes

_IS_WEIGHT = (False, True, True)  # of x, kernel and bias


class Layer(Protocol):
    """It is hashable, and holds no arrays."""

    @property
    def library(self) -> str: ...

    @property
    def options(self) -> tuple[int, ...]:
        """For the C++."""

    def results(self, x: Any, kernel: Any) -> list[Any]:
        """Their types, from those of all groups. The backward call is given the last of them."""

    def by_xla(self, x: Array, kernel: Array, bias: Array) -> Array:
        """The first result, of one group."""


def suits(x: Array, kernel: Array, most_weights: int) -> bool:
    return takes(x, kernel) and kernel.dtype == jnp.float32 and kernel.size <= most_weights


def apply(layer: Layer, *arrays: Array) -> Array:
    """Of `x`, `kernel` and `bias`."""
    return lax.squeeze(_forward.bind(*in_a_group(*arrays), layer=layer)[0], (0,))


def _forward_shapes(x: Any, kernel: Any, bias: Any, *, layer: Layer) -> list[Any]:
    return layer.results(x, kernel)


def _forward_native(*arrays: Array, layer: Layer) -> Any:
    results = layer.results(*map(jax.typeof, arrays[:2]))
    return call(layer.library, "forward", layer.options, results, *arrays)


def _forward_plain(*arrays: Array, layer: Layer) -> list[Array]:
    _, *others = layer.results(*map(jax.typeof, arrays[:2]))
    return [jax.vmap(layer.by_xla)(*arrays), *(jnp.zeros(x.shape, x.dtype) for x in others)]


def _forward_jvp(primals: Any, tangents: Any, *, layer: Layer) -> Any:
    results = _forward.bind(*primals, layer=layer)
    moving = tuple(i for i, x in enumerate(tangents) if not isinstance(x, ad.Zero))
    changes = (tangents[i] for i in moving)
    (dy,) = _tangent.bind(*primals, results[-1], *changes, layer=layer, moving=moving)
    return results, [dy, *(ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[1:])]


def _of_moving(layer: Layer, primals: Any, moving: tuple[int, ...]) -> tuple[Any, list[Array]]:
    """The plain form as a function of the `moving` arguments, and their values."""

    def function(*some: Array) -> Array:
        return jax.vmap(layer.by_xla)(
            *(dict(enumerate(primals)) | dict(zip(moving, some, strict=True))).values()
        )

    return function, [primals[i] for i in moving]


def _tangent_shapes(*arrays: Any, layer: Layer, moving: tuple[int, ...]) -> list[Any]:
    return layer.results(*arrays[:2])[:1]


def _tangent_plain(*arrays: Array, layer: Layer, moving: tuple[int, ...]) -> list[Array]:
    return [jax.jvp(*_of_moving(layer, arrays[:3], moving), list(arrays[4:]))[1]]


def _tangent_transposed(dy: Any, *arrays: Any, **params: Any) -> list[Any]:
    found = _backward.bind(*arrays[:4], ad.instantiate_zeros(dy[0]), **params)
    pairs = zip(found, arrays[4:], strict=True)
    return [None] * 4 + [gradient if ad.is_undefined_primal(x) else None for gradient, x in pairs]


def _backward_shapes(*arrays: Any, layer: Layer, moving: tuple[int, ...]) -> list[Any]:
    return [arrays[i] for i in moving]


def _backward_native(*arrays: Array, layer: Layer, moving: tuple[int, ...]) -> list[Array]:
    x, kernel, bias, kept, dy = arrays
    dx = x if 0 in moving else jax.ShapeDtypeStruct((*x.shape[:-1], 0), dy.dtype)
    dk = kernel if 1 in moving else jax.ShapeDtypeStruct((*kernel.shape[:-1], 0), dy.dtype)
    found = call(layer.library, "backward", layer.options, [dx, dk, bias], x, kernel, kept, dy)
    return [found[i] for i in moving]


def _backward_plain(*arrays: Array, layer: Layer, moving: tuple[int, ...]) -> list[Array]:
    function, values = _of_moving(layer, arrays[:3], moving)
    return list(jax.vjp(function, *values)[1](arrays[4]))


def _weights(layer: Layer, moving: tuple[int, ...] = ()) -> list[bool]:
    return [*_IS_WEIGHT, False, *(_IS_WEIGHT[i] for i in moving)]


_forward = define("layer_forward", _forward_shapes, _forward_native, _forward_plain, _weights)
_tangent = define("layer_tangent", _tangent_shapes, _tangent_plain, _tangent_plain, _weights)
_backward = define("layer_backward", _backward_shapes, _backward_native, _backward_plain)
ad.primitive_jvps[_forward] = _forward_jvp
ad.primitive_transposes[_tangent] = _tangent_transposed
