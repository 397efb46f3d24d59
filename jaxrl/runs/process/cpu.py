"""Setting up XLA's CPU backend for a run, before it starts."""

import contextlib
import ctypes
import os
import platform
import warnings

import jax
from jax._src import distributed, xla_bridge

from jaxrl.core.config.files import ConfigSource
from jaxrl.core.config.loading import load_config
from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.settings import checked
from jaxrl.core.errors import ConfigError
from jaxrl.core.machine import usable_cores
from jaxrl.envs.making import is_on_host
from jaxrl.ops.kernels.plugins import will_use_accelerator

# Up to this many multiplications per layer and gradient step (512 rows of 64 x 64), handing work
# to another thread takes longer than doing it.
_SMALL_LAYER = 2**21

# XLA's older emitters compile a second sooner, in half the memory. Their kernels can be a fifth
# slower, which up to so many steps and gradient steps costs less than that second.
_FEW_STEPS, _FEW_GRADIENT_STEPS = 1_000_000, 25_000
_OLDER_EMITTERS = {"xla_cpu_use_fusion_emitters": "false"} if jax.__version_info__ < (0, 11) else {}

_MOST_DEVICES = 256

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8

TOO_LATE = (
    "tune_cpu has no effect, because JAX has already started; restart Python and call it before "
    "making any array or key, or importing gymnax"
)
_TUNED = "JAXRL_TUNED"  # says what a process was tuned for before it started
applied = os.environ.pop(_TUNED, None)  # what this one has been tuned for


def tune_cpu(config: RunConfig | ConfigSource, *, num_runs: int = 1) -> None:
    """Make JAX's CPU backend fast for `config`, as `jaxrl train` does. Call it before using JAX.

    It allows 512-bit vectors, keeps a small network on one thread, and makes as many CPU devices
    as `config.num_devices` asks for. With `num_runs`, it makes one per core for `map_runs`. For
    a host environment, it has the C library keep freed memory for the next update, and on several
    hosts it has Linux schedule the process as a batch job. With jax 0.10, a short run of a small
    network also compiles sooner.
    It lasts for the whole process, and leaves alone whatever you have set yourself. Where JAX
    will train on a GPU or a TPU, it does nothing.
    """
    if try_to_tune(load_config(config), checked("num_runs", num_runs, int, at_least=1)):
        warnings.warn(TOO_LATE, stacklevel=2)


def try_to_tune(settings: RunConfig, num_runs: int) -> dict[str, str]:
    """If JAX has started otherwise, it returns the variables that a new process would need."""
    global applied
    if will_use_accelerator():
        return {}
    num_hosts = distributed.global_state.num_processes
    in_all = settings.num_devices + settings.num_actor_devices
    num_devices = max(in_all // num_hosts, min(num_runs, usable_cores()))
    if num_devices > max(_MOST_DEVICES, usable_cores()):
        raise ConfigError(
            f"num_devices = {settings.num_devices}, but a CPU stands in for at most "
            f"{_MOST_DEVICES}; lower it, or use `jaxrl check` to try a job for a pod"
        )
    is_mlp = getattr(settings, "network", "") == "mlp"
    # MinAtar's first layer is native code that one thread runs, which leaves less to share.
    most = _SMALL_LAYER * (1 + settings.env.endswith("-MinAtar"))
    is_small = is_mlp and settings.minibatch_size * widest_layer(settings) ** 2 <= most
    # With one thread, a host environment's actor would wait for the learner.
    is_small &= not (settings.policy_lag and is_on_host(settings.env))

    ours = {"xla_cpu_prefer_vector_width": "512"}
    ours |= _OLDER_EMITTERS if is_small and _is_short(settings) else {}

    plan, flags, wanted = f"{num_devices} {is_small}", os.environ.get("XLA_FLAGS", ""), {}
    if added := [f"--{name}={value}" for name, value in ours.items() if name not in flags]:
        wanted["XLA_FLAGS"] = " ".join([flags, *added]).strip()
    if is_small and "PJRT_NPROC" not in os.environ:
        wanted["PJRT_NPROC"] = "1"
    has_count = "platform_device_count" in flags or jax.config.values["jax_num_cpu_devices"] > 0
    count = {"JAX_NUM_CPU_DEVICES": str(num_devices)} if num_devices > 1 and not has_count else {}

    if not xla_bridge.backends_are_initialized():
        applied = plan
        os.environ.update(wanted)
        if num_hosts > 1:
            _wake_without_preempting()
        if count:
            jax.config.update("jax_num_cpu_devices", num_devices)
    elif applied != plan:
        return wanted | count | {_TUNED: plan}
    if is_on_host(settings.env):
        _keep_freed_memory(has_huge_blocks=not is_mlp)
    return {}


def widest_layer(config: RunConfig) -> int:
    names = ("hidden_sizes", "critic_sizes", "head_sizes")
    return max((size for name in names for size in getattr(config, name, ())), default=1)


def _is_short(config: RunConfig) -> bool:
    """And on one of gymnax's tasks with a few numbers, whose steps cost next to nothing."""
    is_tiny = ":" not in config.env and not config.env.endswith("-MinAtar")
    has_few_steps = config.total_steps <= _FEW_STEPS
    return is_tiny and has_few_steps and config.num_gradient_steps <= _FEW_GRADIENT_STEPS


def _wake_without_preempting() -> None:
    """For the threads that start after this, of which one is Gloo's.

    That one spins while the thread that woke it holds a lock. If it has taken that thread's core,
    an exchange between hosts lasts a whole time slice.
    """
    if platform.system() == "Linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _keep_freed_memory(*, has_huge_blocks: bool) -> None:
    """glibc hands large blocks back to the kernel, so every update would fault them in again."""
    is_set = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_set:
        options = {_M_TRIM_THRESHOLD: 2**30, _M_MMAP_MAX: 0}
        # The heaps of further arenas are too small for huge blocks. But with one arena, every
        # step searches among the holes that compiling left.
        for option, value in (options | ({_M_ARENA_MAX: 1} if has_huge_blocks else {})).items():
            ctypes.CDLL(None).mallopt(option, value)
