"""A replay buffer as pure functions, with one ring of rows for each environment."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxrl.core.records import Trajectory, Window
from jaxrl.feeds import priorities
from jaxrl.feeds.hindsight import Ends, Hindsight
from jaxrl.feeds.streaming import Streamed
from jaxrl.ops import masked

_TRIES = 4
_LEAST_ERROR = 1e-6


class Transitions(NamedTuple):
    """`N` draws from a buffer. Each array is `[1, N, ...]`, like one step of `N` environments.

    A target is `reward + discount * value(next_observation)`. For a network with memory, each draw
    is `T` steps in a row, and each array `[T, N, ...]`. Its observations then come with the rows
    around them, in a form that `policy.look`, `policy.encode` and `Critics` take.
    """

    observation: PyTree  # raw, with each array flattened
    action: Array
    reward: Float[Array, "T N"]  # the discounted sum over up to `n_step` steps
    discount: Float[Array, "T N"]  # gamma to the power of their number, or 0 after a termination
    next_observation: PyTree  # after those steps, or zeros after a termination
    valid: Bool[Array, "T N"]  # False where a draw found no step, and the rest is zeros
    chance: Float[Array, "T N"]  # of drawing it by priority, and otherwise 1
    env: Int[Array, "T N"]
    row: Int[Array, "T N"]
    extras: PyTree = None  # what `act` recorded at that step, if the buffer keeps it


class Rows(NamedTuple):
    observation: PyTree  # only the newest frame of a stack
    action: Array
    reward: Array
    first: Array
    terminated: Array
    extras: PyTree = None
    valid: Array | None = None  # unless only a final observation's row is not


class Stored(NamedTuple):
    """Every array has a first axis over environments, and an empty buffer is all zeros."""

    rows: Rows  # [B, capacity, ...]
    head: Int[Array, "B"]  # the next row to write, which is the same for all
    size: Int[Array, "B"]
    tree: priorities.Tree | None
    highest: Float[Array, "B"] | None  # priority so far
    ends: Ends | None = None  # for hindsight


@dataclasses.dataclass(frozen=True)
class Buffer:
    """The latest `capacity` rows of each environment, which must be a multiple of a rollout's.

    Each observation is stored once, since the next row holds a step's next one. If observations are
    stacks of `frame_stack` frames along their first axis, and an episode's first frame fills its
    stack, each frame is stored once. With a `priority_exponent`, draws follow priorities (Schaul et
    al., 2016). No method reads the whole buffer, and under `jit` none copies one that is donated.

    With a `sequence_length`, draws are that many steps in a row, after `burn_in` others.
    """

    capacity: int
    gamma: Any = 0.99
    n_step: int = 1
    frame_stack: int = 1
    priority_exponent: Any = None
    keeps_extras: bool = False
    sequence_length: int = 0
    burn_in: int = 0
    may_wait: bool = False  # as in `Context`
    hindsight: Hindsight | None = None

    def init(self, like: Trajectory) -> Stored:
        """An empty buffer for rollouts with the shapes of `like`."""
        length, count = like.valid.shape
        if self.capacity % length or self.capacity < length + self.frame_stack:
            raise ValueError(
                f"capacity is {self.capacity}, but must be a multiple of the rollout's {length} "
                f"steps, and at least {length + self.frame_stack}"
            )
        rows = jax.tree.map(
            lambda x: jnp.zeros((count, self.capacity, *x.shape[2:]), x.dtype),
            jax.eval_shape(self._rows, like),
        )
        head, size = (jnp.zeros(count, jnp.int32) for _ in range(2))
        ends = Ends.empty(count, self.capacity) if self.hindsight else None
        if self.priority_exponent is None:
            return Stored(rows, head, size, None, None, ends)
        tree = priorities.empty(count, self.capacity)
        return Stored(rows, head, size, tree, jnp.zeros(count, jnp.float32), ends)

    def add(self, stored: Stored, rollout: Trajectory) -> Stored:
        """Write `rollout` over the oldest rows. Its steps get the highest priority so far."""
        (length, count), head, tree = rollout.valid.shape, stored.head[0], stored.tree
        rows = jax.tree.map(
            lambda old, new: lax.dynamic_update_slice_in_dim(old, new, head, 1),
            stored.rows,
            self._rows(rollout),
        )
        if tree is not None:
            # Each new row completes the step before it. The newest, and the oldest few, start none.
            offsets = np.arange(-1, length + self.frame_stack - 1, dtype=np.int32)[:, None]
            new = jnp.broadcast_to(head + offsets[1 : length + 1], (length, count))
            follows = self._follows(rows, jnp.arange(count), new.T).T
            starts = jnp.pad(follows, ((0, self.frame_stack), (0, 0)))
            starts &= stored.size + offsets >= self.frame_stack - 1
            places = jnp.broadcast_arrays(jnp.arange(count), (head + offsets) % self.capacity)
            values = starts * jnp.maximum(stored.highest, 1)  # type: ignore[arg-type]
            tree = priorities.write(tree, *(x.ravel() for x in (*places, values)))
        size = jnp.minimum(stored.size + length, self.capacity)
        ends = self.hindsight.add(stored.ends, head, rollout) if self.hindsight else None
        return Stored(
            rows, (stored.head + length) % self.capacity, size, tree, stored.highest, ends
        )

    def sample(self, stored: Stored, key: PRNGKeyArray, count: int) -> Transitions:
        """Draw steps with replacement. None begins at a final observation or at the newest row."""
        if stored.tree is None:
            env, row, valid = self._draw_evenly(stored, key, count)
            chance = jnp.ones(count, jnp.float32)
        else:
            shares = (jnp.arange(count) + jax.random.uniform(key, (count,), jnp.float32)) / count
            env, row, chance = priorities.draw(stored.tree, shares)
            valid = chance > 0

        if self.sequence_length:
            return self._sequences(stored, env, row, valid, chance)
        drawn, steps = self._transitions(stored, env, row, valid, chance, key)
        seen = self._observation(stored.rows, env, row)
        after = self._observation(stored.rows, env, row + steps)
        seen, after = (x | drawn.observation if self.hindsight else x for x in (seen, after))
        drawn = drawn._replace(
            observation=masked(seen, valid), next_observation=masked(after, drawn.next_observation)
        )
        return jax.tree.map(lambda x: x[None], drawn)

    def prioritize(self, stored: Stored, batch: Transitions, errors: Float[Array, "T N"]) -> Stored:
        """Give each draw of the latest `batch` the priority `(|error| + 1e-6) ** exponent`.

        A sequence's error is 0.9 of its greatest and 0.1 of its mean (Kapturowski et al., 2019).
        """
        if stored.tree is None:
            return stored
        errors = jnp.where(batch.valid, jnp.abs(errors), 0)
        mean = errors.sum(0) / jnp.maximum(batch.valid.sum(0), 1)
        error = 0.9 * errors.max(0) + 0.1 * mean if self.sequence_length else errors[0]
        env, row, is_new = batch.env[0], batch.row[0], batch.valid[0] & jnp.isfinite(error)
        new = masked((error + _LEAST_ERROR) ** self.priority_exponent, is_new)
        values = jnp.where(is_new, new, priorities.read(stored.tree, env, row))
        return stored._replace(
            tree=priorities.write(stored.tree, env, row, values),
            highest=jnp.maximum(stored.highest, new.max()),  # type: ignore[arg-type]
        )

    def _transitions(
        self, stored: Stored, env: Array, row: Array, valid: Array, chance: Array, key: Any
    ) -> tuple[Transitions, Array]:
        """Those from these rows, and their numbers of steps.

        Their `observation` has only new goals, and `next_observation` says whether it is needed.
        """
        # A step counts if its next observation is stored and opens no episode, and those before it
        # count and did not terminate.
        ahead, rows = row[:, None] + np.arange(self.n_step, dtype=np.int32), stored.rows
        rewards, terminated = self._at((rows.reward, rows.terminated), env, ahead)
        goals, counts = None, valid[:, None]
        if self.hindsight:
            goals, rewards, terminated = self.hindsight.relabel(
                partial(self._at, env=env), stored, env, ahead, rewards, terminated, key
            )
        if self.n_step > 1:
            newer = (stored.head[0] - 1 - row) % self.capacity
            stops = ~self._follows(rows, env, ahead + 1) | (ahead >= (row + newer)[:, None])
            stops |= jnp.pad(terminated[:, :-1], ((0, 0), (1, 0)))
            counts &= jnp.cumsum(stops, 1) == 0
        steps, goes_on = counts.sum(1, dtype=jnp.int32), valid & ~(terminated & counts).any(1)
        powers = jnp.float32(self.gamma) ** np.arange(self.n_step + 1, dtype=np.float32)
        drawn = Transitions(
            observation=goals,
            action=masked(self._at(rows.action, env, row), valid),
            reward=(masked(rewards, counts) * powers[:-1]).sum(1),
            discount=goes_on * powers[steps],
            next_observation=goes_on,
            valid=valid,
            chance=chance,
            env=env,
            row=row,
            extras=masked(self._at(rows.extras, env, row), valid),
        )
        return drawn, steps

    def _sequences(
        self, stored: Stored, env: Array, row: Array, valid: Array, chance: Array
    ) -> Transitions:
        """They run across the ends of episodes, and the oldest row counts as a first one."""
        length, rows = self.sequence_length, stored.rows
        offsets = np.arange(-self.burn_in, length + self.n_step, dtype=np.int32)[:, None]
        age = (stored.head[0] - 1 - row) % self.capacity - offsets
        is_stored = valid & (age >= 0) & (age <= stored.size[0] - self.frame_stack)
        envs, places = jnp.broadcast_arrays(env, row + offsets)
        is_step = (is_stored & (age > 0) & self._follows(rows, envs, places + 1))[self.burn_in :]
        seen = self._observation(rows, envs.ravel(), places.ravel())
        seen = jax.tree.map(lambda x: x.reshape(*envs.shape, *x.shape[1:]), seen)
        first = self._at(rows.first, envs, places) | ~jnp.pad(is_stored[:-1], ((1, 0), (0, 0)))
        before = masked(self._at((rows.action, rows.reward), envs, places - 1), is_stored & ~first)
        own = jnp.broadcast_to(np.arange(length, dtype=np.int32)[:, None], (length, len(env)))
        window = Window(masked(seen, is_stored), first, *before, own, self.burn_in)  # type: ignore[call-arg]

        each = jnp.broadcast_arrays(env, (row + own) % self.capacity, is_step[:length], chance)
        drawn, steps = jax.tree.map(
            lambda x: x.reshape(*own.shape, *x.shape[1:]),
            self._transitions(stored, *map(jnp.ravel, each), None),  # type: ignore[call-arg]
        )
        after = dataclasses.replace(window, rows=own + steps)
        return drawn._replace(observation=window, next_observation=after)

    def _follows(self, rows: Rows, env: Array, row: Array) -> Array:
        """Whether a step led to `row`."""
        follows = ~self._at(rows.first, env, row)
        return follows if rows.valid is None else follows & self._at(rows.valid, env, row - 1)

    def _rows(self, rollout: Trajectory) -> Rows:
        seen = rollout.observation
        if self.frame_stack > 1:
            seen = seen[..., -(seen.shape[-1] // self.frame_stack) :]
        rows = Rows(seen, rollout.action, rollout.reward, rollout.first, rollout.terminated)
        rows = rows._replace(extras=rollout.extras if self.keeps_extras else None)
        rows = rows._replace(valid=rollout.valid if self.may_wait else None)
        return jax.tree.map(lambda x: x.swapaxes(0, 1), rows)

    def _draw_evenly(self, stored: Stored, key: PRNGKeyArray, count: int) -> tuple[Array, ...]:
        """Each draw takes the first of a few tries that is a real step, so all are as likely."""
        # The oldest rows lack the frames before them.
        usable = stored.size[0] - self.frame_stack
        bits = (jax.random.bits(key, (2, _TRIES, count), jnp.uint32) >> 1).astype(jnp.int32)
        env = bits[0] % len(stored.size)
        row = (stored.head[0] - 2 - bits[1] % jnp.maximum(usable, 1)) % self.capacity
        is_step = self._follows(stored.rows, env, row + 1) & (usable > 0)
        found = (env[-1], row[-1], is_step[-1])
        for index in reversed(range(_TRIES - 1)):
            tried = (env[index], row[index], is_step[index])
            found = jax.tree.map(lambda x, y: jnp.where(tried[2], x, y), tried, found)  # noqa: B023
        return found

    def _observation(self, rows: Rows, env: Array, row: Array) -> PyTree:
        if self.frame_stack == 1:
            return self._at(rows.observation, env, row)
        back = np.arange(self.frame_stack, dtype=np.int32)
        age = jnp.where(self._at(rows.first, env, row[:, None] - back), back, back[-1]).min(1)
        sources = row[:, None] - jnp.minimum(back[::-1], age[:, None])
        return self._at(rows.observation, env, sources).reshape(len(row), -1)

    def _at(self, tree: PyTree, env: Array, row: Array) -> PyTree:
        def take(x: Any) -> Array:
            if isinstance(x, Streamed):
                return x.take(row)
            return (
                jnp.asarray(x)
                .at[env, row]
                .get(mode="promise_in_bounds", wrap_negative_indices=False)
            )

        env, row = jnp.expand_dims(env, range(env.ndim, row.ndim)), row % self.capacity
        return jax.tree.map(take, tree, is_leaf=lambda x: isinstance(x, Streamed))
