"""Farama's own MiniGrid, seen as our mazes are, as the `HostEnv` of a `minigrid:` name."""

import importlib
import importlib.util
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from jaxrl.core.errors import missing_extra
from jaxrl.core.readings import Reading
from jaxrl.envs.gymnasium.adapter import GymnasiumEnv, built


def make_minigrid_env(name: str, options: Mapping[str, Any], num_workers: int) -> GymnasiumEnv:
    from jaxrl.envs.grid import (
        cells,
        world,  # Subprocesses import this module, and need no JAX.
    )

    max_steps, seed = world.maze_options(name, options)
    if importlib.util.find_spec("minigrid") is None:
        raise missing_extra("a minigrid: env", "minigrid")
    build = partial(WholeMaze, name, max_steps, seed)
    with built(build) as sample:
        env = GymnasiumEnv(build, sample, {}, num_workers, Reading())
    env.spec = cells.maze_spec(*env.spec.observation["grid"].shape[:2])
    env.time_limit = max_steps
    return env


class WholeMaze(gymnasium.ObservationWrapper):
    def __init__(self, name: str, max_steps: int, seed: int | None) -> None:
        wrappers = importlib.import_module("minigrid.wrappers")
        with warnings.catch_warnings(action="ignore"):  # that some have a v1
            maze = gymnasium.make(f"MiniGrid-{name}-v0", max_steps=max_steps)
        super().__init__(wrappers.FullyObsWrapper(maze))
        self._seed = seed
        self.observation_space = gymnasium.spaces.Dict(
            grid=self.env.observation_space["image"],  # type: ignore[index]
            carried=gymnasium.spaces.Box(0, 255, (2,), np.uint8),
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return super().reset(seed=seed if self._seed is None else self._seed, options=options)

    def observation(self, observation: Any) -> Any:
        carried = self.get_wrapper_attr("carrying")
        codes = carried.encode()[:2] if carried else (1, 0)  # an empty cell's
        return {"grid": observation["image"], "carried": np.array(codes, np.uint8)}
