"""Cutting a rollout into shuffled minibatches of sequences.

A recurrent network replays whole rollouts from the carry that they began with. A feed-forward
one has nothing to carry, so its sequences are single rows and mix freely.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from jaxrl.core.records import Trajectory
from jaxrl.kernels import loops
from jaxrl.kernels.gathers import take_rows

_SHUFFLE_ROUNDS = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Columns:
    """A microbatch: `width` neighbouring sequences, or all of them if there is no `start`."""

    start: Int[Array, ""] | None
    width: int = dataclasses.field(metadata={"static": True})

    def of(self, tree: PyTree, axis: int = 1) -> PyTree:
        if (start := self.start) is None:
            return tree
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, self.width, axis), tree)

    def of_rollout(self, trajectory: Trajectory) -> Trajectory:
        per_env = ("start_carry", "next_carry", "next_timestep")
        fields = trajectory._asdict().items()
        return Trajectory(*(self.of(x, 0 if name in per_env else 1) for name, x in fields))


def width_of(length: int, count: int, most_rows: int) -> int:
    """The sequences in each of some equal microbatches. A sequence is never cut."""
    most = min(count, max(1, most_rows // length))
    return next(n for n in range(most, 0, -1) if count % n == 0)


def take(rows: PyTree, chosen: Int[Array, "*batch N"], *, recurrent: bool) -> PyTree:
    """From `[T, B, ...]`, whole rollouts `[*batch, T, N, ...]` or rows `[*batch, 1, N, ...]`."""
    if recurrent:
        picked = jax.tree.map(lambda x: jnp.take(x, chosen, axis=1, mode="clip"), rows)
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, chosen.ndim - 1), picked)
    return take_rows(jax.tree.map(lambda x: lax.collapse(x, 0, 2), rows), chosen[..., None, :])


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
    return loops.scan(swap_or_not, ordered, bits, together=8)[0].astype(jnp.int32)
