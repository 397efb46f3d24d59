"""The hardware that a run can be checked for, and a mesh of it that needs none to be here."""

import math
import os
from typing import Any, NamedTuple

import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractMesh, AxisType, Mesh

from jaxrl.core.errors import ConfigError
from jaxrl.training.runners.devices import AXIS

_H100_BYTES = 84_978_434_048
_GPU_SHARE = 0.75  # of its memory, which JAX takes by default
_GPUS_PER_HOST = 8

_H100 = f"""
gpu_device_info {{
  cuda_compute_capability {{ major: 9 }}
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: {_H100_BYTES}  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}}
platform_name: "CUDA"
"""

# Without these, libtpu asks a cloud's metadata address about this machine.
_OFFLINE_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
}

_FLAT_SLICES = ("2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CUBIC_SLICES = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8", "8x8x16")
# A chip's GiB, its slices, and how many it adds to a slice's name, which for some counts cores.
_TPUS = {
    "v4": (32, _CUBIC_SLICES, 2),
    "v5e": (16, _FLAT_SLICES, 1),
    "v5p": (95, _CUBIC_SLICES, 2),
    "v6e": (32, _FLAT_SLICES, 1),
}


class Target(NamedTuple):
    name: str
    platform: str
    num_devices: int
    memory: int  # that a program may use on each
    topology: str

    def mesh(self, count: int, *, for_compiling: bool) -> Any:
        if not for_compiling:
            return AbstractMesh((count,), (AXIS,), (AxisType.Auto,))
        if self.platform == "tpu":
            os.environ.update(_OFFLINE_TPU)
            found = topologies.get_topology_desc(self.topology, "tpu")
        else:
            options = {"topology": self.topology, "target_config": _H100}
            found = topologies.get_topology_desc(platform="cuda", **options)
        return Mesh(np.array(found.devices[:count]), (AXIS,))


def _targets() -> dict[str, Target]:
    targets = []
    for count in (2**n for n in range(9)):
        name, per_host = f"h100-{count}" if count > 1 else "h100", min(count, _GPUS_PER_HOST)
        topology = f"1x{count // per_host}x{per_host}"
        targets.append(Target(name, "cuda", count, int(_GPU_SHARE * _H100_BYTES), topology))
    for chip, (gib, slices, per_chip) in _TPUS.items():
        sizes = {math.prod(map(int, shape.split("x"))): shape for shape in slices}
        for count, shape in ({1: slices[0]} if per_chip == 1 else {}).items() | sizes.items():
            name = f"{chip}-{count * per_chip}"
            targets.append(Target(name, "tpu", count, gib * 2**30, f"{chip}:{shape}"))
    targets.sort(key=lambda x: (x.name.partition("-")[0], x.num_devices))
    return {target.name: target for target in targets}


TARGETS = _targets()


def target_named(name: str) -> Target:
    """Google Cloud's name for a v5e, v5litepod, is taken too."""
    key = name.strip().lower().replace("v5litepod", "v5e")
    if found := TARGETS.get("h100" if key == "h100-1" else key):
        return found
    raise ConfigError(f"unknown --target {name!r}; choose from {', '.join(TARGETS)}")
