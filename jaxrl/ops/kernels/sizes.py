"""How much work to give a device at once, and which simulator it can run.

A shape cannot wait for lowering, so these follow the devices that JAX would run on.
"""

import jax

from jaxrl.ops.kernels.convolution import has_native_form
from jaxrl.ops.kernels.forms import is_for_cpu

# A constant, and not a share of the device's memory, so that a run rounds alike on every card.
_MOST_ACTIVATION_BYTES = 4 * 2**30

# A native layer transforms its weights on each call, so it is given many frames.
_NATIVE_FRAMES = {"nature_cnn": 128, "nature_convolutions": 128, "impala_cnn": 32}
_FRAMES_IN_CACHE = {"nature_cnn": 64, "nature_convolutions": 64, "impala_cnn": 8, "maze_cnn": 200}
_ATTENTION_FRAMES = 32  # at the published width
_RUNS_PER_CORE = 8


def microbatch_size(network: str, dtype: str, bytes_per_row: int, attention_width: int) -> int:
    """The most rows to pass through a network of that name at once."""
    most = _MOST_ACTIVATION_BYTES // max(bytes_per_row, 1)
    if is_for_cpu() and network == "attention":
        most = min(most, _ATTENTION_FRAMES * 128**2 // attention_width**2)
    elif network in _NATIVE_FRAMES and dtype == "float32" and has_native_form():
        most = min(most, _NATIVE_FRAMES[network])
    elif is_for_cpu():
        most = min(most, _FRAMES_IN_CACHE.get(network, most))
    return max(most, 1)


def runs_at_once(count: int) -> int:
    """An accelerator takes all of its runs together, and a CPU a few, to stay in cache."""
    return _RUNS_PER_CORE if is_for_cpu() else count


def can_run_warp() -> bool:
    """Whether MJX's Warp implementation runs on the device. JAX calls AMD's cards "gpu" too."""
    return jax.default_backend() == "cpu" or "cuda" in jax.devices()[0].client.platform_version
