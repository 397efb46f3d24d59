"""The native layer as three JAX primitives: itself, its tangent, and that tangent's transpose.

A `custom_vjp` would rule out `jax.jvp` and second derivatives. Here those take the plain form, and
so does an export. Every array has a first axis over groups, each with weights of its own.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from jaxrl.core.machine import usable_cores
from jaxrl.ops.kernels.images import Layer
from jaxrl.ops.kernels.native.building import TARGETS

_WIDEST_VECTOR, _MOST_IN_IMAGE = 16, 2**24  # as the C++ has them
MOST_WEIGHTS = 9 * 128**2  # More would not stay in cache, and XLA's products are then faster.

_IS_WEIGHT = (False, True, True)  # of x, kernel and bias


def suits(layer: Layer, x: Array, kernel: Array) -> bool:
    """Booleans suit only as a dense layer's inputs."""
    is_bits = x.dtype == bool and x.shape[1:3] == kernel.shape[:2] == (1, 1) and not layer.pools
    if not (kernel.dtype == jnp.float32 and (is_bits or x.dtype == jnp.float32) and x.ndim == 4):
        return False
    if not all(isinstance(size, int) and size > 0 for size in (*x.shape, *kernel.shape)):
        return False
    size, width, channels, outputs = kernel.shape
    return (
        layer.stride <= size == width
        and layer.padding in ("SAME", "VALID")
        and (layer.padding == "SAME" or size <= min(x.shape[1:3]))
        and outputs % _WIDEST_VECTOR == 0
        and kernel.size <= MOST_WEIGHTS
        and math.prod(x.shape[1:3]) * max(channels, outputs) <= _MOST_IN_IMAGE
    )


def apply(layer: Layer, *arrays: Array) -> Array:
    """Of `x`, `kernel` and `bias`."""
    return _forward.bind(*(x[None] for x in _varying_alike(arrays)), layer=layer)[0][0]


def _varying_alike(arrays: tuple[Array, ...]) -> list[Array]:
    """Under `shard_map`, this is what sums the gradient of shared weights over the devices."""
    axes = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    every = frozenset().union(*axes)
    return [
        lax.pcast(x, tuple(every - own), to="varying") for x, own in zip(arrays, axes, strict=True)
    ]


