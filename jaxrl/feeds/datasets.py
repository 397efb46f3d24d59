"""Recorded episodes as one ring of a replay buffer, on the device if they fit there."""

import dataclasses
import math
import mmap
import tempfile
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from jaxrl.core.config.run import MAX_INT32
from jaxrl.core.errors import ConfigError
from jaxrl.core.machine import cache_folder
from jaxrl.core.spaces import Box, Spec
from jaxrl.feeds.buffer import Buffer, Rows, Stored, Transitions
from jaxrl.feeds.streaming import Streamed
from jaxrl.ops.statistics import RunningStatistics

_BYTES_AT_ONCE = 2**22


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dataset:
    """An episode of `T` steps has `T + 1` rows, as in any buffer."""

    stored: Stored
    statistics: PyTree  # of each array of the observation that is a `Box`

    @classmethod
    def of(cls, episodes: Iterable[Rows], count: int, spec: Spec, room: int) -> "Dataset":
        """`count` rows in all. They are streamed from a file if they take more than `room`."""
        if count > MAX_INT32:
            raise ConfigError(f"dataset has {count:,} rows, and the most is {MAX_INT32:,}; cut it")
        start, rows, is_streamed = 0, Any, False
        for episode in episodes:
            if start == 0:
                is_streamed = count * sum(x[0].nbytes for x in jax.tree.leaves(episode)) > room
                rows = jax.tree.map(lambda x: _blank(count, x[0], is_streamed), episode)  # noqa: B023
            for whole, part in zip(*map(jax.tree.leaves, (rows, episode)), strict=True):
                whole[start : start + len(part)] = part
            start += len(episode.first)
        return cls._of_rows(rows, spec, is_streamed)

    @classmethod
    def _of_rows(cls, rows: Any, spec: Spec, is_streamed: bool) -> "Dataset":
        statistics = jax.tree.map(_statistics, spec.observation, rows.observation)
        ring = jax.tree.map(lambda x: x[None], rows)
        if is_streamed:
            large = jax.tree.map(Streamed, (rows.observation, rows.action))
            ring = ring._replace(observation=large[0], action=large[1])
        counts: Any = np.array([[0], [len(rows.first)]], np.int32)
        return cls(Stored(ring, counts[0], counts[1], None, None), statistics)

    def sample(self, like: Buffer, key: PRNGKeyArray, count: int) -> Transitions:
        """Even draws, with the steps and sequences that `like` has."""
        plain: Any = {"frame_stack": 1, "priority_exponent": None, "hindsight": None}
        buffer = dataclasses.replace(like, capacity=self.stored.rows.first.shape[1], **plain)
        return buffer.sample(self.stored, key, count)


def _blank(count: int, like: np.ndarray, is_on_disk: bool) -> np.ndarray:
    """Whole pages, which a CPU device uses where they lie, without a copy."""
    shape, size = (count, *like.shape), max(count * like.nbytes, 1)
    if not is_on_disk:
        return np.ndarray(shape, like.dtype, mmap.mmap(-1, size))
    with tempfile.TemporaryFile(dir=cache_folder()) as file:
        return np.memmap(file, like.dtype, "w+", shape=shape)


def _statistics(space: Any, rows: np.ndarray) -> RunningStatistics | None:
    if not isinstance(space, Box):
        return None
    parts = np.array_split(rows, math.ceil(rows.nbytes / _BYTES_AT_ONCE) or 1)
    mean = sum(x.sum(0, np.float64) for x in parts) / len(rows)
    variance = sum(np.square(x - mean).sum(0) for x in parts) / len(rows)
    moments: Any = (np.float32(x).reshape(space.shape) for x in (mean, variance))
    return RunningStatistics(np.float32(len(rows)), *moments)  # type: ignore[arg-type]
