"""`export`, and its zip file of `jax.export` programs, which need only JAX to run."""

import importlib.util
import io
import json
import os
import zipfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxrl.core import __version__
from jaxrl.core.config.settings import checked
from jaxrl.core.errors import ConfigError, missing_extra
from jaxrl.core.spaces import named
from jaxrl.networks.building import check_params
from jaxrl.networks.joint import JointPolicy
from jaxrl.networks.policy import Policy
from jaxrl.ops.kernels.forms import forced
from jaxrl.runs.store.arrays import flatten
from jaxrl.runs.store.paths import as_file, write_whole
from jaxrl.runs.store.spaces import spec_to_json

FORMAT_VERSION = 1
_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def export(policy: Policy, path: str | os.PathLike[str], *, greedy: bool = False) -> list[Path]:
    """Write `policy`, with its normaliser, as a `.onnx` or `.zip` file. See `docs/export.md`.

    If its agents have several policies, each has a file with its name before the suffix. It returns
    the files.
    """
    check_params(policy)
    greedy, file = checked("greedy", greedy, bool), as_file(path, "path")
    each: dict[Path, tuple[Policy, dict[str, Any]]] = {file: (policy, {})}
    if isinstance(policy, JointPolicy):
        each = {
            file.with_stem(f"{file.stem}.{name}") if policy.teams[1:] else file: (
                x,
                {"agents": policy.agents[name]},
            )
            for name, x in policy.policies.items()
        }
    write, is_export = _zip_bytes, _is_export
    if file.suffix.lower() == ".onnx":
        if importlib.util.find_spec("onnx") is None:
            raise missing_extra("an ONNX file", "onnx")
        from jaxrl.runs.exports import onnx_file

        write, is_export = onnx_file.onnx_bytes, onnx_file.is_export
    elif file.suffix.lower() not in ("", ".zip"):
        raise ConfigError(
            f"path is {str(file)!r}, but jaxrl writes no {file.suffix} format; name it "
            f"{file.stem}.onnx, or {file.stem}.zip for JAX's programs"
        )
    for file in (x for x in each if x.exists() and not is_export(x.read_bytes())):
        raise ConfigError(f"path {file} is some other file; choose a new name")
    for file, (one, about) in each.items():
        about |= {"format_version": FORMAT_VERSION, "greedy": greedy}
        about |= spec_to_json(one.spec.public) | {"takes_reward": one.network.takes_feedback}
        about |= {"jaxrl_version": __version__, "jax_version": jax.__version__}
        write_whole(file, write(one, greedy, about))
    return list(each)


def _zip_bytes(policy: Policy, greedy: bool, about: dict[str, Any]) -> bytes:
    spec = policy.spec.public
    leaves, structure = jax.tree.flatten(policy.initial_carry())

    def act(observation: PyTree, carry: tuple[Array, ...], key: Array, reward: Any = 0.0) -> PyTree:
        key = jax.random.wrap_key_data(key, impl="threefry2x32")
        action, memory = policy.act(
            observation, jax.tree.unflatten(structure, carry), key, greedy=greedy, reward=reward
        )
        return named(action), tuple(jax.tree.leaves(memory))

    one = jax.eval_shape(
        lambda: (named(spec.blank_observation()), tuple(leaves), jnp.zeros(2, jnp.uint32))
    )
    if policy.network.takes_feedback:
        one += (jax.ShapeDtypeStruct((), jnp.float32),)
    batch = jax.export.symbolic_shape("batch")
    many = jax.tree.map(lambda x: jax.ShapeDtypeStruct((*batch, *x.shape), x.dtype), one)
    programs: dict[str, Any] = {
        "initial_carry": (lambda: tuple(leaves), ()),
        "act": (act, one),
        "act_batch": (jax.vmap(act), many),
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("policy.json", json.dumps(about, indent=2))
        for name, (function, arguments) in programs.items():
            with forced("plain"):  # It runs on any device, and a CPU's forms suit no other.
                archive.writestr(name, _serialized(function, arguments))
        # JAX promises to load a program for six months only.
        with archive.open("weights.npz", "w") as weights:
            np.savez(weights, allow_pickle=False, **flatten(policy.params, "params"))
    return buffer.getvalue()


def _is_export(data: bytes) -> bool:
    try:
        return "policy.json" in zipfile.ZipFile(io.BytesIO(data)).namelist()
    except zipfile.BadZipFile:
        return False


def _serialized(function: Any, arguments: Any) -> bytearray:
    # Tracebacks would put this machine's paths in the file.
    before = jax.config.values["jax_traceback_in_locations_limit"]
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        return jax.export.export(jax.jit(function), platforms=_PLATFORMS)(*arguments).serialize()
    finally:
        jax.config.update("jax_traceback_in_locations_limit", before)
