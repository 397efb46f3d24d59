"""Every random key of a run, by address.

Threefry (Salmon et al., 2011) gives independent numbers for any two distinct keys, so a key can
be the run's random origin plus (stream, position). No key is split or carried, and an
environment's numbers do not depend on the device that it is on.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, UInt32

from jaxrl.core.errors import ConfigError
from jaxrl.ops.kernels.threefry import STANDARD, UNROLLED

# Stream `_KINDS * index + kind`, where the index is an environment's or a device's.
WEIGHTS, START, STEP, ACT, LEARN = range(5)
_KINDS = 8

Origin = UInt32[Array, "2"]


def as_key(key: Any) -> PRNGKeyArray:
    """One typed key, from either kind of JAX key."""
    if isinstance(key, jax.Array | np.ndarray) and key.dtype == np.uint32 and key.ndim > 0:
        key = jax.random.wrap_key_data(jnp.asarray(key))
    if not (isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)):
        raise ConfigError(f"key is {key!r}, but must be a JAX key, such as jax.random.key(0)")
    if key.ndim:
        raise ConfigError(f"key has shape {key.shape}, but must be one key; map with jax.vmap")
    return key


def origin_of(key: PRNGKeyArray) -> Origin:
    """Hash the key: the streams of `key(0)` and `key(1)` would otherwise overlap."""
    return jax.random.bits(key, (2,), jnp.uint32)


def seeds_at(origin: Origin, numbers: np.ndarray, position: int) -> list[int]:
    """Seeds for the host environments that start at `position`, all different.

    envpool takes 31 bits, too few to give each environment a hash of its own and be sure of that.
    """
    base = np.random.SeedSequence([*np.asarray(origin).tolist(), position]).generate_state(1)
    return [(int(base[0]) + int(number)) % 2**31 for number in numbers]


def key_at(origin: Origin, kind: int, index: ArrayLike, position: ArrayLike) -> PRNGKeyArray:
    """Keys in the shape of `index`. Positions wrap around at 2³²."""
    stream = _KINDS * jnp.asarray(index, jnp.uint32) + kind
    position = jnp.asarray(position, jnp.uint32)[..., None]
    offset = jnp.where(jnp.arange(2) == 0, stream[..., None], position)
    return jax.random.wrap_key_data(
        origin + offset, impl=UNROLLED if kind in (ACT, LEARN) else STANDARD
    )
