"""Single Gymnasium environments, of which jaxrl makes as many as it needs."""

import contextlib
import time
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import gymnasium
import numpy as np

from jaxrl.core.config.options import OPTION, Spans
from jaxrl.core.config.settings import checked
from jaxrl.core.errors import ConfigError, one_line, unknown
from jaxrl.core.readings import Reading
from jaxrl.core.records import TimeStep
from jaxrl.core.spaces import Spec
from jaxrl.envs.gymnasium.group import (
    RESET,
    Group,
    exits_as_error,
    holder_of,
    layers,
    number_in,
    shared_instance,
)
from jaxrl.envs.gymnasium.spaces import spec_of
from jaxrl.envs.gymnasium.subprocesses import SubprocessGroup, pickled
from jaxrl.envs.hosted import HostEnv, Pool
from jaxrl.envs.moving import check_known, numbers_of, refuse_derived, with_attributes

_MOST_ENVS = 2**16  # on one host; each is a Python object, and they step one after another
_SECONDS_TO_PROBE = 5.0


class GymnasiumEnv(HostEnv):
    """`build` makes one, such as `sample`, which then takes `options` as `Group.move` does."""

    _ranges: Spans = {}  # noqa: RUF012

    def __init__(
        self,
        build: partial[Any],
        sample: gymnasium.Env,
        options: dict[str, Any],
        num_workers: int,
        reading: Reading,
    ) -> None:
        self._build, self._options, self._first = build, options, sample.unwrapped
        self._num_workers, self._scores_wrappers = num_workers, reading.score_wrappers
        self._numbers = [name for layer in layers(sample) for name in numbers_of(layer)]
        self._pickled = pickled(build) if num_workers else b""
        self.spec = self._spec_of(sample, reading)
        for name, value in options.items():
            if name not in self._numbers and not name.startswith(RESET):
                raise ConfigError(
                    f"{OPTION}{name} is no argument of env's constructor, and "
                    f"{unknown('attribute', name, self._numbers or ['none'])} (an option of "
                    f"reset is named {RESET}{name})"
                )
            if name in self._numbers:
                checked(OPTION + name, value, float, inf_is_off=True)

    def check_option(self, name: str) -> None:
        def holder(**options: Any) -> gymnasium.Env:
            with contextlib.closing(built(partial(self._build, **options))) as env:
                return holder_of(env, name)

        if not name.startswith(RESET):
            check_known(name, self._numbers)
        if name in self._build.keywords:
            refuse_derived(holder, name, self._build.keywords[name])

    def methods(self, *names: str) -> list[Any]:
        """Those of an environment of their own, which stays open for as long as they are kept."""
        (env := built(self._build)).reset(seed=0)
        return [env.get_wrapper_attr(x) if env.has_wrapper_attr(x) else None for x in names]

    def drawing(self, ranges: Spans) -> Self:
        return with_attributes(self, {"_ranges": ranges})

    def check_count(self, count: int) -> None:
        if count > _MOST_ENVS:
            raise ConfigError(
                f"a host would step {count:,} Gymnasium environments, and the most is "
                f"{_MOST_ENVS:,}; lower num_envs or num_test_envs"
            )
        if count > max(1, self._num_workers):
            with contextlib.closing(built(self._build)) as second:
                if second.unwrapped is self._first:
                    raise shared_instance()

    def open(self, seeds: list[int]) -> Pool:
        group: Any
        if self._num_workers and not self.render_mode:
            group = SubprocessGroup(self._pickled, len(seeds), self._num_workers)
        else:
            group = Group(self._build_rendering if self.render_mode else self._build, len(seeds))
        if self._options or self._ranges:
            group.move(self._options, self._ranges)
        return self._pool_of(group, seeds)

    def info_numbers(self) -> list[str] | None:
        """Some are given only at an episode's end, so this plays one at random."""
        with contextlib.closing(built(self._build)) as env, exits_as_error():
            env.reset(seed=0)
            env.action_space.seed(0)
            deadline = time.monotonic() + _SECONDS_TO_PROBE
            while time.monotonic() < deadline:
                *_, terminated, truncated, info = env.step(env.action_space.sample())
                if terminated or truncated:
                    return [name for name in info if number_in(info, name) is not None]
        return None

    def _spec_of(self, sample: Any, reading: Reading) -> Spec:
        return spec_of(sample.observation_space, sample.action_space, reading.plain_spaces)

    def _pool_of(self, group: Any, seeds: list[int]) -> Pool:
        return GroupPool(group, self.spec, seeds, self.logged, self._scores_wrappers)

    def _build_rendering(self) -> gymnasium.Env:
        """A user's function may set the mode itself, and take no argument."""
        if (env := self._build()).render_mode == self.render_mode:
            return env
        env.close()
        with warnings.catch_warnings(action="ignore"):  # that it lacks the mode, which shows later
            return self._build(render_mode=self.render_mode)


class GroupPool(Pool):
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

    def move(self, options: Mapping[str, Any]) -> None:
        if options:
            self.vector.move({name: float(x) for name, x in options.items()}, {})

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


def built(build: partial[Any]) -> Any:
    try:
        with exits_as_error():
            return build()
    except ConfigError:
        raise
    except Exception as error:
        fix = f"check env_options {build.keywords}" if build.keywords else "see the cause"
        raise ConfigError(f"env could not be built ({one_line(error)}); {fix}") from error
