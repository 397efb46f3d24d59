"""One whole episode of each environment, played a chunk at a time until all have ended."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxrl.core.config.parts import EpisodeConfig
from jaxrl.core.config.run import RunConfig
from jaxrl.core.errors import ConfigError
from jaxrl.core.records import BY_ROW, TimeStep, Trajectory
from jaxrl.feeds.clocks import Clock, CountingClock
from jaxrl.feeds.feed import ActorStates, Collected, EpisodeTotals, Feed, Player, blow_ups_in
from jaxrl.ops.masking import masked

_Whole = tuple[Trajectory, EpisodeTotals]


class Episodes(Feed):
    """One new episode of every environment, from row 0 on and cut after `length` steps.

    Give it the `rollout_length` of an `extend.EpisodeConfig`. Rows after an episode's end are not
    valid and may hold anything. Episodes are played `chunk_length` steps at a time, so a short one
    costs little however large `length` is. Their seeds follow from the update's number, so a
    resumed run goes on exactly, on any environment.
    """

    def __init__(self, length: int, chunk_length: int = 32) -> None:
        super().__init__(length)
        self.chunk_length = chunk_length

    @property
    def stretch(self) -> int:
        return min(self.chunk_length, self.length)

    @property
    def _count(self) -> int:
        return -(-self.length // self.stretch)

    def clock(self, config: RunConfig) -> Clock:
        if not isinstance(config, EpisodeConfig):
            raise ConfigError("feeds.Episodes needs a Config that subclasses extend.EpisodeConfig")
        return CountingClock(config)

    def blank(self, player: Player, actors: ActorStates, update: Any) -> Trajectory:
        player, actors = player.restart(actors, update)
        chunk, count = jax.eval_shape(player.play, actors, update)[1], self._count
        rows = jax.tree.map(
            lambda x: jnp.zeros((count * x.shape[0], *x.shape[1:]), x.dtype), chunk[:BY_ROW]
        )
        carries = jax.tree.map(lambda x: x[:, None].repeat(count, 1), actors.carry)
        return Trajectory(*rows)._replace(chunk_carries=carries)

    def collect(self, player: Player, actors: ActorStates, update: Any, spare: Any) -> Collected:
        def add_chunk(loop: tuple[ActorStates, Any, _Whole]) -> tuple[ActorStates, Any, _Whole]:
            playing, index, whole = loop
            playing, chunk, outcomes = player.play(playing, update * self._count + index)
            return playing, index + 1, player.apply(self._insert, whole, chunk, outcomes, index)

        player, started = player.restart(actors, update)
        start = (
            started,
            0,
            player.apply(_emptied, spare, started.timestep and started.timestep.info),
        )
        *_, (whole, totals) = player.repeat(lambda x: x[2][1].finished.min() == 0, add_chunk, start)
        return Collected(actors, whole._replace(start_carry=started.carry), totals, whole)

    def _insert(self, whole: _Whole, chunk: Trajectory, outcomes: TimeStep, index: Array) -> _Whole:
        def put(axis: int, old: PyTree, new: PyTree) -> PyTree:
            return jax.tree.map(
                lambda x, y: lax.dynamic_update_slice_in_dim(x, y, index * y.shape[axis], axis),
                old,
                new,
            )

        (episodes, totals), steps = whole, index * self.stretch + 1 + jnp.arange(self.stretch)
        ends = outcomes.last | (steps >= self.length)[:, None]
        end = jnp.where(ends, steps[:, None], self.length + 1).min(0)
        played = (steps[:, None] <= end) & (totals.finished == 0)
        valid, blow_ups = played & chunk.valid, masked(blow_ups_in(outcomes), played)
        added = [valid, played & ends, masked(outcomes.score, valid), valid, blow_ups]
        sums = EpisodeTotals(*jnp.stack(added, dtype=jnp.float32).sum(1))
        info = jax.tree.map(lambda x: x.sum(0), masked(outcomes.info, played & ends))
        totals = jax.tree.map(jnp.add, totals, sums._replace(info=info))

        rows = put(0, episodes[:BY_ROW], chunk._replace(valid=valid)[:BY_ROW])
        carry = jax.tree.map(lambda x: x[:, None], chunk.start_carry)
        carries = put(1, episodes.chunk_carries, carry)
        return Trajectory(*rows)._replace(chunk_carries=carries), totals


def _emptied(spare: Trajectory, no_info: Array | None) -> _Whole:
    """Clearing every row would take longer than a short episode."""
    zeros = jnp.zeros((5, spare.valid.shape[1]), jnp.float32)
    return spare._replace(valid=spare.valid & False), EpisodeTotals(*zeros)._replace(info=no_info)
