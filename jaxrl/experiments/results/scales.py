"""The scores that count as 0 and 1 in each environment, so that several can be averaged."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from jaxrl.core.config.files import parse_toml
from jaxrl.core.config.settings import checked
from jaxrl.core.errors import ConfigError
from jaxrl.runs.store.paths import as_folder

Ranges = dict[str, tuple[float, float]]

# The least and greatest returns in easy and then in hard mode, as in OpenAI's train-procgen.
_PROCGEN = {
    "Bigfish": (1, 40, 0, 40),
    "Bossfight": (0.5, 13, 0.5, 13),
    "Caveflyer": (3.5, 12, 2, 13.4),
    "Chaser": (0.5, 13, 0.5, 14.2),
    "Climber": (2, 12.6, 1, 12.6),
    "Coinrun": (5, 10, 5, 10),
    "Dodgeball": (1.5, 19, 1.5, 19),
    "Fruitbot": (-1.5, 32.4, -0.5, 27.2),
    "Heist": (3.5, 10, 2, 10),
    "Jumper": (1, 10, 1, 10),
    "Leaper": (1.5, 10, 1.5, 10),
    "Maze": (5, 10, 4, 10),
    "Miner": (1.5, 13, 1.5, 20),
    "Ninja": (3.5, 10, 2, 10),
    "Plunder": (4.5, 30, 3, 30),
    "Starpilot": (2.5, 64, 1.5, 35),
}


def given_ranges(normalize: Any, envs: Iterable[str]) -> Ranges:
    """From a dict of pairs by environment, a TOML file of one, or "none" for raw scores."""
    if isinstance(normalize, str) and normalize.lower() == "none":
        return dict.fromkeys(envs, (0.0, 1.0))
    if isinstance(normalize, str | os.PathLike):
        if not (path := as_folder(normalize, "normalize")).is_file():
            raise ConfigError(f"normalize is {str(normalize)!r}, which is no file; check the path")
        normalize = parse_toml(path.read_bytes(), path)
    given, ranges = checked("normalize", normalize, Mapping), {}
    for env in envs:
        spellings = (env.lower(), env.rpartition(":")[2].lower())
        found = [x for name, x in given.items() if name.strip().lower() in spellings]
        if len(found) != 1:
            raise ConfigError(
                f"normalize has {len(found)} entries for {env!r}; give it one, with the two scores "
                "that count as 0 and 1"
            )
        ranges[env] = checked(f"normalize for {env}", found[0], tuple, items=(float, float))
        if ranges[env][0] >= ranges[env][1]:
            raise ConfigError(f"normalize for {env} is {found[0]}; put the lesser score first")
    return ranges


def published_ranges(envs: Iterable[str], metric: str) -> Ranges | None:
    ranges: Any = {env: _procgen_range(env) for env in envs}
    return ranges if metric.endswith("episode_return") and all(ranges.values()) else None


def _procgen_range(env: str) -> tuple[float, float] | None:
    match = re.fullmatch(r"envpool:(\w+)(Easy|Hard)-v0", env)
    if not match or match[1] not in _PROCGEN:
        return None
    return _PROCGEN[match[1]][:2] if match[2] == "Easy" else _PROCGEN[match[1]][2:]
