"""A dense layer's orthogonal first weights.

JAX takes them from a QR. On a CPU that loads LAPACK and compiles four kernels a layer, which is a
sixth of a small run's wait.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl.ops.kernels.native import calling

_MOST_PRODUCTS = 2**25  # With more, LAPACK is worth its wait.


def orthogonal(
    gain: float, key: PRNGKeyArray, shape: tuple[int, int], dtype: DTypeLike
) -> Float[Array, "O I"]:
    """`nn.initializers.orthogonal(gain, column_axis=0)`, up to rounding."""
    few, many = sorted(shape)
    suits = 0 < many * few**2 <= _MOST_PRODUCTS and dtype == jnp.float32
    if not (suits and calling.has_library("dense")):
        return jax.nn.initializers.orthogonal(gain, column_axis=0)(key, shape, dtype)
    drawn = jax.random.normal(key, (1, many, few), dtype)
    return _orthonormal.bind(drawn, gain=gain, turns=shape[0] <= shape[1])[0][0]


def _shapes(x: Any, *, gain: float, turns: bool) -> list[Any]:
    groups, many, few = x.shape
    return [x.update(shape=(groups, few, many) if turns else x.shape)]


def _native(x: Array, *, gain: float, turns: bool) -> list[Array]:
    results = _shapes(jax.typeof(x), gain=gain, turns=turns)
    options = (turns, int(np.float32(gain).view(np.int32)))
    return calling.call("dense", "orthogonal", options, results, x)


def _plain(x: Array, *, gain: float, turns: bool) -> list[Array]:
    q, r = jnp.linalg.qr(x)
    q *= gain * jnp.sign(jnp.linalg.diagonal(r))[:, None]
    return [q.mT if turns else q]


_orthonormal = calling.define("orthogonal", _shapes, _native, _plain)
