"""PettingZoo environments, of which jaxrl makes as many as it needs."""

import contextlib
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import numpy as np

from jaxrl.core.agents import JointSpec
from jaxrl.core.config.options import OPTION
from jaxrl.core.errors import ConfigError
from jaxrl.core.readings import Reading
from jaxrl.core.records import TimeStep
from jaxrl.envs.gymnasium.adapter import GroupPool, GymnasiumEnv, built
from jaxrl.envs.gymnasium.group import RESET
from jaxrl.envs.gymnasium.parallel import Joined
from jaxrl.envs.gymnasium.spaces import joint_spec_of
from jaxrl.envs.hosted import Pool


class PettingZooEnv(GymnasiumEnv):
    """`build` makes one. It takes `options` later, as a `GymnasiumEnv` does."""

    spec: JointSpec

    def __init__(
        self,
        build: partial[Any],
        options: Mapping[str, Any],
        num_workers: int,
        reading: Reading,
        shows_state: bool = False,
    ) -> None:
        self._again: Any = partial(type(self), build, options, num_workers, reading)
        joined = partial(Joined, partial(build.func, *build.args), shows_state, **build.keywords)
        with contextlib.closing(built(joined)) as sample:
            super().__init__(joined, sample, dict(options), num_workers, reading)
        self.logged = self.spec.logged

    def with_state(self) -> Self:
        return self._again(True).drawing(self._ranges)

    def check_option(self, name: str) -> None:
        if not name.startswith(RESET):
            raise ConfigError(
                f"{OPTION}{name} cannot move, since a PettingZoo env takes it only when it is "
                f"built; give it one number, or make it an option of reset, named {RESET}{name}"
            )

    def info_numbers(self) -> None:
        return None

    def _spec_of(self, sample: Joined, reading: Reading) -> JointSpec:
        return joint_spec_of(sample.seen, sample.done, sample.state_size)

    def _pool_of(self, group: Any, seeds: list[int]) -> Pool:
        asked = self.logged[len(self.spec.agents) :]
        return _JointPool(group, self.spec, seeds, asked, False)


class _JointPool(GroupPool):
    """Its `info` begins with each agent's return so far."""

    _returns: Any = 0.0

    def _timestep(self, *signals: Any) -> TimeStep:
        now = super()._timestep(*signals)
        paid = now.observation["signals"][..., 0]
        self._returns = np.where(now.first[:, None], 0, self._returns + np.float64(paid))
        columns = [self._returns] if now.info is None else [self._returns, now.info]
        return now._replace(info=np.concatenate(columns, 1, dtype=np.float32))
