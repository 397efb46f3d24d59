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

TARGETS = ("jaxrl_forward", "jaxrl_backward")

_HERE = Path(__file__).parent
_FLAGS = ("-std=c++17", "-O3", "-ffp-contract=fast", "-fPIC")


@functools.cache
def is_available() -> bool:
    """Whether XLA can call `TARGETS`. The first call may compile them, or warn that it cannot."""
    try:
        library = _library()
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        lines = getattr(error, "stderr", "").splitlines()
        cause = next((x for x in lines if "error" in x), one_line(error))
        warnings.warn(
            f"some layers take XLA's slower form, because the native one could not be built "
            f"({cause}); install g++ or clang++, and name it in CXX if it is not `c++`",
            stacklevel=2,
        )
        return False
    for name in TARGETS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)))
    return True


def _library() -> ctypes.CDLL:
    """A build's name is what went into it, and then a hash of what came out.

    It appears by a rename, so jobs that start together each see a whole one or none.
    """
    native = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
    compiler, *own_flags = shlex.split(os.environ.get("CXX", "").strip() or "c++")
    command = [compiler, *_FLAGS, native, *own_flags]
    # These macros name the compiler and the processor's features. Machines may share a home.
    macros = sorted(_run(*command, "-dM", "-E", "-x", "c++", os.devnull).splitlines())
    sources = [x.read_bytes() for x in sorted(_HERE.iterdir()) if x.suffix in (".h", ".cc")]
    recipe = _hash(repr((command, macros, sources, jaxlib.__version__)).encode())

    cache = cache_folder()
    for build in cache.glob(f"{recipe}-*.so") if cache else ():
        with contextlib.suppress(OSError):  # Loading a damaged library could kill the process.
            if build.stem == f"{recipe}-{_hash(build.read_bytes())}":
                return ctypes.CDLL(str(build))
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        build = Path(folder, "new.so")
        _run(*command, "-shared", f"-I{jax.ffi.include_dir()}", _HERE / "calls.cc", "-o", build)
        name = f"{recipe}-{_hash(build.read_bytes())}.so"
        return ctypes.CDLL(str(build.replace((cache or Path(folder)) / name)))


def _run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, errors="replace").stdout


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
