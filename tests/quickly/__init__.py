"""The tests' time is mostly compiling, and a quarter of that is for JAX's random numbers.

On a CPU, JAX writes each draw as a loop. `draw_natively` makes it one call with the same bits.
Exports, and processes that start as a user's would, keep JAX's own form.
"""

import ctypes
import os
import subprocess
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
from jax._src.interpreters import mlir
from jax.extend.random import threefry2x32_p

_SOURCE = Path(__file__).with_name("threefry.cc")


def draw_natively():
    recipe = zlib.crc32(_SOURCE.read_bytes() + jax.__version__.encode())
    built = _SOURCE.parent / "__pycache__" / f"threefry-{recipe:x}.so"
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        flags = ["-O2", "-std=c++17", "-shared", "-fPIC", "-w", f"-I{jax.ffi.include_dir()}"]
        subprocess.run(["c++", *flags, _SOURCE, "-o", new := f"{built}.{os.getpid()}"], check=True)
        os.replace(new, built)
    jax.ffi.register_ffi_target("threefry", jax.ffi.pycapsule(ctypes.CDLL(built).threefry))
    looped = mlir._platform_specific_lowerings["cpu"][threefry2x32_p].rule

    def lower(context, *words):
        is_export = context.module_context.lowering_parameters.for_export
        return (looped if is_export else mlir.lower_fun(_call))(context, *words)

    mlir.register_lowering(threefry2x32_p, lower, platform="cpu")


def _call(*words):
    like = jax.ShapeDtypeStruct(jnp.broadcast_shapes(*(x.shape for x in words)), jnp.uint32)
    whole = (x if x.size == 1 else jnp.broadcast_to(x, like.shape) for x in words)
    return jax.ffi.ffi_call("threefry", (like, like))(*whole)
