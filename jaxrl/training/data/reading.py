"""From the setting `dataset`, or the user's object, to a checked `Dataset`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxrl.core.errors import ConfigError, brief, one_line
from jaxrl.core.spaces import Box, Spec
from jaxrl.envs.gymnasium.spaces import spec_of
from jaxrl.feeds.buffer import Rows
from jaxrl.feeds.datasets import Dataset
from jaxrl.training.data import minari_use
from jaxrl.training.data.episodes import fields_of, rows_of, spec_from


def read_dataset(source: Any, spec: Spec | None, room: int) -> tuple[Dataset, Spec]:
    """With the spaces of the environment, or without one those of the data."""
    if isinstance(source, str):
        if not source.startswith(minari_use.PREFIX):
            raise ConfigError(
                f"dataset is {source!r}, but must be like 'minari:pendulum/expert-v0'; pass a list "
                "of episodes as make_train(config, dataset=...)"
            )
        source = minari_use.load(source.removeprefix(minari_use.PREFIX))
    is_minari = hasattr(source, "iterate_episodes")
    if not (is_minari or isinstance(source, Sequence)) or not len(source):
        raise ConfigError(
            f"dataset is {brief(source)}, but must be a Minari dataset or a list of some episodes"
        )
    if is_minari:
        count, own = (
            source.total_steps,
            spec_of(source.observation_space, source.action_space, False),
        )
        if spec is not None and _choices(own) != _choices(spec):
            raise ConfigError(
                f"dataset has the actions {own.action}, from episode 0 on, but env has "
                f"{spec.action}; use the env that it was recorded on"
            )
    else:
        count, at = 0, _Place(source)
        with at.naming():
            count = sum(len(fields_of(episode)[2]) for episode in at)
            own = spec or spec_from(at)
    spec, at = spec or own, _Place(source)

    def rows() -> Iterator[Rows]:
        with at.naming():
            yield from (rows_of(episode, spec) for episode in at)

    return Dataset.of(rows(), count + len(source), spec, room), spec


def _choices(spec: Spec) -> list[Any]:
    """The shapes of all else show in the episodes."""
    return [None if isinstance(x, Box) else x.size for x in jax.tree.leaves(spec.action_parts)]


class _Place:
    """Episodes, with the number of the one that is being read."""

    def __init__(self, episodes: Any) -> None:
        self._episodes, self._number = episodes, 0

    def __iter__(self) -> Iterator[Any]:
        self._number = 0
        for episode in self._episodes:
            yield episode
            self._number += 1

    @contextlib.contextmanager
    def naming(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            raise ConfigError(f"in episode {self._number} of dataset: {error}") from None
        except (OSError, KeyError, TypeError, ValueError) as error:
            cause = f"it cannot be read, or is unlike those before ({one_line(error)})"
            raise ConfigError(f"in episode {self._number} of dataset: {cause}") from error
