"""Reducing a run of any length to a few rows of metrics."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from jaxrl.core.records import TOTAL, Metrics, Packed
from jaxrl.feeds.clocks import NEVER
from jaxrl.feeds.feed import EpisodeTotals

_PER_EPISODE = ("episode_return", "episode_length")
_BLOW_UPS = f"blow_ups{TOTAL}"

_KEPT = 0.95  # as in the attention agent's code
_LEAST_EPISODES = 20
_ROUNDING = 1e-5  # In float32, the average of a constant stalls some twenty roundings short of it.


class RunningReturn(NamedTuple):
    """A mean of the returns so far, in which each has 0.95 of the next one's weight.

    An update's episodes each count as their mean.
    """

    gain: Float[Array, ""]  # `0.05 * episode + 0.95 * gain`, from 0
    episodes: UInt32[Array, ""]

    def add(self, new: EpisodeTotals) -> "RunningReturn":
        kept, mean = _KEPT**new.finished, new.score / jnp.maximum(new.finished, 1)
        added = jnp.minimum(new.finished.astype(jnp.uint32), NEVER - np.uint32(1) - self.episodes)
        return RunningReturn(kept * self.gain + (1 - kept) * mean, self.episodes + added)

    @property
    def value(self) -> Array:
        """NaN before the first episode ends."""
        with np.errstate(invalid="ignore"):
            return self.gain / (1 - np.float32(_KEPT) ** self.episodes.astype(np.float32))

    def has_reached(self, threshold: Any, num_envs: int) -> Array:
        """The first few episodes to end are the short ones, so they are not enough."""
        is_settled, value = self.episodes >= max(_LEAST_EPISODES, num_envs), self.value
        is_reached = value + _ROUNDING * abs(value) >= threshold
        return is_settled & is_reached & (threshold < np.inf)  # which is off


class Summary(NamedTuple):
    """One log interval so far. Most are means, since a float32 sum stalls on a long run."""

    episodes: Array
    rows: Float[Array, ""]
    learned: Float[Array, ""]  # the rows of updates that were past any warm-up
    means: Packed  # over the count that `_counted_by` gives each

    @classmethod
    def empty(
        cls, count_dtype: np.dtype, learner_metrics: tuple[str, ...] = (), env: Any = None
    ) -> "Summary":
        info = (f"info/{name}{TOTAL}episodes" for name in getattr(env, "logged", ()))
        names = (
            *_PER_EPISODE,
            *[_BLOW_UPS] * getattr(env, "may_blow_up", False),
            *learner_metrics,
            *info,
        )
        return cls(
            episodes=jnp.zeros((), count_dtype),
            rows=jnp.zeros((), jnp.float32),
            learned=jnp.zeros((), jnp.float32),
            means=Packed(jnp.zeros(len(names), jnp.float32), names),
        )

    def add(
        self, episodes: EpisodeTotals, metrics: Packed | None = None, is_learning: Any = True
    ) -> "Summary":
        """Take in one update."""
        finished, learned = episodes.finished, episodes.rows * is_learning
        per_episode = jnp.stack([episodes.score, episodes.length]) / jnp.maximum(finished, 1)
        blow_ups = episodes.blow_ups[None] if _BLOW_UPS in self.means.names else None
        new = jnp.concatenate(jax.tree.leaves((per_episode, blow_ups, metrics, episodes.info)))
        old = self.means.array
        total = self._replace(
            episodes=self.episodes + finished.astype(self.episodes.dtype),
            rows=self.rows + episodes.rows,
            learned=self.learned + learned,
        )
        added = self._counted_by(finished, episodes.rows, learned, jnp)
        share = added / jnp.maximum(self._counted_by(*total[:3], jnp), 1)
        means = old + share * (new - old)
        if self.means.is_total.any():
            means = jnp.where(self.means.is_total, old + new, means)
        return total._replace(means=Packed(means, self.means.names))

    def report(self, xp: Any = jnp, prefix: str = "") -> Metrics:
        """The count of episodes, and the means, with NaN for a mean of nothing.

        `xp` is jax.numpy or numpy. The summary may be of several intervals, along a last axis.
        """
        counts = self._counted_by(*self[:3], xp)
        means = Packed(xp.where(counts > 0, self.means.array, xp.nan), self.means.names).unpack()
        metrics = {"episodes": self.episodes}
        for key, x in means.items():
            name, _, per = key.partition(TOTAL)
            if per:
                x = xp.where(metrics[per] > 0, x / xp.maximum(metrics[per], 1), xp.nan)
            metrics[name] = x
        return {prefix + name: x for name, x in metrics.items()}

    def _counted_by(self, episodes: Array, rows: Array, learned: Array, xp: Any) -> Array:
        names, shape = self.means.names, (-1, *[1] * rows.ndim)
        is_of_rows = self.means.is_total | np.char.startswith(names, "schedule/")
        others = xp.where(is_of_rows.reshape(shape), rows, learned)
        return xp.where(np.isin(names, _PER_EPISODE).reshape(shape), episodes, others)
