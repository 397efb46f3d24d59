"""Adapters that bring environments to one step convention. Internal.

Each library is imported when it is first needed, because each takes seconds.
"""

import functools
import sys
from collections.abc import Mapping
from typing import Any

from jaxrl.core.errors import ConfigError, unknown
from jaxrl.core.records import CompiledEnv, HostEnv
from jaxrl.envs.gymnax_import import import_gymnax

_HOST_PREFIXES = ("envpool:", "gymnasium:", "minigrid:")


def is_on_host(name: str) -> bool:
    return name.startswith(_HOST_PREFIXES)


def make_env(env: Any, options: Mapping[str, Any], num_workers: int = 0, version: int = 2) -> Any:
    """Adapt a name or a user's environment, to a `CompiledEnv` or a `HostEnv`.

    A gymnax, grid or envpool name with the same plain options gives the same object, so that JAX
    reuses its programs.
    """
    if isinstance(env, HostEnv):
        return env
    if isinstance(env, str) and env.startswith("minigrid:"):
        from jaxrl.envs.grid.farama import make_minigrid_env

        return make_minigrid_env(env.removeprefix("minigrid:"), options, num_workers, version)
    if _is_for_gymnasium(env):
        from jaxrl.envs.gymnasium_adapter import GymnasiumEnv

        source = env.removeprefix("gymnasium:") if isinstance(env, str) else env
        return GymnasiumEnv(source, options, num_workers, version)
    if num_workers:
        raise ConfigError(
            "num_env_workers starts subprocesses for Gymnasium environments only; leave it out "
            "(envpool has its own threads, set by env_options.num_threads)"
        )
    items: Any = tuple((name, type(value), value) for name, value in options.items())
    is_plain = all(isinstance(x, str | int | float) for x in (env, *options.values()))
    return (_make_cached if is_plain else _make)(env, items, version)


def _is_for_gymnasium(env: Any) -> bool:
    if isinstance(env, str):
        return env.startswith("gymnasium:")
    gymnasium = sys.modules.get("gymnasium")
    if gymnasium and isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
        return True
    return callable(env) and not hasattr(env, "default_params")


def _make(env: Any, items: Any, version: int) -> CompiledEnv | HostEnv:
    options = {name: value for name, _, value in items}
    if isinstance(env, str) and ":" in env:
        library, _, name = env.partition(":")
        if library == "grid":
            from jaxrl.envs.grid.world import GridWorld

            return GridWorld(name, options)
        if library != "envpool":
            raise unknown("env prefix", f"{library}:", [*_HOST_PREFIXES, "grid:"])
        from jaxrl.envs.envpool_adapter import EnvpoolEnv

        return EnvpoolEnv(name, options, version)
    import_gymnax()
    from jaxrl.envs.gymnax_options import make_gymnax_env

    return make_gymnax_env(env, options, version)


_make_cached = functools.lru_cache(maxsize=32)(_make)
