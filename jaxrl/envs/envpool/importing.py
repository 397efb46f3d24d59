"""Importing envpool, with the Qt runtime that its Procgen games need."""

import ctypes
import functools
import importlib
import importlib.util
from pathlib import Path
from typing import Any

from jaxrl.core.errors import ConfigError, missing_extra, one_line

_QT = ("libQt5Core.so.5", "libQt5Gui.so.5")


def import_envpool() -> Any:
    if importlib.util.find_spec("envpool") is None:
        raise missing_extra("an envpool: env", "envpool")
    return importlib.import_module("envpool")


@functools.cache
def load_procgen() -> None:
    """Load the games. Some releases of envpool bring their own Qt, and the others need Qt 5."""
    games = importlib.import_module("envpool.procgen")
    if "ProcgenEnvSpec" not in vars(games):  # which is how envpool survives without Qt
        _load_qt()
        importlib.reload(games)


def _load_qt() -> None:
    wheel = importlib.util.find_spec("PyQt5")
    folders = (
        [Path(p, "Qt5", "lib") for p in wheel.submodule_search_locations or ()] if wheel else []
    )
    folder = next((path for path in folders if (path / _QT[0]).exists()), None)
    try:
        for name in _QT:
            ctypes.CDLL(str(folder / name) if folder else name, ctypes.RTLD_GLOBAL)
    except OSError as error:
        if folder is None:
            raise ConfigError(
                f"{missing_extra('Procgen', 'procgen')}, or install Qt 5 with "
                "`sudo apt-get install libqt5gui5`"
            ) from error
        raise ConfigError(
            f"Procgen's Qt runtime lacks a system library ({one_line(error)}); install it with "
            "`sudo apt-get install libgl1 libglib2.0-0` or `sudo dnf install mesa-libGL glib2`"
        ) from error
