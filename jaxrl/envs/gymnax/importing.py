"""Importing gymnax, without the plotting libraries that only its `render` methods use."""

import importlib
import sys
import types
from typing import Any

# With pandas and scipy.stats, they are most of gymnax's import time and a fifth of a run's memory.
_PUT_OFF = ("seaborn", "matplotlib", "matplotlib.pyplot", "matplotlib.colors")


class _Later(types.ModuleType):
    """Imports the real module when it is first used."""

    def __getattr__(self, name: str) -> Any:
        if isinstance(part := sys.modules.get(f"{self.__name__}.{name}"), _Later):
            return part
        if name.startswith("__"):
            raise AttributeError(name)
        _withdraw()
        return getattr(importlib.import_module(self.__name__), name)


def import_gymnax() -> Any:
    is_needed = not {"gymnax", *_PUT_OFF} & sys.modules.keys()
    sys.modules.update({name: _Later(name) for name in _PUT_OFF if is_needed})
    try:
        return importlib.import_module("gymnax")
    finally:
        _withdraw()


def _withdraw() -> None:
    for name in _PUT_OFF:
        if isinstance(sys.modules.get(name), _Later):
            del sys.modules[name]
