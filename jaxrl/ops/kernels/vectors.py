"""On one flat vector an optimiser takes a few operations, and on a tree several for each layer."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, PyTree

from jaxrl.ops.kernels.forms import by_platform

# XLA's CPU backend joins so few arrays a number at a time, which with so many numbers is slow.
_FEW_ARRAYS, _MANY_NUMBERS = 8, 2**15


def on_one_vector(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """`optax.flatten`, with the same state."""

    def update(gradients: PyTree, state: Any, weights: PyTree = None) -> tuple[PyTree, Any]:
        flat, state = inner.update(_joined(gradients), state, _joined(weights))
        leaves, structure = jax.tree.flatten(gradients)
        parts = lax.split(flat, [x.size for x in leaves])
        changes = map(jnp.reshape, parts, map(jnp.shape, leaves))
        return jax.tree.unflatten(structure, changes), state

    return optax.GradientTransformation(lambda weights: inner.init(_joined(weights)), update)


def _joined(tree: PyTree) -> Array | None:
    if not (parts := [jnp.ravel(x) for x in jax.tree.leaves(tree)]):
        return None
    if len(parts) > _FEW_ARRAYS or sum(map(len, parts)) < _MANY_NUMBERS:
        return jnp.concatenate(parts)
    return by_platform(jnp.concatenate, parts, cpu=_by_writing)


def _by_writing(parts: list[Array]) -> Array:
    *starts, size = itertools.accumulate(map(len, parts), initial=0)
    whole = lax.iota(jnp.result_type(*parts), size)  # Over a constant, XLA would pad as slowly.
    for start, part in zip(starts, parts, strict=True):
        whole = lax.dynamic_update_slice(whole, part.astype(whole.dtype), (start,))
    return whole
