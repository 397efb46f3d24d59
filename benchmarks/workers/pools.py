"""envpool for the peers, with the options of jaxrl's config."""

import ctypes
import importlib.util
from pathlib import Path
from typing import Any


def make_pool(settings: dict[str, Any], seed: int) -> Any:
    if settings["network"] == "impala_cnn":  # Procgen draws with Qt.
        (package,) = importlib.util.find_spec("PyQt5").submodule_search_locations
        for name in ("libQt5Core.so.5", "libQt5Gui.so.5"):
            ctypes.CDLL(str(Path(package, "Qt5/lib", name)), ctypes.RTLD_GLOBAL)
    import envpool

    name, count = settings["env"].removeprefix("envpool:"), settings["num_envs"]
    return envpool.make(name, "gymnasium", num_envs=count, seed=seed, **settings["env_options"])
