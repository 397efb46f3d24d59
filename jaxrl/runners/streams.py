"""Every random key of a run, by address.

Philox (Salmon et al., 2011) gives independent numbers for any two distinct keys, so a key can
be the run's random origin plus (stream, position). No key is split or carried, an environment's
numbers do not depend on the device that it is on, and, unlike JAX's default generator, Philox
is not a loop on a CPU, where that loop is slow both to compile and to run.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray, UInt32

GENERATOR = "philox4x32"

# Stream `_KINDS * index + kind`, where the index is an environment's or a device's.
START, STEP, ACT, LEARN = range(4)
_KINDS = 4

Origin = UInt32[Array, "2"]


def origin_of(key: PRNGKeyArray) -> Origin:
    """Hash the key: the streams of `key(0)` and `key(1)` would otherwise overlap."""
    data = jax.random.key_data(key)
    if data.shape == (2,):
        key = jax.random.wrap_key_data(data, impl=GENERATOR)
    return jax.random.bits(key, (2,), jnp.uint32)


def key_at(origin: Origin, kind: int, index: ArrayLike, position: ArrayLike) -> PRNGKeyArray:
    """Keys in the shape of `index`. Positions wrap around at 2³²."""
    stream = _KINDS * jnp.asarray(index, jnp.uint32) + kind
    offset = jnp.where(jnp.arange(2) == 0, stream[..., None], jnp.asarray(position, jnp.uint32))
    return jax.random.wrap_key_data(origin + offset, impl=GENERATOR)
