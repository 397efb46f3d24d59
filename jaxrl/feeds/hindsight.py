"""Hindsight replay (Andrychowicz et al., 2017), with goals from later in a step's own episode."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from jaxrl.core.records import Goals, Trajectory
from jaxrl.core.spaces import ACHIEVED, DESIRED
from jaxrl.ops.kernels.sparse import select
from jaxrl.ops.kernels.threefry import sibling_key


class Ends(NamedTuple):
    """Where a buffer's episodes end. A ring has no more episodes than rows, so numbers wrap too."""

    episode: Int[Array, "B capacity"]  # of each row
    last_row: Int[Array, "B capacity"]  # of each episode, so far
    goes_on: Bool[Array, "B"]  # whether an episode has been seen to go on from its goal

    @classmethod
    def empty(cls, count: int, capacity: int) -> "Ends":
        episode, last_row = (jnp.zeros((count, capacity), jnp.int32) for _ in range(2))
        return cls(episode, last_row, jnp.zeros(count, bool))


@dataclasses.dataclass(frozen=True)
class Hindsight:
    goals: Goals
    count: int  # of relabelled draws, for each that is not

    def add(self, ends: Any, head: Array, rollout: Trajectory) -> Ends:
        (count, capacity), first = ends.episode.shape, rollout.first.T
        episodes = (ends.episode[:, head - 1, None] + jnp.cumsum(first, 1, jnp.int32)) % capacity
        rows = head + jnp.arange(first.shape[1], dtype=jnp.int32)
        is_last = jnp.pad(first[:, 1:], ((0, 0), (0, 1)), constant_values=True)
        places = jnp.arange(count)[:, None], jnp.where(is_last, episodes, capacity)
        goes_on = rollout.valid & (rollout.reward >= self.goals.best) & ~rollout.terminated
        return Ends(
            lax.dynamic_update_slice_in_dim(ends.episode, episodes, head, 1),
            ends.last_row.at[places].set(jnp.broadcast_to(rows, first.shape), mode="drop"),
            ends.goes_on | goes_on.any(0),
        )

    def relabel(
        self,
        at: Callable[..., Any],
        stored: Any,
        env: Int[Array, "N"],
        ahead: Int[Array, "N S"],
        rewards: Array,
        terminated: Array,
        key: PRNGKeyArray,
    ) -> tuple[dict[str, Array], Array, Array]:
        """Each draw's goal, and what the steps at the rows `ahead` pay and end with for it.

        A termination that the old goal caused is taken back, and any other stays.
        """
        ends, seen, row = stored.ends, stored.rows.observation, ahead[:, 0]
        later = (ends.last_row[env, ends.episode[env, row]] - row) % ends.episode.shape[1]
        bits = (jax.random.bits(sibling_key(key), (2, len(row)), jnp.uint32) >> 1).astype(jnp.int32)
        is_new, future = bits[0] % (self.count + 1) > 0, row + 1 + bits[1] % jnp.maximum(later, 1)
        goal, achieved = at(seen[ACHIEVED], row=future), at(seen[ACHIEVED], row=ahead + 1)
        old, needed = at(seen[DESIRED], row=ahead), jnp.broadcast_to(is_new[:, None], ahead.shape)
        both = jnp.stack([jnp.broadcast_to(goal[:, None], old.shape).astype(old.dtype), old])
        pairs = (jnp.stack([achieved] * 2), both, jnp.stack([needed, needed & terminated]))
        paid, is_over = self.goals.judge(*(lax.collapse(x, 0, 3) for x in pairs))
        paid = paid.reshape(2, *ahead.shape)[0]
        if is_over is None:
            is_over = (jnp.stack([paid, rewards]) >= self.goals.best) & ~ends.goes_on.any()
        now, before = is_over.reshape(2, *ahead.shape)
        new = (both[0, :, 0], paid, now | (terminated & ~before))
        goal, rewards, terminated = select(is_new, new, (old[:, 0], rewards, terminated))
        return {DESIRED: goal}, rewards, terminated
