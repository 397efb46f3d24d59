"""A native call as a JAX primitive, which has a plain form for exports and other platforms."""

from collections.abc import Callable, Sequence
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
from jaxrl.ops.kernels.forms import forced, is_for_cpu
from jaxrl.ops.kernels.native import building

# XLA works out a broadcast's operand again for each copy, and is slow to sum its gradient.
_MOST_STACKED = 4


def has_library(name: str) -> bool:
    """A machine that trains on an accelerator never compiles it."""
    return forced.value == "auto" and is_for_cpu() and building.is_available(name)


def takes(*arrays: Array) -> bool:
    """What every native call asks of its arrays. An export's sizes may be symbols."""
    has_sizes = all(isinstance(size, int) and size > 0 for x in arrays for size in x.shape)
    return has_sizes and not any(axis for x in arrays for axis in jax.typeof(x).sharding.spec)


def in_a_group(*arrays: Array) -> list[Array]:
    """Each with a first axis of 1, and varying over the same axes of any `shard_map`.

    That is what sums the gradient of shared weights over the devices.
    """
    axes = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    every = frozenset().union(*axes)
    return [
        lax.reshape(lax.pcast(x, tuple(every - own), to="varying"), (1, *x.shape))
        for x, own in zip(arrays, axes, strict=True)
    ]


def call(
    library: str, name: str, options: tuple[int, ...], results: Any, *arrays: Array, **more: Any
) -> Any:
    threads = max(usable_cores() // jax.local_device_count(backend="cpu"), 1)
    likes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    function = jax.ffi.ffi_call(building.target(library, name), likes, **more)
    return function(*arrays, options=np.array([threads, *options], np.int64))


def define(
    name: str,
    shapes: Callable,
    native: Callable,
    plain: Callable,
    weights: Callable[..., Sequence[bool]] | None = None,
) -> Primitive:
    """A primitive of several results, which is `native` only where a CPU will run it here.

    Every array has a first axis over groups. If the rows of a group are independent,
    `weights(**params)` says which arguments all of them share.
    """

    def lower(context: Any, *arrays: Any, **params: Any) -> Any:
        is_export = context.module_context.lowering_parameters.for_export
        return mlir.lower_fun(plain if is_export else native)(context, *arrays, **params)

    def jvp(primals: Any, tangents: Any, **params: Any) -> Any:
        filled = [ad.instantiate_zeros(x) for x in tangents]
        return jax.jvp(partial(plain, **params), list(primals), filled)

    primitive = Primitive(f"jaxrl_{name}")
    primitive.multiple_results = True
    primitive.def_impl(native)
    primitive.def_abstract_eval(shapes)
    mlir.register_lowering(primitive, mlir.lower_fun(plain))
    mlir.register_lowering(primitive, lower, platform="cpu")
    ad.primitive_jvps[primitive] = jvp
    batching.primitive_batchers[primitive] = partial(_batched, primitive, weights)
    return primitive


def _batched(primitive: Primitive, weights: Any, arrays: Any, axes: Any, **params: Any) -> Any:
    """More rows if they share their weights, and otherwise more groups."""
    count = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    is_weight = weights(**params) if weights else [False] * len(arrays)
    shares = weights is not None and all(
        axis is None for axis, weight in zip(axes, is_weight, strict=False) if weight
    )
    at = int(shares)

    def fold(x: Array, axis: int | None, weight: bool) -> Array:
        if shares and weight:
            return x
        if axis is None and count <= _MOST_STACKED:
            x, axis = jnp.stack([x] * count), 0
        return lax.collapse(jnp.moveaxis(batching.bdim_at_front(x, axis, count), 0, at), at, at + 2)

    results = primitive.bind(*map(fold, arrays, axes, is_weight), **params)
    unfolded = [
        x.reshape(*x.shape[:at], count, x.shape[at] // count, *x.shape[at + 1 :]) for x in results
    ]
    return unfolded, [at] * len(results)
