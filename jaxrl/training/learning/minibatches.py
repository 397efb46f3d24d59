"""Cutting a rollout into shuffled minibatches of sequences.

A recurrent network replays whole rollouts from the carry that they began with. A feed-forward
one has nothing to carry, so its sequences are single rows and mix freely.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from jaxrl.core.config.parts import MinibatchConfig
from jaxrl.core.records import BY_ROW, Trajectory
from jaxrl.ops.kernels import loops
from jaxrl.ops.kernels.forms import by_platform
from jaxrl.ops.kernels.gathers import take_rows
from jaxrl.ops.masking import masked
from jaxrl.training.learning.actors import Actor

_SHUFFLE_ROUNDS = 32


class Minibatches(NamedTuple):
    """The `N` minibatches of all epochs, for `Descent.scan`.

    Only observations are large, so they are gathered late, a microbatch at a time.
    """

    rows: Trajectory  # [N, T, B], without observations, and zero where not valid
    chosen: Int[Array, "N B"]
    rollout: Trajectory
    recurrent: bool

    @property
    def valid(self) -> Bool[Array, "N T B"]:
        """Which rows of each minibatch are real steps."""
        return self.rows.valid

    def _filled(self, rows: Trajectory, chosen: Int[Array, "B"]) -> Trajectory:
        observation = take(self.rollout.observation, chosen, recurrent=self.recurrent)
        carry = jax.tree.map(lambda x: x[chosen % len(x)], self.rollout.start_carry)
        return rows._replace(observation=observation, start_carry=carry)


def minibatches(
    config: MinibatchConfig, actor: Actor, together: int = 1
) -> Callable[..., tuple[Any, ...]]:
    """Return `shuffle(key, rollout, *rows)`, which gives `Minibatches` and then each of `rows`.

    `rows` are your own arrays `[T, B, ...]`. They come back cut as the rollout is, with a first
    axis over the minibatches. Rows mix freely unless `actor` is recurrent, and only on one device.
    Each `together` neighbouring columns stay side by side.
    """
    config._check_minibatches(recurrent=actor.recurrent)  # A user's network may be.

    def shuffle(key: PRNGKeyArray, rollout: Trajectory, *rows: PyTree) -> tuple[Any, ...]:
        valid, small = rollout.valid, Trajectory(None, *rollout[1:BY_ROW])
        count = valid.shape[1] if actor.recurrent else valid.size
        order = permutations(key, config.num_epochs, count // together)
        order = together * order[..., None] + jnp.arange(together) if together > 1 else order
        chosen = order.reshape(config.num_epochs * config.num_minibatches, -1)
        small, rows = take(masked((small, rows), valid), chosen, recurrent=actor.recurrent)
        return Minibatches(small, chosen, rollout, actor.recurrent), *rows

    return shuffle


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
        x = jnp.where(mixed >> 31, partner, x)
        # XLA's older emitters use no vectors to write in place. An even number of flips cancels.
        return by_platform(lambda x: x, x, cpu=jnp.fliplr), None

    bits = jax.random.bits(key, (_SHUFFLE_ROUNDS, 2, count, 1), jnp.uint32)
    ordered = jnp.broadcast_to(jnp.arange(size, dtype=jnp.uint32), (count, size))
    return loops.scan(swap_or_not, ordered, bits, together=8)[0].astype(jnp.int32)
