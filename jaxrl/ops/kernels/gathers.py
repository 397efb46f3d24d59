"""Picking the same rows from many arrays."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree

from jaxrl.ops.kernels.forms import by_platform
from jaxrl.ops.kernels.loops import NARROW


def take_rows(tree: PyTree, chosen: Int[Array, "..."]) -> PyTree:
    """`x[chosen]` of every array. No gradient flows back.

    An accelerator pays for a gather by the row, so it gets the narrow arrays as one table.
    """
    tree, plain = lax.stop_gradient(tree), partial(jax.tree.map, partial(_take, chosen))
    if sum(map(_is_narrow, jax.tree.leaves(tree))) < 2:
        return plain(tree)
    return by_platform(plain, tree, accelerator=partial(_take_together, chosen))


def _take(chosen: Array, x: Array) -> Array:
    return jnp.take(x, chosen, axis=0, mode="clip")


def _is_narrow(x: Array) -> bool:
    fits_int32 = x.dtype.name in ("float32", "int32", "uint8", "bool")
    return fits_int32 and math.prod(x.shape[1:]) <= NARROW


def _take_together(chosen: Array, tree: PyTree) -> PyTree:
    narrow = [x.reshape(len(x), -1) for x in jax.tree.leaves(tree) if _is_narrow(x)]
    table = _take(chosen, jnp.concatenate([_cast(x, jnp.int32) for x in narrow], 1))
    columns = iter(jnp.split(table, np.cumsum([x.shape[1] for x in narrow[:-1]]), -1))

    def pick(x: Array) -> Array:
        if not _is_narrow(x):
            return _take(chosen, x)
        return _cast(next(columns), x.dtype).reshape(*chosen.shape, *x.shape[1:])

    return jax.tree.map(pick, tree)


def _cast(x: Array, dtype: jax.typing.DTypeLike) -> Array:
    is_same_size = x.dtype.itemsize == np.dtype(dtype).itemsize
    return lax.bitcast_convert_type(x, dtype) if is_same_size else x.astype(dtype)
