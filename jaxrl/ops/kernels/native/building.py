"""Compiling the C++ for this processor, and keeping the result in the user's cache folder."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
import warnings
from pathlib import Path

import jax
import jaxlib

from jaxrl.core.errors import one_line
from jaxrl.core.machine import cache_folder

# What XLA may call in each library, which is built from the `.cc` file of that name.
CALLS = {
    "convolution": ("forward", "backward"),
    "dense": ("forward", "backward", "orthogonal", "descend"),
}

_HERE = Path(__file__).parent
_FLAGS = ("-std=c++17", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fPIC")
# For a compiler that is newer than the C++ library of the system, or of conda.
_OWN_RUNTIME = ("-static-libstdc++", "-static-libgcc", "-Wl,--exclude-libs,ALL")


class _LoadError(OSError):
    """The C++ was compiled, and this process cannot load the result."""


def target(library: str, call: str) -> str:
    return f"jaxrl_{library}_{call}"


@functools.cache
def is_available(name: str) -> bool:
    """Whether XLA can make its `CALLS`. The first call may build them, or warn that it cannot."""
    try:
        library = _library(name)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        lines = getattr(error, "stderr", "").splitlines()
        cause = next((x for x in lines if "error" in x), one_line(error))
        advice = f"built ({cause}); install g++ or clang++, and name it in CXX if it is not `c++`"
        if isinstance(error, _LoadError):
            advice = (
                f"loaded ({error}); name in CXX a compiler that is no newer than the system's C++ "
                "library, or set XDG_CACHE_HOME to a folder from which programs may run"
            )
        _warn(f"some layers take XLA's slower form, because the native one could not be {advice}")
        return False
    for symbol in (target(name, call) for call in CALLS[name]):
        jax.ffi.register_ffi_target(symbol, jax.ffi.pycapsule(getattr(library, symbol)))
    return True


@functools.cache  # so that two libraries with one cause give one line
def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)


def _library(name: str) -> ctypes.CDLL:
    native = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
    compiler, *own_flags = shlex.split(os.environ.get("CXX", "").strip() or "c++")
    command = [compiler, *_FLAGS, native, *own_flags]
    # These macros name the compiler and the processor's features. Machines may share a home.
    macros = sorted(_run(*command, "-dM", "-E", "-x", "c++", os.devnull).splitlines())
    try:
        return _built(name, command, macros)
    except _LoadError:
        if not Path(_run(*command, "-print-file-name=libstdc++.a").strip()).is_absolute():
            raise
        return _built(name, [*command, *_OWN_RUNTIME], macros)


def _built(name: str, command: list[str], macros: list[str]) -> ctypes.CDLL:
    """A build's name is what went into it, and then a hash of what came out.

    It appears by a rename, so jobs that start together each see a whole one or none. One that does
    not load is kept too, since building it again would give the same.
    """
    sources = [x.read_bytes() for x in sorted(_HERE.iterdir()) if x.suffix in (".h", ".cc")]
    recipe = _hash(repr((name, command, macros, sources, jaxlib.__version__)).encode())

    cache = cache_folder()
    for build in cache.glob(f"{recipe}-*.so") if cache else ():
        if _is_whole(build):
            return _loaded(build)
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        build, source = Path(folder, "new.so"), _HERE / f"{name}.cc"
        _run(*command, "-shared", f"-I{jax.ffi.include_dir()}", source, "-o", build)
        whole = (cache or Path(folder)) / f"{recipe}-{_hash(build.read_bytes())}.so"
        return _loaded(build.replace(whole))


def _is_whole(build: Path) -> bool:
    """Loading a damaged library could kill the process."""
    with contextlib.suppress(OSError):
        return build.stem.endswith(f"-{_hash(build.read_bytes())}")
    return False


def _loaded(build: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(build))
    except OSError as error:
        raise _LoadError(str(error)) from error


def _run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, errors="replace").stdout


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
