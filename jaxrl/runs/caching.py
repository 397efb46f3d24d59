"""JAX's persistent compilation cache, so that a resumed run need not compile again."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

_MOST_BYTES = 2**31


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
        yield
    finally:
        _apply({name: before[name] for name in ours})


def _folder() -> Path | None:
    # Each host would have a cache of its own. A GPU host that misses it waits for ever for the
    # share of XLA's autotuning that is left to those that hit it.
    if not jax.config.values["jax_enable_compilation_cache"] or jax.process_count() > 1:
        return None
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxrl"
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None


def _apply(options: dict[str, object]) -> None:
    for name, value in options.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
