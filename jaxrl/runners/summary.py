"""Reducing a run of any length to a few rows of metrics."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxrl.core.config import BaseConfig
from jaxrl.core.records import Metrics


class Tally(NamedTuple):
    """One environment's episode so far."""

    score: Float[Array, ""]
    length: Int[Array, ""]

    @classmethod
    def zero(cls) -> "Tally":
        return cls(score=jnp.zeros((), jnp.float32), length=jnp.zeros((), jnp.int32))


class Episodes(NamedTuple):
    """Sums over the episodes that finished in one rollout."""

    number: Int[Array, ""]
    score: Float[Array, ""]
    length: Float[Array, ""]


def tally_episodes(
    tally: Tally, rewards: Float[Array, "T B"], valid: Bool[Array, "T B"], last: Bool[Array, "T B"]
) -> tuple[Tally, Episodes]:
    def step(tally: Tally, row: tuple[Array, Array]) -> tuple[Tally, Tally]:
        reward_t, valid_t = row
        tally = Tally(
            score=jnp.where(valid_t, tally.score + reward_t, 0),
            length=jnp.where(valid_t, tally.length + 1, 0),
        )
        return tally, tally

    tally, rows = lax.scan(step, tally, (rewards, valid))
    return tally, Episodes(
        number=last.sum(dtype=jnp.int32),
        score=jnp.where(last, rows.score, 0).sum(),
        length=jnp.where(last, rows.length, 0).sum(dtype=jnp.float32),
    )


class Summary(NamedTuple):
    """One log interval so far. It keeps means, since a float32 sum stalls on a long run."""

    episodes: Array
    episode_means: Metrics
    rows: Float[Array, ""]
    row_means: Metrics

    @classmethod
    def empty(cls, config: BaseConfig, metric_names: Any) -> "Summary":
        zero = jnp.zeros((), jnp.float32)
        return cls(
            episodes=jnp.zeros((), count_dtype(config)),
            episode_means={"episode_return": zero, "episode_length": zero},
            rows=zero,
            row_means=dict.fromkeys(metric_names, zero),
        )

    def add(self, episodes: Episodes, rows: Array, metrics: Metrics) -> "Summary":
        """Take in one update, whose `metrics` are means over `rows` valid rows."""
        number = episodes.number.astype(self.episodes.dtype)
        finished = {"episode_return": episodes.score, "episode_length": episodes.length}
        finished = {name: total / jnp.maximum(number, 1) for name, total in finished.items()}
        return Summary(
            episodes=self.episodes + number,
            episode_means=_merge(self.episode_means, self.episodes, finished, number),
            rows=self.rows + rows,
            row_means=_merge(self.row_means, self.rows, metrics, rows),
        )

    def row(self, xp: Any = jnp) -> Metrics:
        """The interval's metrics, with NaN for a mean of nothing. `xp` is jnp or numpy."""
        return {
            "episodes": self.episodes,
            **{k: xp.where(self.episodes > 0, x, xp.nan) for k, x in self.episode_means.items()},
            **{k: xp.where(self.rows > 0, x, xp.nan) for k, x in self.row_means.items()},
        }


def _merge(old: Metrics, old_count: Array, new: Metrics, new_count: Array) -> Metrics:
    share = new_count / jnp.maximum(old_count + new_count, 1)
    return jax.tree.map(lambda a, b: (a + share * (b - a)).astype(a.dtype), old, new)


def log_ends(config: BaseConfig) -> np.ndarray:
    """The number of updates done at the end of each log interval."""
    rows = min(config.num_logs, config.num_updates)
    return np.arange(1, rows + 1, dtype=np.int64) * config.num_updates // rows


def count_dtype(config: BaseConfig) -> np.dtype:
    """A type that holds the run's last step, without turning on JAX's 64-bit mode."""
    last = config.num_updates * config.steps_per_update
    if last < 2**31:
        return np.dtype(np.int32)
    if jax.dtypes.canonicalize_dtype(np.int64) == np.int64:
        return np.dtype(np.int64)
    return np.dtype(np.uint32 if last < 2**32 else np.float32)
