"""The ways in which an environment can be read otherwise than by default."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from jaxrl.core.errors import ConfigError

_OPTIONS = ("score_wrappers", "allow_running_statistics", "raw_action_mask")


class Reading(NamedTuple):
    """`env_reading` names those that are on. The first three are also entries of `env_options`.

    - `score_wrappers`: Report the outermost wrapper's reward, and not the task's.
    - `allow_running_statistics`: Take a wrapper whose statistics no policy keeps.
    - `raw_action_mask`: A mask that does not fit the actions is only an observation.
    - `no_privileged`: envpool's robots show the actor everything.
    - `warp_on_gpu`: Playground uses Warp on a GPU.
    - `unscaled_heads`: A user's Gaussian is not stretched over the action's bounds.
    - `plain_spaces`: Choices are numbers, bytes are pixels, and actions are unscaled.
    - `fresh_wrappers`: gymnax's wrappers are reset with every episode.
    - `no_horizons`: gymnax's finite horizons are time limits.
    - `no_fire`: Atari gets no FIRE after a lost life.
    """

    score_wrappers: bool = False
    allow_running_statistics: bool = False
    raw_action_mask: bool = False
    no_privileged: bool = False
    warp_on_gpu: bool = False
    unscaled_heads: bool = False
    plain_spaces: bool = False
    fresh_wrappers: bool = False
    no_horizons: bool = False
    no_fire: bool = False

    @classmethod
    def of(cls, names: Iterable[str], options: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """The reading, and the options that are the environment's own."""
        ours = {name: x for name, x in options.items() if name in _OPTIONS}
        for name in (name for name, x in ours.items() if not isinstance(x, bool)):
            raise ConfigError(f"env_options.{name} is {ours[name]!r}, but must be true or false")
        theirs = {name: x for name, x in options.items() if name not in ours}
        return cls(**dict.fromkeys(names, True) | ours), theirs
