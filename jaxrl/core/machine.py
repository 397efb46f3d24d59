"""What this process may use of its machine, which a scheduler or a container can limit."""

import contextlib
import os
from pathlib import Path

import platformdirs
import psutil

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cache_folder() -> Path | None:
    """The user's own folder for machine code, if there is one that can be written."""
    try:
        folder = platformdirs.user_cache_path("jaxrl")
        folder.expanduser().mkdir(0o700, parents=True, exist_ok=True)  # It raises with no home.
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None


def usable_memory() -> int:
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    if hasattr(psutil, "RLIMIT_AS"):  # as `ulimit -v` and `ulimit -d` set them
        caps = (psutil.Process().rlimit(x)[0] for x in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA))
        limits += [cap for cap in caps if cap != psutil.RLIM_INFINITY]
    return min(limits)
