"""Which accelerators JAX has software and hardware for, found without starting a backend."""

import glob
import importlib.metadata
import importlib.util

import jax

_DEVICE_FILES = {
    "cuda": ("/dev/nvidiactl", "/dev/dxg"),  # The second is WSL's.
    "rocm": ("/dev/kfd",),
    "tpu": ("/dev/accel[0-9]*", "/dev/vfio/[0-9]*"),
}


def is_installed(platform: str) -> bool:
    if platform == "tpu":
        return importlib.util.find_spec("libtpu") is not None
    return any(
        platform in name for name in importlib.metadata.entry_points(group="jax_plugins").names
    )


def will_use_accelerator() -> bool:
    if platforms := jax.config.values["jax_platforms"]:
        return not platforms.startswith("cpu")
    return any(
        any(map(glob.glob, patterns)) and is_installed(platform)
        for platform, patterns in _DEVICE_FILES.items()
    )


def is_on_gpu() -> bool:
    """Unlike the others, this starts the backend."""
    return jax.default_backend() == "gpu"
