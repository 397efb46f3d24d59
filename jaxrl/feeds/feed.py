"""How a feed and a runner meet: the runner's player steps, and the feed says how far."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxrl.core.config.run import RunConfig
from jaxrl.core.records import UNENDED, Packed, TimeStep, Trajectory
from jaxrl.feeds.clocks import Clock


class Tally(NamedTuple):
    """One environment's episode so far."""

    score: Float[Array, ""]
    length: Int[Array, ""]


class EpisodeTotals(NamedTuple):
    """Of one rollout, by environment or over all."""

    rows: Float[Array, "..."]  # valid ones
    finished: Float[Array, "..."]
    score: Float[Array, "..."]  # of the finished episodes
    length: Float[Array, "..."]
    blow_ups: Float[Array, "..."]  # infinite if one did not end its episode
    info: Float[Array, "... K"] | None = None


def blow_ups_in(outcomes: TimeStep) -> Float[Array, "T B"]:
    return jnp.where(
        outcomes.score == UNENDED, jnp.inf, jnp.float32(outcomes.first & outcomes.last)
    )


class ActorStates(NamedTuple):
    """Everything that belongs to one environment, with a leading axis `B`."""

    number: Int[Array, "B"]  # among the environments of all devices
    env_state: PyTree  # None on the host, as is `timestep`
    timestep: Any
    carry: PyTree
    tally: Tally


class Player(Protocol):
    """Steps some environments with one set of parameters, in XLA or in Python."""

    def play(self, actors: ActorStates, index: Any) -> tuple[ActorStates, Trajectory, TimeStep]:
        """Stretch number `index` of the run, and the timestep after each row, with its `score`."""

    def restart(self, actors: ActorStates, update: Any) -> tuple[Self, ActorStates]:
        """New episodes, whose seeds follow from `update`. Rows after their ends mean nothing."""

    def apply(self, function: Callable[..., Any], *arguments: PyTree) -> Any:
        """Call a pure function, which may write over its first argument."""

    def repeat(self, goes_on: Callable[..., Any], step: Callable[..., Any], start: Any) -> Any:
        """A while loop."""


class Collected(NamedTuple):
    """What `Feed.collect` returns."""

    actors: ActorStates
    trajectory: Any  # a `Trajectory`, or None if nothing was played
    totals: EpisodeTotals
    spare: Trajectory | None = None  # for the next `collect` to write over


# From a state, a batch and a key: the next state, its metrics, and any priorities.
Learn = Callable[[Any, Any, PRNGKeyArray], tuple[Any, Packed, Array | None]]


class Feed:
    """What an algorithm learns from. Subclass it, or `Rollouts`, and override what differs.

    This one plays nothing, so its `serve` must bring data of its own. Give it `rollout_length`.
    """

    together = 1  # updates that an accelerator may run without asking the host

    def __init__(self, length: int) -> None:
        self.length = length

    def __repr__(self) -> str:
        return f"{type(self).__name__}(length={self.length})"

    @property
    def stretch(self) -> int:
        """The steps of each `play`."""
        return self.length

    def clock(self, config: RunConfig) -> Clock:
        return Clock(config)

    def blank(self, player: Player, actors: ActorStates, update: Any) -> Trajectory | None:
        """The first `spare`. Only the shapes of what `player` gives are used."""
        return None

    def collect(self, player: Player, actors: ActorStates, update: Any, spare: Any) -> Collected:
        """The data of update number `update`, counting from 0."""
        zeros = jnp.zeros_like(actors.tally.score)
        info = actors.timestep and jax.tree.map(jnp.zeros_like, actors.timestep.info)
        return Collected(actors, None, EpisodeTotals(zeros + self.length, *[zeros] * 4, info))  # type: ignore[call-arg]

    def init(self, like: Trajectory) -> Any:
        """What it stores between updates, with a first axis over environments."""
        return None

    def is_learning(self, stored: Any) -> Any:
        """Whether the update that left this `stored` has learned, and so has metrics."""
        return True

    def serve(
        self, learn: Learn, state: Any, stored: Any, rollout: Trajectory, key: PRNGKeyArray
    ) -> tuple[Any, Any, Packed]:
        """One update: the learner's next state, what is stored next, and the metrics.

        `learn(state, batch, key)` gives a state, metrics as a pytree, and any priorities. A batch
        is a pytree with a field `valid` of shape `[T, B]`.
        """
        state, metrics, _ = learn(state, rollout, key)
        return state, stored, metrics
