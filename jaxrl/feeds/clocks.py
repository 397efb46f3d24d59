"""How far a run has come, and where its log intervals end."""

import copy
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrl.core.config.run import RunConfig

NEVER = np.uint32(2**32 - 1)  # as a count of episodes


class Until(NamedTuple):
    """Advancing pauses after the update that reaches any of these, or that diverges."""

    step: Any = None  # only where updates vary in length
    episodes: Any = NEVER
    running_return: Any = np.float32(math.inf)


class Clock:
    """For updates that all take the same number of steps, which therefore need no counting.

    `counted` is the part of a run's state that belongs to its clock.
    """

    is_steady = True

    def __init__(self, config: RunConfig) -> None:
        count, self._per_update = min(config.num_logs, config.num_updates), config.steps_per_update
        # The updates and the steps that are done at the end of each log interval.
        self.updates = np.arange(1, count + 1, dtype=np.int64) * config.num_updates // count
        self.steps = self.updates * self._per_update
        self.dtype = _dtype_for(config.last_step)

    def interval(self, updates: int, step: int) -> int:
        """The number of the open interval, which is one past the last at the end of the run."""
        pairs = ((self.updates, updates), (self.steps, step))
        return max(int(np.searchsorted(ends, x, "right")) for ends, x in pairs)

    def plan(self, updates: int, step: int, pause: float = math.inf) -> tuple[int, Until]:
        """The most updates to run, for the end of the open interval or else step `pause`."""
        end = int(min(self.steps[self.interval(updates, step)], pause))
        return -((step - end) // self._per_update), Until()

    def plan_interval(self, index: Array, updates: Array, counted: Any) -> tuple[Array, Any]:
        """`plan` within a program. With no `Until`, one test serves all runs under `vmap`."""
        return jnp.asarray(np.diff(self.updates, prepend=0), jnp.int32)[index], None

    def lap(self, updates: Any, step: Any) -> Any:
        """How many whole runs lie before this position. `train` can go on past the end."""
        return updates // int(self.updates[-1])

    def plan_part(
        self, index: Array, updates: Array, counted: Any, lap: Array, until_step: Any
    ) -> tuple[Array, Any]:
        """`plan_interval`, from any position of any lap, and perhaps not to its end."""
        end = jnp.asarray(self.updates, jnp.int32)[index] + lap * int(self.updates[-1])
        if until_step is not None:
            whole, rest = divmod(until_step, np.uint32(self._per_update))
            end = jnp.minimum(end.astype(jnp.uint32), whole + (rest > 0)).astype(jnp.int32)
        return end - updates, None

    def in_lap(self, lap: int) -> Self:
        later = copy.copy(self)
        later.updates, later.steps = (x + lap * x[-1] for x in (self.updates, self.steps))
        return later

    def start(self) -> Any:
        return None

    def add(self, counted: Any, rows: Array) -> Any:
        return None

    def step(self, updates: Any, counted: Any) -> Any:
        """The steps so far. A traced `updates` needs a type that can hold them."""
        kind = self.dtype.type if isinstance(updates, jax.Array) else int
        return updates * kind(self._per_update)

    def has_reached(self, counted: Any, until: Until) -> Any:
        return False


class CountingClock(Clock):
    """An interval ends at a number of updates or at a number of steps, whichever comes first."""

    is_steady = False

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        count, last = len(self.updates), min(config.total_steps, config.last_step)
        self.steps = -(-np.arange(1, count + 1, dtype=np.int64) * last // count)

    def plan(self, updates: int, step: int, pause: float = math.inf) -> tuple[int, Until]:
        index = self.interval(updates, step)
        return int(self.updates[index]) - updates, Until(np.uint32(min(self.steps[index], pause)))

    def plan_interval(self, index: Array, updates: Array, counted: Any) -> tuple[Array, Any]:
        return self.plan_part(index, updates, counted, jnp.int32(0), None)

    def lap(self, updates: Any, step: Any) -> Any:
        by_steps = step // np.uint32(self.steps[-1])
        return jnp.maximum(super().lap(updates, step), jnp.int32(by_steps))

    def plan_part(
        self, index: Array, updates: Array, counted: Any, lap: Array, until_step: Any
    ) -> tuple[Array, Any]:
        """One long episode can pass the ends of several intervals."""
        ends = self.steps.astype(np.uint32)
        end = jnp.asarray(ends)[index] + lap.astype(jnp.uint32) * ends[-1]
        end = end if until_step is None else jnp.minimum(end, until_step)
        count, _ = super().plan_part(index, updates, counted, lap, None)
        return jnp.where(counted < end, count, 0), Until(end)

    def start(self) -> Any:
        return jnp.zeros((), jnp.uint32)

    def add(self, counted: Any, rows: Array) -> Any:
        return counted + rows.astype(jnp.uint32)

    def step(self, updates: Any, counted: Any) -> Any:
        return counted

    def has_reached(self, counted: Any, until: Until) -> Any:
        return counted >= until.step


def _dtype_for(last_step: int) -> np.dtype:
    """A type that holds the run's last step, without turning on JAX's 64-bit mode."""
    if last_step < 2**31:
        return np.dtype(np.int32)
    if jax.dtypes.canonicalize_dtype(np.int64) == np.int64:
        return np.dtype(np.int64)
    return np.dtype(np.uint32 if last_step < 2**32 else np.float32)
