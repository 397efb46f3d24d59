"""Reductions over a last axis of a few choices, which XLA's CPU backend takes a row at a time."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxrl.ops.kernels.forms import is_for_cpu

_FEW = 8


def sum_choices(x: Float[Array, "*batch A"]) -> Float[Array, "*batch"]:
    return _fold(lax.add, x) if _has_few(x) else x.sum(-1)


def log_softmax(logits: Float[Array, "*batch A"]) -> Float[Array, "*batch A"]:
    if not _has_few(logits):
        return jax.nn.log_softmax(logits)
    shifted = logits - _fold(lax.max, lax.stop_gradient(logits))[..., None]
    return shifted - jnp.log(sum_choices(jnp.exp(shifted)))[..., None]


def _has_few(x: Array) -> bool:
    return x.shape[-1] <= _FEW and is_for_cpu()


def _fold(combine: Callable[[Array, Array], Array], x: Array) -> Array:
    """Column by column, so that it works on a vector of rows at once."""
    return functools.reduce(combine, jnp.unstack(x, axis=-1))
