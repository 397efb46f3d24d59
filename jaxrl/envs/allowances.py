"""The entries of `env_options` that every environment takes, and that jaxrl itself reads."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from jaxrl.core.errors import ConfigError
from jaxrl.core.settings import checked


class Allowances(NamedTuple):
    score_wrappers: bool = False  # Report the outermost wrapper's reward, and not the task's.
    allow_running_statistics: bool = False  # Take a wrapper whose statistics no policy keeps.
    raw_action_mask: bool = False  # A mask that does not fit the actions is only an observation.

    @classmethod
    def split(cls, options: Mapping[str, Any], version: int) -> tuple[Self, dict[str, Any]]:
        """These, and the options that are the environment's own. `version` is `env_version`."""
        ours = [checked(f"env_options.{x}", options.get(x, version < 3), bool) for x in cls._fields]
        return cls(*ours), {name: x for name, x in options.items() if name not in cls._fields}


def lost_statistics(owner: str, setting: str) -> ConfigError:
    return ConfigError(
        f"env's {owner} keeps running statistics, which would start afresh in evaluation and be "
        f"missing from an export; take that wrapper off, and set {setting} = true"
    )
