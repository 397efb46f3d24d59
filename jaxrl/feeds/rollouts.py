"""Rollouts of a fixed length, which go on where the one before stopped."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxrl.core.records import TimeStep
from jaxrl.feeds.feed import ActorStates, Collected, EpisodeTotals, Feed, Player, Tally, blow_ups_in
from jaxrl.ops.kernels import loops
from jaxrl.ops.masking import masked


class Rollouts(Feed):
    """The next `length` steps of every environment, across the ends of episodes.

    Give it `config.rollout_length`.
    """

    def collect(self, player: Player, actors: ActorStates, update: Any, spare: Any) -> Collected:
        actors, trajectory, outcomes = player.play(actors, update)
        tally, totals = player.apply(_tally_episodes, actors.tally, trajectory.first, outcomes)
        return Collected(actors._replace(tally=tally), trajectory, totals)


def _tally_episodes(tally: Tally, first: Array, outcomes: TimeStep) -> tuple[Tally, EpisodeTotals]:
    def step(carry: tuple[Tally, Array], row: tuple[Array, ...]) -> tuple[Any, None]:
        (tally, totals), (first_t, score_t, valid_t, last_t) = carry, row
        tally = masked(tally, ~first_t)
        tally = Tally(tally.score + masked(score_t, valid_t), tally.length + valid_t)
        added = jnp.stack([valid_t, last_t, *masked(tally, last_t)], dtype=jnp.float32)
        return (tally, totals + added), None

    totals = jnp.zeros((4, len(tally.score)), jnp.float32)
    rows = (first, outcomes.score, ~outcomes.first, outcomes.last)
    (tally, totals), _ = loops.scan(step, (tally, totals), rows, together=16)
    info = None if outcomes.info is None else masked(outcomes.info, outcomes.last).sum(0)
    return tally, EpisodeTotals(*totals, blow_ups_in(outcomes).sum(0), info)  # type: ignore[call-arg]
