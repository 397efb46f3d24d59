"""A light random generator, for a network's first weights alone.

With Threefry, deriving and drawing from a key takes a dozen kernels for each layer, which were a
third of a small run's compiling. Here both are a few multiplications, and fuse into one kernel.
The numbers are two rounds of Wellons's lowbias32 hash on a counter, each with a word of the key.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import define_prng_impl
from jaxtyping import Array, PRNGKeyArray

_SPREADS = np.array([0x7FEB352D, 0x846CA68B], np.uint32)  # odd, so that they lose no bits
_START = np.uint32(0x9E3779B9)  # The hash leaves 0 as it is, and that is the commonest seed.


def light_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """A key of this generator, from one whose words need not look random."""
    words = jax.random.key_data(key) + _START
    return jax.random.wrap_key_data(_mixed(_mixed(words[:2]) + words[-1:-3:-1]), impl=_LIGHT)


def _mixed(x: Array) -> Array:
    x = (x ^ x >> 16) * _SPREADS[0]
    x = (x ^ x >> 15) * _SPREADS[1]
    return x ^ x >> 16


def _fold_in(words: Array, number: Any) -> Array:
    return (words + _mixed(jnp.asarray(number, np.uint32) + 1)[..., None]) * _SPREADS


def _counters(shape: tuple[int, ...]) -> Array:
    return lax.iota(np.uint32, math.prod(shape)).reshape(shape)


def _bits(words: Array, width: int, shape: tuple[int, ...]) -> Array:
    x = _mixed(_mixed(_counters(shape) + words[0]) ^ words[1]).astype(f"uint{width}")
    return x << 32 | _bits(_fold_in(words, 0), 32, shape) if width == 64 else x


_LIGHT = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _fold_in(jnp.zeros(2, np.uint32), seed),
    split=lambda words, shape: _fold_in(words, _counters(shape)),
    random_bits=_bits,
    fold_in=_fold_in,
    name="jaxrl_first_weights",
    tag="light",
)
