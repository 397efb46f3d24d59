"""Gymnasium environments, from an id or a user's function."""

import contextlib
import importlib
import time
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from jaxrl.core.errors import ConfigError, lost_statistics, one_line, unknown
from jaxrl.core.readings import Reading
from jaxrl.core.records import TimeStep
from jaxrl.core.registry import IF_OWN
from jaxrl.core.spaces import Spec
from jaxrl.envs.gymnasium.group import Group, exits_as_error, layers, number_in, shared_instance
from jaxrl.envs.gymnasium.spaces import spec_of
from jaxrl.envs.gymnasium.subprocesses import SubprocessGroup, pickled
from jaxrl.envs.hosted import HostEnv, Pool

_MOST_ENVS = 2**16  # on one host; each is a Python object, and they step one after another
_SECONDS_TO_PROBE = 5.0

_STATISTICS = ("obs_rms", "return_rms")  # as Gymnasium's wrappers and their copies name them


class GymnasiumEnv(HostEnv):
    """`options` go to `gymnasium.make`, or to the user's function."""

    def __init__(
        self, source: Any, options: Mapping[str, Any], num_workers: int, reading: Reading
    ) -> None:
        if not (isinstance(source, str) or callable(source)):
            raise ConfigError(
                f"env is {source}, but each of num_envs needs its own; pass a function that "
                "builds one environment, such as lambda: gymnasium.make('CartPole-v1')"
            )
        self._build = partial(_maker(source) if isinstance(source, str) else source, **options)
        self._num_workers, self._scores_wrappers = num_workers, reading.score_wrappers
        self._pickled = pickled(self._build) if num_workers else b""
        with contextlib.closing(sample := self._sample()):
            self.spec = spec_of(sample.observation_space, sample.action_space, reading.plain_spaces)
            if not reading.allow_running_statistics:
                _refuse_statistics(sample)
        self._first = sample.unwrapped

    def check_count(self, count: int) -> None:
        if count > _MOST_ENVS:
            raise ConfigError(
                f"a host would step {count:,} Gymnasium environments, and the most is "
                f"{_MOST_ENVS:,}; lower num_envs or num_test_envs"
            )
        if count > max(1, self._num_workers):
            with contextlib.closing(self._sample()) as second:
                if second.unwrapped is self._first:
                    raise shared_instance()

    def open(self, seeds: list[int]) -> Pool:
        group: Any
        if self._num_workers and not self.render_mode:
            group = SubprocessGroup(self._pickled, len(seeds), self._num_workers)
        else:
            group = Group(self._build_rendering if self.render_mode else self._build, len(seeds))
        return _Pool(group, self.spec, seeds, self.logged, self._scores_wrappers)

    def info_numbers(self) -> list[str] | None:
        """Some are given only at an episode's end, so this plays one at random."""
        with contextlib.closing(self._sample()) as env, exits_as_error():
            env.reset(seed=0)
            env.action_space.seed(0)
            deadline = time.monotonic() + _SECONDS_TO_PROBE
            while time.monotonic() < deadline:
                *_, terminated, truncated, info = env.step(env.action_space.sample())
                if terminated or truncated:
                    return [name for name in info if number_in(info, name) is not None]
        return None

    def _sample(self) -> gymnasium.Env:
        try:
            with exits_as_error():
                sample = self._build()
        except Exception as error:
            options = self._build.keywords
            fix = f"check env_options {options}" if options else "see the cause"
            raise ConfigError(f"env could not be built ({one_line(error)}); {fix}") from error
        if not isinstance(sample, gymnasium.Env):
            if isinstance(sample, gymnasium.vector.VectorEnv):
                sample.close()
            raise ConfigError(
                f"env returned a {type(sample).__name__}, but must return one gymnasium.Env; "
                "jaxrl makes num_envs of them"
            )
        return sample

    def _build_rendering(self) -> gymnasium.Env:
        """A user's function may set the mode itself, and take no argument."""
        if (env := self._build()).render_mode == self.render_mode:
            return env
        env.close()
        with warnings.catch_warnings(action="ignore"):  # that it lacks the mode, which shows later
            return self._build(render_mode=self.render_mode)


class _Pool(Pool):
    def __init__(
        self,
        group: Any,
        spec: Spec,
        seeds: list[int],
        logged: tuple[str, ...],
        scores_wrappers: bool,
    ) -> None:
        super().__init__(group, spec, len(seeds), logged)
        self._seeds, self._scores_wrappers = seeds, scores_wrappers

    def reseed(self, seeds: list[int]) -> None:
        self._seeds = seeds

    def _reset(self) -> tuple[list[np.ndarray], Any]:
        self._scores: Any = np.zeros(len(self._seeds))
        return self.vector.reset(self._seeds), dict.fromkeys(self._logged, self._scores)

    def _step(self, actions: list[np.ndarray]) -> tuple[Any, ...]:
        arrays, signals = self.vector.step(actions, self._restarts, self._logged)
        info = dict(zip(self._logged, signals.T[4:], strict=True))
        self._scores = signals[:, 0 if self._scores_wrappers else 3]
        return arrays, signals[:, 0], signals[:, 1] != 0, signals[:, 2] != 0, info

    def _timestep(
        self, arrays: Any, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> TimeStep:
        timestep = super()._timestep(arrays, reward, terminated, truncated, info)
        return timestep._replace(score=self._scores.astype(np.float32))


def _refuse_statistics(env: gymnasium.Env) -> None:
    for layer in layers(env)[:-1]:
        if not getattr(layer, "update_running_mean", True):
            continue
        for name, x in vars(layer).items():
            if name in _STATISTICS or type(x).__name__ == "RunningMeanStd":
                is_of_rewards = name.startswith(("ret", "rew"))
                setting = "normalize_returns" if is_of_rewards else "normalize_observations"
                raise lost_statistics(type(layer).__name__, setting)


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
        raise ConfigError(f"{unknown('Gymnasium env', name, gymnasium.registry)} {IF_OWN}")
    return partial(gymnasium.make, gymnasium.registry[name])
