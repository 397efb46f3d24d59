"""The names that a config may use for an algorithm, a network or a suite of environments.

A name is only ever looked up. Nothing that a file says makes jaxrl import a user's code.
"""

import sys
import warnings
from collections.abc import Iterator
from typing import Any

from jaxrl.core.errors import ConfigError, unknown

IF_OWN = "(if it is your own, import its file first, or give --import FILE)"


class Registry:
    """A user's entry may have one of the `newer` built-in names, as it could before, and wins."""

    def __init__(self, kind: str, *reserved: str, newer: tuple[str, ...] = ()) -> None:
        self.kind, self.reserved, self.built_in = kind, reserved, reserved + newer
        self.added: dict[str, Any] = {}
        self._sources: dict[str, tuple[str, object]] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self.built_in, *self.added]))

    def check(self, name: Any) -> None:
        if name not in self:
            raise ConfigError(f"{unknown(self.kind, name, self)} {IF_OWN}")

    def add(self, name: Any, entry: Any, *, may_replace: bool = False) -> None:
        """Register `entry` for the module that called our caller.

        A notebook's cell, or a module that is reloaded, replaces what it registered before.
        """
        caller = sys._getframe(2).f_globals
        module = caller.get("__name__", "")
        loader = "__file__" in caller and caller.get("__loader__")  # new each time that a file runs
        if not (isinstance(name, str) and name.isidentifier()):
            raise ConfigError(f"{self.kind} name {name!r} must be one word, such as 'mine'")
        if name in self.reserved:
            raise ConfigError(f"{self.kind} {name!r} is built in; give yours another name")
        owner, old_loader = self._sources.get(name, (module, None))
        if owner != module or (loader and loader is old_loader):
            message = f"{self.kind} {name!r} is taken by {owner}, and again by {module}; rename one"
            if not may_replace:
                raise ConfigError(message)
            warnings.warn(message, stacklevel=3)
        self.added[name], self._sources[name] = entry, (module, loader)


ALGORITHMS = Registry(
    "algorithm", "a2c", "ppo", "impala", "amigo", "reinforce", newer=("pqn", "dqn", "sac", "td3")
)
NETWORKS = Registry(
    "network",
    "mlp",
    "minatar_cnn",
    "nature_cnn",
    "impala_cnn",
    "maze_cnn",
    "attention",
    newer=("nature_convolutions",),
)
# Each has a module in `jaxrl.suites` and an extra of its name, and adapts the library beside it.
LIBRARIES = {
    "playground": "mujoco_playground",
    "brax": "brax",
    "craftax": "craftax",
    "jumanji": "jumanji",
}
SUITES = Registry("env prefix", "envpool", "gymnasium", "minigrid", "grid", newer=(*LIBRARIES,))
