"""Leaving rows out, and reducing over devices."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree

from jaxrl.ops.kernels.sparse import select


def masked(tree: PyTree, valid: Bool[Array, "..."] | None) -> PyTree:
    """Zeros in place of invalid rows.

    Mask a function's inputs, not only its result: the backward pass multiplies an ignored NaN
    by zero, and that is NaN.
    """
    return tree if valid is None else select(valid, tree, jax.tree.map(jnp.zeros_like, tree))


def max_devices(x: Array, axis_name: str | None) -> Array:
    """The greatest entry, over a named axis too if there is one."""
    return x.max() if axis_name is None else lax.pmax(x.max(), axis_name)


def sum_devices(tree: PyTree, axis_name: str | None) -> Any:
    """The sum over a named axis, if there is one."""
    return tree if axis_name is None else lax.psum(tree, axis_name)