def _call(target: str, layer: Layer, results: list[Any], *arrays: Array) -> Any:
    options = {"pads": layer.padding == "SAME", "rectifies": layer.rectifies, "pools": layer.pools}
    threads = np.int64(max(usable_cores() // jax.local_device_count(backend="cpu"), 1))
    call = jax.ffi.ffi_call(target, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results])
    return call(*arrays, stride=np.int64(layer.stride), threads=threads, **options)


def _forward_shapes(x: Any, kernel: Any, bias: Any, *, layer: Layer) -> list[Any]:
    """Of the result, and of the pool's choices."""
    sides = layer.sides(x.shape[2:4], kernel.shape[1])
    y = x.update(
        shape=(*x.shape[:2], *sides, kernel.shape[-1]), dtype=kernel.dtype, weak_type=False
    )
    return [y, y.update(shape=(*y.shape[:-1], y.shape[-1] * layer.pools), dtype=np.dtype("int32"))]


def _forward_native(*arrays: Array, layer: Layer) -> Any:
    return _call(TARGETS[0], layer, _forward_shapes(*map(jax.typeof, arrays), layer=layer), *arrays)


def _forward_plain(*arrays: Array, layer: Layer) -> list[Array]:
    _, choices = _forward_shapes(*map(jax.typeof, arrays), layer=layer)
    return [jax.vmap(layer.by_xla)(*arrays), jnp.zeros(choices.shape, choices.dtype)]


def _forward_jvp(primals: Any, tangents: Any, *, layer: Layer) -> Any:
    y, choices = _forward.bind(*primals, layer=layer)
    moving = tuple(i for i, x in enumerate(tangents) if not isinstance(x, ad.Zero))
    changes = (tangents[i] for i in moving)
    (dy,) = _tangent.bind(*primals, choices, *changes, layer=layer, moving=moving)
    return [y, choices], [dy, ad.Zero(jax.typeof(choices).to_tangent_aval())]


def _of_moving(layer: Layer, primals: Any, moving: tuple[int, ...]) -> tuple[Any, list[Array]]:
    """The plain form as a function of the `moving` arguments, and their values."""

    def function(*some: Array) -> Array:
        return jax.vmap(layer.by_xla)(
            *(dict(enumerate(primals)) | dict(zip(moving, some, strict=True))).values()
        )

    return function, [primals[i] for i in moving]


def _tangent_shapes(*arrays: Any, layer: Layer, moving: tuple[int, ...]) -> list[Any]:
    return _forward_shapes(*arrays[:3], layer=layer)[:1]


def _tangent_plain(*arrays: Array, layer: Layer, moving: tuple[int, ...]) -> list[Array]:
    return [jax.jvp(*_of_moving(layer, arrays[:3], moving), list(arrays[4:]))[1]]


def _tangent_transposed(dy: Any, *arrays: Any, **params: Any) -> list[Any]:
    found = _backward.bind(*arrays[:4], ad.instantiate_zeros(dy[0]), **params)
    pairs = zip(found, arrays[4:], strict=True)
    return [None] * 4 + [gradient if ad.is_undefined_primal(x) else None for gradient, x in pairs]


def _backward_shapes(*arrays: Any, layer: Layer, moving: tuple[int, ...]) -> list[Any]:
    return [arrays[i] for i in moving]


def _backward_native(*arrays: Array, layer: Layer, moving: tuple[int, ...]) -> list[Array]:
    x, kernel, bias, choices, dy = arrays
    dx = x if 0 in moving else jax.ShapeDtypeStruct((*x.shape[:-1], 0), dy.dtype)
    dk = kernel if 1 in moving else jax.ShapeDtypeStruct((*kernel.shape[:-1], 0), dy.dtype)
    found = _call(TARGETS[1], layer, [dx, dk, bias], x, kernel, choices, dy)
    return [found[i] for i in moving]


def _backward_plain(*arrays: Array, layer: Layer, moving: tuple[int, ...]) -> list[Array]:
    function, values = _of_moving(layer, arrays[:3], moving)
    return list(jax.vjp(function, *values)[1](arrays[4]))


def _batched(primitive: Primitive, arrays: Any, axes: Any, **params: Any) -> Any:
    """More images if they share their weights, and otherwise more groups."""
    count = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    is_weight = [*_IS_WEIGHT, False, *(_IS_WEIGHT[i] for i in params.get("moving", ()))]
    shares = primitive is not _backward and all(
        axis is None for axis, weight in zip(axes, is_weight, strict=False) if weight
    )
    at = int(shares)

    def fold(x: Array, axis: int | None, weight: bool) -> Array:
        if shares and weight:
            return x
        return lax.collapse(jnp.moveaxis(batching.bdim_at_front(x, axis, count), 0, at), at, at + 2)

    results = primitive.bind(*map(fold, arrays, axes, is_weight), **params)
    unfolded = [
        x.reshape(*x.shape[:at], count, x.shape[at] // count, *x.shape[at + 1 :]) for x in results
    ]
    return unfolded, [at] * len(results)


def _define(name: str, shapes: Callable, native: Callable, plain: Callable) -> Primitive:
    def lower(context: Any, *arrays: Any, **params: Any) -> Any:
        is_export = context.module_context.lowering_parameters.for_export
        return mlir.lower_fun(plain if is_export else native)(context, *arrays, **params)

    def jvp(primals: Any, tangents: Any, **params: Any) -> Any:
        filled = [ad.instantiate_zeros(x) for x in tangents]
        return jax.jvp(partial(plain, **params), list(primals), filled)

    primitive = Primitive(f"jaxrl_layer_{name}")
    primitive.multiple_results = True
    primitive.def_impl(native)
    primitive.def_abstract_eval(shapes)
    mlir.register_lowering(primitive, lower)
    ad.primitive_jvps[primitive] = jvp
    batching.primitive_batchers[primitive] = partial(_batched, primitive)
    return primitive


_forward = _define("forward", _forward_shapes, _forward_native, _forward_plain)
_tangent = _define("tangent", _tangent_shapes, _tangent_plain, _tangent_plain)
_backward = _define("backward", _backward_shapes, _backward_native, _backward_plain)
ad.primitive_jvps[_forward] = _forward_jvp
ad.primitive_transposes[_tangent] = _tangent_transposed
