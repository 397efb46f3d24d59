"""The records that pass between environments, algorithms and runners."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxrl.core.spaces import Spec, flattened

Metrics = dict[str, Array]
Row = dict[str, int | float]  # the metrics of one log interval, or of one evaluation

COUNTS = ("step", "episodes", "test/episodes")  # the metrics that are whole numbers

TOTAL = ":sum:"  # in a stored name, between that of a `Total` and what it is divided by
UNENDED = -np.inf  # the reward of a non-finite step whose episode goes on, which ends the run


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """Named numbers along one array's first axis.

    On a CPU every operation costs about the same to compile, however small. Ten metrics cost as
    much as one if they travel together.
    """

    array: Float[Array, "K ..."]
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, metrics: dict[str, Any]) -> "Packed":
        values = [x.value if isinstance(x, Total) else x for x in metrics.values()]
        names = (f"{n}{TOTAL}{x.per}" if isinstance(x, Total) else n for n, x in metrics.items())
        return cls(jnp.stack(values, dtype=jnp.float32), tuple(names))

    @property
    def is_total(self) -> np.ndarray:
        return np.array([TOTAL in name for name in self.names])

    def joined(self, other: "Packed") -> "Packed":
        return Packed(jnp.concatenate([self.array, other.array]), self.names + other.names)

    def unpack(self) -> Metrics:
        return dict(zip(self.names, self.array, strict=True))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Total:
    """A metric that is summed over a log interval, where others are averaged.

    `value` is this update's sum over all devices. With `per`, the interval's sum is divided by
    that of an earlier `Total` of that name, or by "episodes".
    """

    value: Any
    per: str = dataclasses.field(default="", metadata={"static": True})


def to_columns(rows: list[Row], count_dtype: Any = np.int64) -> dict[str, np.ndarray]:
    return {
        name: np.array([row[name] for row in rows], count_dtype if name in COUNTS else np.float32)
        for name in (rows[0] if rows else ())
    }


def is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


class TimeStep(NamedTuple):
    """An observation, and what came with it.

    An episode's final observation has `terminated` or `truncated` set, never both. The next
    step ignores its action and gives a reset observation, with `first` set and no reward.
    jaxrl also sets `first` on a final observation that it has blanked for not being finite.
    """

    observation: PyTree
    reward: Any = 0.0
    first: Any = False
    terminated: Any = False
    truncated: Any = False
    score: Float[Array, "..."] | None = None  # the reward to report, if `reward` is clipped
    life_lost: Bool[Array, "..."] | None = None  # no future for the learner, but play goes on
    info: Any = None  # a dict of numbers, logged as "info/NAME" from each episode's last step

    @property
    def last(self) -> Bool[Array, "..."]:
        return self.terminated | self.truncated

    @property
    def raw_reward(self) -> Any:
        return self.reward if self.score is None else self.score


class Trajectory(NamedTuple):
    """`T` steps of `B` environments. Row `t` is the step from observation `t` to `t + 1`.

    The `T + 1` observations are kept as `T` and one more, because joining them would copy the
    largest array of the run. Only a whole rollout has that last one. Read it by field.
    """

    observation: PyTree  # [T, B, F], raw, with each array flattened
    first: Bool[Array, "T B"]  # observation t opens an episode
    action: Array  # [T, B, ...], as the distribution sampled it
    extras: PyTree  # [T, B, ...], whatever `act` recorded
    reward: Float[Array, "T B"]
    terminated: Bool[Array, "T B"]  # observation t + 1 has no future
    valid: Bool[Array, "T B"]  # False from a final observation to a reset one
    start_carry: PyTree = None  # [B, ...], the actors' carry before row 0
    next_carry: PyTree = None  # [B, ...], and after row T - 1
    next_timestep: Any = None  # [B, ...], observation T, which opens the next rollout
    chunk_carries: PyTree = None  # [B, chunks, ...], for whole episodes

    @property
    def next_observation(self) -> PyTree:
        """Observation `t + 1` for each row of a whole rollout. It is a copy."""
        last = flattened(self.next_timestep.observation, 1)
        return jax.tree.map(lambda x, y: jnp.concatenate([x[1:], y[None]]), self.observation, last)


BY_ROW = Trajectory._fields.index("start_carry")  # So many fields come with an axis for time.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    """Observations `[T, N]` for a network with memory, with the `L` stored rows around them."""

    observation: PyTree  # [L, N, ...]
    first: Bool[Array, "L N"]
    action: Array  # [L, N, ...], which led to each row
    reward: Float[Array, "L N"]  # for that action
    rows: Int[Array, "T N"]  # counting from the end of the burn-in
    burn_in: int = dataclasses.field(metadata={"static": True})

    def unrolled(self, run: Callable[[PyTree, "Window"], Any], memory: PyTree) -> PyTree:
        """The outputs of `run(memory, some rows)` at `rows`. The burn-in passes no gradient."""

        def part(rows: slice) -> Window:
            return jax.tree.map(lambda x: x[rows], self)

        if self.burn_in:
            memory = lax.stop_gradient(run(memory, part(slice(self.burn_in)))[0])
        columns = jnp.arange(self.first.shape[1])
        outputs = run(memory, part(slice(self.burn_in, None)))[1]
        return jax.tree.map(lambda x: x[self.rows, columns], outputs)


class UserObjects(NamedTuple):
    """The objects that a user passed in place of named ones."""

    env: Any = None
    test_env: Any = None
    network: Any = None
    optimizer: Any = None
    critic: Any = None
    dataset: Any = None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, x in self._asdict().items() if x is not None)

    @property
    def compiled_envs(self) -> list[Any]:
        """Those on the host come as functions."""
        return [x for x in (self.env, self.test_env) if x is not None and not callable(x)]


class Goals(NamedTuple):
    """How an environment would have paid, and ended, for other goals."""

    # From flat achieved and desired goals `[N, G]`, and which of those pairs matter: rewards, and
    # terminations unless the environment cannot tell them.
    judge: Callable[[Array, Array, Array], tuple[Array, Array | None]]
    best: float  # the reward for being exactly at a goal


class Context(NamedTuple):
    """What an algorithm's `build` gets beside its config."""

    spec: Spec  # the environment's spaces
    network: Any = None  # the Flax module that the user passed
    optimizer: Any = None  # the Optax transformation that the user passed
    axis_name: str | None = None  # the devices that `learn` reduces over
    time_limit: int | None = None  # of an episode; 0 if unknown, and None if nothing is played
    frame_stack: int = 1  # the frames in an observation, if an episode's first fills the stack
    starts_trained: bool = False  # by `init_from`, so that its policy is worth playing at once
    has_own_env: bool = False  # whether the user passed an object in place of the config's `env`
    critic: Any = None  # the module of observations and actions that the user passed
    dataset: Any = None  # for `feeds.Replay` and `feeds.Offline`
    goals: Goals | None = None  # for hindsight
    may_wait: bool = False  # whether a row within an episode may be no step
    team_size: int = 1  # So many neighbouring columns of a rollout are agents of one environment.


class CompiledEnv(Protocol):
    """A batch of environments as pure functions. Every array has a leading axis `B`."""

    spec: Spec
    most_steps: float  # that an episode is said to last
    draws_ahead: bool  # whether a start is so costly and small that a rollout's are drawn together

    def reset(self, keys: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        """The state and first timestep of new episodes."""

    def draw(self, keys: PRNGKeyArray) -> PyTree:
        """The costly part of `reset`."""

    def step(
        self, state: PyTree, last: Array, action: Array, keys: PRNGKeyArray, drawn: PyTree = None
    ) -> tuple[PyTree, TimeStep]:
        """Step each environment, or reset it where its previous timestep was the `last`.

        New episodes start from `drawn`, or without it from `draw(keys)`.
        """


class Result(NamedTuple):
    """A finished run: the `Policy`, the whole training state, and metrics by log interval."""

    policy: Any
    state: Any
    metrics: Metrics
