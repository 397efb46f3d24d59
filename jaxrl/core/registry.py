"""The names that a config may use for an algorithm, a network or a suite of environments.

A name is only ever looked up. Nothing that a file says makes jaxrl import a user's code.
"""

import sys
from collections.abc import Iterator
from typing import Any

from jaxrl.core.errors import ConfigError, unknown

IF_OWN = "(if it is your own, import its file first, or give --import FILE)"


class Registry:
    def __init__(self, kind: str, *built_in: str) -> None:
        self.kind, self.built_in = kind, built_in
        self.added: dict[str, Any] = {}
        self._sources: dict[str, tuple[str, object]] = {}

    def __iter__(self) -> Iterator[str]:
        return iter([*self.built_in, *self.added])

    def check(self, name: Any) -> None:
        if name not in self:
            raise ConfigError(f"{unknown(self.kind, name, self)} {IF_OWN}")

    def add(self, name: Any, entry: Any) -> None:
        """Register `entry` for the module that called our caller.

        A notebook's cell, or a module that is reloaded, replaces what it registered before.
        """
        # Only the stack says who registers. The entry may be a partial, or a library's function.
        caller = sys._getframe(2).f_globals
        module = caller.get("__name__", "")
        loader = "__file__" in caller and caller.get("__loader__")  # new each time that a file runs
        if not (isinstance(name, str) and name.isidentifier()):
            raise ConfigError(f"{self.kind} name {name!r} must be one word, such as 'mine'")
        if name in self.built_in:
            raise ConfigError(f"{self.kind} {name!r} is built in; name yours 'own_{name}'")
        owner, old_loader = self._sources.get(name, (module, None))
        if owner != module or (loader and loader is old_loader):
            raise ConfigError(
                f"{self.kind} {name!r} is taken by {owner}, and again by {module}; rename one"
            )
        self.added[name], self._sources[name] = entry, (module, loader)


ALGORITHMS = Registry(
    "algorithm",
    *("a2c", "ppo", "impala", "amigo", "reinforce", "pqn", "dqn", "sac", "td3", "crossq"),
    *("bc", "iql", "td3_bc"),
)
NETWORKS = Registry(
    "network",
    *("mlp", "minatar_cnn", "nature_cnn", "nature_convolutions"),
    *("impala_cnn", "maze_cnn", "maze_mlp", "attention"),
)
# Each has a module in `jaxrl.suites` and an extra of its name, and adapts the library beside it.
LIBRARIES = {
    "playground": "mujoco_playground",
    "brax": "brax",
    "craftax": "craftax",
    "jumanji": "jumanji",
    "jaxmarl": "jaxmarl",
}
SUITES = Registry(
    "env prefix", "envpool", "gymnasium", "minigrid", "grid", "pettingzoo", *LIBRARIES
)
