"""Cutting a rollout into shuffled minibatches of sequences.

A recurrent network replays whole rollouts from the carry that they began with. A feed-forward
one has nothing to carry, so its sequences are single rows and mix freely.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

_SHUFFLE_ROUNDS = 32


def take(rows: PyTree, chosen: Int[Array, "N"], *, recurrent: bool) -> PyTree:
    """From `[T, B, ...]`, whole rollouts `[T, N, ...]` or single rows `[1, N, ...]`."""

    def pick(x: Array) -> Array:
        if recurrent:
            return jnp.take(x, chosen, axis=1, mode="clip")
        return jnp.take(x.reshape(-1, *x.shape[2:]), chosen, axis=0, mode="clip")[None]

    return jax.tree.map(pick, rows)


def permutations(key: PRNGKeyArray, count: int, size: int) -> Int[Array, "count size"]:
    """Random orders of `range(size)`, by the swap-or-not shuffle (Hoang et al., 2012).

    Each round pairs `x` with `pivot - x`, and a hash of the pair decides whether the two trade
    places. That is plain vector arithmetic. `jax.random.permutation` sorts, which on a CPU took
    a tenth of PPO's time.
    """

    def swap_or_not(x: Array, bits: Array) -> tuple[Array, None]:
        pivot, salt = bits[0] % size, bits[1]
        partner = jnp.where(x <= pivot, pivot - x, pivot + size - x)
        mixed = (jnp.maximum(x, partner) ^ salt) * jnp.uint32(0x9E3779B1)
        mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(0x85EBCA77)
        return jnp.where(mixed >> 31, partner, x), None

    bits = jax.random.bits(key, (_SHUFFLE_ROUNDS, 2, count, 1), jnp.uint32)
    ordered = jnp.broadcast_to(jnp.arange(size, dtype=jnp.uint32), (count, size))
    return lax.scan(swap_or_not, ordered, bits)[0].astype(jnp.int32)
