"""Gymnasium environments, from an id or a user's function."""

import contextlib
import importlib
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium
from gymnasium.vector import SyncVectorEnv

from jaxrl.core.errors import ConfigError, one_line, unknown
from jaxrl.core.records import HostEnv, Pool
from jaxrl.envs.subprocesses import SubprocessVectorEnv, pickled
from jaxrl.envs.vector import VectorPool, spec_of


class GymnasiumEnv(HostEnv):
    """`options` go to `gymnasium.make`, or to the user's function."""

    def __init__(self, source: Any, options: Mapping[str, Any], num_workers: int) -> None:
        if not (isinstance(source, str) or callable(source)):
            raise ConfigError(
                f"env is {source}, but each of num_envs needs its own; pass a function that "
                "builds one environment, such as lambda: gymnasium.make('CartPole-v1')"
            )
        self._build = partial(_maker(source) if isinstance(source, str) else source, **options)
        self._num_workers = num_workers
        self._pickled = pickled(self._build) if num_workers else b""
        try:
            sample = self._build()
        except Exception as error:
            fix = f"check env_options {dict(options)}" if options else "see the cause"
            raise ConfigError(f"env could not be built ({one_line(error)}); {fix}") from error
        if not isinstance(sample, gymnasium.Env):
            if isinstance(sample, gymnasium.vector.VectorEnv):
                sample.close()
            raise ConfigError(
                f"env returned a {type(sample).__name__}, but must return one gymnasium.Env; "
                "jaxrl makes num_envs of them"
            )
        with contextlib.closing(sample):
            self.spec = spec_of(sample.observation_space, sample.action_space)

    def open(self, seeds: list[int]) -> Pool:
        vector: Any
        if self.render_mode:
            vector = SyncVectorEnv([self._build_rendering] * len(seeds))
        elif self._num_workers:
            vector = SubprocessVectorEnv(self._pickled, len(seeds), self._num_workers)
        else:
            vector = SyncVectorEnv([self._build] * len(seeds))
        return VectorPool(vector, self.spec, len(seeds), seeds)

    def _build_rendering(self) -> gymnasium.Env:
        """A user's function may set the mode itself, and take no argument."""
        if (env := self._build()).render_mode == self.render_mode:
            return env
        env.close()
        with warnings.catch_warnings(action="ignore"):  # that it lacks the mode, which shows later
            return self._build(render_mode=self.render_mode)


def _maker(name: str) -> Callable[..., gymnasium.Env]:
    """A subprocess lacks whatever this one has registered, so it is given the registry's entry."""
    module, _, name = name.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except (ImportError, TypeError) as error:
            raise ConfigError(
                f"env names the module {module!r} ({one_line(error)}); install it"
            ) from error
    if name not in gymnasium.registry:
        raise unknown("Gymnasium env", name, gymnasium.registry)
    return partial(gymnasium.make, gymnasium.registry[name])
