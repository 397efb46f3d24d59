"""JAX's default random generator, bit for bit, without its loop.

On a CPU, JAX writes the rounds of Threefry-2x32 (Salmon et al., 2011) as a loop. That makes a
dozen kernels of every draw, each compiled and dispatched by itself. Written out, a draw fuses
into one. JAX's Philox has no loop either, but fails to compile on several devices (0.10, 0.11).

Use it only for draws that differ in every element of their result. Where XLA fuses one unrolled
draw into a loop over something else, LLVM takes exponential time to compile it (jax 0.11). So
keys are derived by JAX's own loop, and environments and initialisers get JAX's own keys.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.random import define_prng_impl
from jaxtyping import Array

STANDARD = "threefry2x32"

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


@jax.jit
def _hash(key: Array, counter: Array) -> tuple[Array, Array]:
    """Twenty rounds on the 64-bit counters `(0, counter)`."""
    words = [
        lax.broadcast(word, counter.shape) for word in (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
    ]
    x, y = words[0], lax.add(counter, words[1])
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            # With jax.numpy's operators in place of lax, tracing takes several times as long.
            left, right = np.uint32(bits), np.uint32(32 - bits)
            x = lax.add(x, y)
            y = lax.bitwise_xor(
                x, lax.bitwise_or(lax.shift_left(y, left), lax.shift_right_logical(y, right))
            )
        x = lax.add(x, words[group % 3])
        y = lax.add(y, lax.add(words[(group + 1) % 3], np.uint32(group)))
    return x, y


def _by_jax(derive: Callable[..., Array]) -> Callable[..., Array]:
    def on_data(data: Array, argument: Any) -> Array:
        return jax.random.key_data(derive(jax.random.wrap_key_data(data, impl=STANDARD), argument))

    return on_data


def _random_bits(key: Array, width: int, shape: tuple[int, ...]) -> Array:
    x, y = _hash(key, lax.iota(np.uint32, math.prod(shape)).reshape(shape))
    if width == 64:
        return x.astype(np.uint64) << 32 | y
    return (x ^ y).astype(f"uint{width}")


UNROLLED = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jax.random.key_data(jax.random.key(seed, impl=STANDARD)),
    split=_by_jax(jax.random.split),
    random_bits=_random_bits,
    fold_in=_by_jax(jax.random.fold_in),
    name="jaxrl_unrolled_threefry",
    tag="ufry",
)


def sibling_key(key: Array) -> Array:
    """A second key, without the loop of a split. Any two distinct keys are independent."""
    data = jax.random.key_data(key) ^ np.uint32(2**31)
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))


def split_key(key: Array, count: int) -> Array:
    """`count` new keys, with no loop."""
    data = jax.numpy.stack(_hash(jax.random.key_data(key), lax.iota(np.uint32, count)), -1)
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))
