"""Not compiling twice: in this process by keeping functions, and in the next by JAX's cache."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.tracing import free_floats, is_built_in, program_of
from jaxrl.core.errors import ConfigError
from jaxrl.core.machine import cache_folder
from jaxrl.core.registry import NETWORKS, SUITES
from jaxrl.envs.making import is_on_host
from jaxrl.ops.kernels.forms import forced

_MOST_BYTES, _MOST_KEPT = 2**31, 8

_kept: dict[Any, Any] = {}  # with the latest last


def remembered(config: RunConfig, axis_name: str | None, build: Callable[[], Any]) -> Any:
    """What `build` gave for a config with the same program, so that a cell can run again at once.

    A user's code may have changed since then, so only a config that is all built in is remembered.
    """
    prefixes = {name.partition(":")[0] for name in (config.env, config.test_env)}
    has_own_env = prefixes & {"gymnasium", "pettingzoo", *SUITES.added}
    has_own_network = getattr(config, "network", "") in NETWORKS.added
    if has_own_env or has_own_network or not is_built_in(config) or vars(config).get("dataset"):
        return build()
    try:
        settings = program_of(config, () if is_on_host(config.env) else free_floats(config))
    except ConfigError:  # An option is an object.
        return build()
    key = (type(config), settings, axis_name, forced.value, jax.config.values["jax_enable_x64"])
    _kept[key] = found = _kept.pop(key, None) or build()
    if len(_kept) > _MOST_KEPT:
        del _kept[next(iter(_kept))]
    return found


@contextlib.contextmanager
def compilation_cached() -> Iterator[None]:
    """Use the user's cache folder, unless they have set up JAX's cache themselves.

    It holds machine code, so it is never in a run folder, which may come from anyone.
    """
    before = dict(jax.config.values)
    folder = None if before["jax_compilation_cache_dir"] else _folder()
    if folder is None:
        yield
        return
    ours = {"jax_compilation_cache_dir": str(folder), "jax_compilation_cache_max_size": _MOST_BYTES}
    _apply(ours)
    try:
        with _repairing(folder):
            yield
    finally:
        _apply({name: before[name] for name in ours})


@contextlib.contextmanager
def _repairing(folder: Path) -> Iterator[None]:
    """JAX never writes over an entry that it cannot read, and tells of one only by a warning."""
    show = warnings.showwarning
    pattern = r"Error \w+ persistent compilation cache entry for '(.*?)'"

    def repair(message: Any, *arguments: Any) -> None:
        if not (found := re.match(pattern, str(message))):
            return show(message, *arguments)
        with contextlib.suppress(OSError):
            for entry in folder.glob("*-cache"):
                is_timed = entry.with_name(f"{entry.name.removesuffix('cache')}atime").exists()
                if entry.name.startswith(found[1]) or not is_timed:
                    entry.unlink()

    with warnings.catch_warnings():  # which puts both back
        warnings.filterwarnings("always", pattern)
        warnings.showwarning = repair  # type: ignore[assignment]
        yield


def _folder() -> Path | None:
    # Each host would have a cache of its own. A GPU host that misses it waits for ever for the
    # share of XLA's autotuning that is left to those that hit it.
    if not jax.config.values["jax_enable_compilation_cache"] or jax.process_count() > 1:
        return None
    return cache_folder()


def _apply(options: dict[str, object]) -> None:
    for name, value in options.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
