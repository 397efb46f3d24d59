"""Only the 256 x 256 x 256 products that a step needs, which is the most that XLA could reach.

The variant is their number. They go in pairs, since XLA leaves a single one to one thread.
"""

import jax
import numpy as np
from common import finish, timed, variant

PAIRS = 1000


@jax.jit
def multiply(x: jax.Array, weights: jax.Array) -> jax.Array:
    return jax.lax.fori_loop(0, PAIRS, lambda _, x: x @ weights, x)


pair = np.linalg.qr(np.random.default_rng(0).normal(size=(2, 256, 256)))[0].astype(np.float32)
seconds = min(timed(lambda: multiply(pair, pair).block_until_ready())[1] for _ in range(3))
finish(
    ["jax"],
    device=jax.devices()[0].device_kind,
    steps_per_second=2 * PAIRS / float(variant()) / seconds,
)
