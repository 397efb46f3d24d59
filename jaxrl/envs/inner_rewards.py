"""The reward of a JAX environment itself, from under wrappers that may change it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from jaxrl.core.errors import ConfigError

# From what a method of the environment returns: its reward, and whether the episode has ended.
Reader = Callable[[Any], tuple[Any, Any]]


class InnerReward:
    """Adds up what `inner` pays while its wrappers take one step, to the end of its episode.

    `readers` has the methods by which a wrapper may step it.
    """

    def __init__(self, inner: Any, readers: Mapping[str, Reader]) -> None:
        self._inner, self._readers = inner, readers
        self._paid: list[tuple[Any, Any]] = []
        self._is_stepping = False

    def unless(self, reward: Any) -> Any:
        """The sum, or None if that is the wrappers' `reward` or is not one number."""
        if not self._paid or any(jnp.size(x) != 1 for x, _ in self._paid):
            return None
        (total, has_ended), *later = self._paid
        for paid, ends in later:
            total, has_ended = total + jnp.where(has_ended, 0, paid), has_ended | ends
        return None if total is reward else total

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """No value can leave a wrapper's `jit` or `scan`, so those are traced in line."""
        attributes, before = vars(self._inner), dict(vars(self._inner))
        self._trace = get_opaque_trace_state()
        for name, read in self._readers.items():
            attributes[name] = partial(self._step, getattr(self._inner, name), read)
        try:
            with jax.disable_jit():
                yield
        finally:
            for name in self._readers:
                del attributes[name]
            attributes.update({name: before[name] for name in self._readers if name in before})

    def _step(self, step: Any, read: Reader, *arguments: Any, **options: Any) -> Any:
        if self._is_stepping:  # One of its methods has called another.
            return step(*arguments, **options)
        if get_opaque_trace_state() != self._trace:
            raise ConfigError(
                f"a wrapper steps {type(self._inner).__name__} within a cond, a while_loop or a "
                "vmap, where its own reward cannot be read for the logs; step it outside them or "
                "in a scan, or report the wrapper's reward with env_options.score_wrappers = true"
            )
        self._is_stepping = True
        try:
            with jax.disable_jit(False):
                result = step(*arguments, **options)
        finally:
            self._is_stepping = False
        reward, has_ended = read(result)
        self._paid.append((reward, jnp.asarray(has_ended, bool)))
        return result
