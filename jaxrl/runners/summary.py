"""Reducing a run of any length to a few rows of metrics."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl.core.records import TOTAL, Metrics, Packed
from jaxrl.feeds.feed import EpisodeTotals

_PER_EPISODE = ("episode_return", "episode_length")

_START, _KEPT = 10.0, 0.95  # as the attention agent's code has them
_LEAST_EPISODES = 20
_ROUNDING = 1e-5  # In float32, the average of a constant stalls some twenty roundings short of it.


class RunningReturn(NamedTuple):
    """`0.05 * episode + 0.95 * running`, from 10. An update's episodes each count as their mean."""

    gain: Float[Array, ""]  # what it would be from 0
    episodes: Float[Array, ""]

    def add(self, new: EpisodeTotals) -> "RunningReturn":
        kept, mean = _KEPT**new.finished, new.score / jnp.maximum(new.finished, 1)
        return RunningReturn(kept * self.gain + (1 - kept) * mean, self.episodes + new.finished)

    @property
    def value(self) -> Array:
        return self.gain + _START * _KEPT**self.episodes

    def has_reached(self, threshold: Any, num_envs: int) -> Array:
        """Not by its start of 10, nor by the first few episodes to end, which are short."""
        is_settled = self.episodes >= max(_LEAST_EPISODES, num_envs)
        earned = self.gain / (1 - _KEPT ** (self.episodes + ~is_settled))
        is_earned, is_reached = (
            x + _ROUNDING * (1 + abs(x)) >= threshold for x in (earned, self.value)
        )
        return is_settled & is_earned & is_reached & (threshold < np.inf)  # which is off


class Summary(NamedTuple):
    """One log interval so far. Most are means, since a float32 sum stalls on a long run."""

    episodes: Array
    rows: Float[Array, ""]
    means: Packed  # over episodes for the first two, and over rows for the learner's

    @classmethod
    def empty(
        cls, count_dtype: np.dtype, learner_metrics: tuple[str, ...] = (), env: Any = None
    ) -> "Summary":
        info = (f"info/{name}{TOTAL}episodes" for name in getattr(env, "logged", ()))
        names = (*_PER_EPISODE, *learner_metrics, *info)
        return cls(
            episodes=jnp.zeros((), count_dtype),
            rows=jnp.zeros((), jnp.float32),
            means=Packed(jnp.zeros(len(names), jnp.float32), names),
        )

    def add(self, episodes: EpisodeTotals, metrics: Packed | None = None) -> "Summary":
        """Take in one update."""
        finished = episodes.finished
        per_episode = jnp.stack([episodes.score, episodes.length]) / jnp.maximum(finished, 1)
        new = jnp.concatenate(jax.tree.leaves((per_episode, metrics, episodes.info)))
        old = self.means.array
        total = self._replace(
            episodes=self.episodes + finished.astype(self.episodes.dtype),
            rows=self.rows + episodes.rows,
        )
        added = jnp.where(self._is_per_episode, finished, episodes.rows)
        share = added / jnp.maximum(jnp.where(self._is_per_episode, total.episodes, total.rows), 1)
        means = old + share * (new - old)
        if self.means.is_total.any():
            means = jnp.where(self.means.is_total, old + new, means)
        return total._replace(means=Packed(means, self.means.names))

    def report(self, xp: Any = jnp, prefix: str = "") -> Metrics:
        """The count of episodes, and the means, with NaN for a mean of nothing.

        `xp` is jax.numpy or numpy. The summary may be of several intervals, along a last axis.
        """
        is_per_episode = self._is_per_episode.reshape(-1, *[1] * self.rows.ndim)
        counts = xp.where(is_per_episode, self.episodes, self.rows)
        means = Packed(xp.where(counts > 0, self.means.array, xp.nan), self.means.names).unpack()
        metrics = {"episodes": self.episodes}
        for key, x in means.items():
            name, _, per = key.partition(TOTAL)
            if per:
                x = xp.where(metrics[per] > 0, x / xp.maximum(metrics[per], 1), xp.nan)
            metrics[name] = x
        return {prefix + name: x for name, x in metrics.items()}

    @property
    def _is_per_episode(self) -> np.ndarray:
        return np.isin(self.means.names, _PER_EPISODE)
