"""Tuning the CPU for a command, even after its `--import` has started JAX."""

import os
import sys
import warnings

import jax

from jaxrl.core.config.run import RunConfig
from jaxrl.envs.making import is_on_host
from jaxrl.runs.process import cpu

may_restart = False  # if the command has the process to itself


def tune_cpu_for(configs: list[RunConfig], num_runs: int) -> None:
    """For the largest of several configs."""
    largest = max(configs, key=lambda x: (x.num_devices + x.num_actor_devices, cpu.widest_layer(x)))
    if variables := cpu.try_to_tune(largest, 1 if is_on_host(largest.env) else num_runs):
        # Importing gymnax starts JAX, and XLA reads its settings only once in a process.
        if may_restart and cpu.applied is None and not jax.distributed.is_initialized():
            os.execve(sys.executable, sys.orig_argv, os.environ | variables)
        warnings.warn(cpu.TOO_LATE, stacklevel=2)
