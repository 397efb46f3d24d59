"""Spreading one run, or many, over devices."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import PRNGKeyArray, PyTree

from jaxrl.core.errors import ConfigError

AXIS = "jaxrl_devices"
_RUNS_PER_CORE = 8


def make_mesh(num_devices: int) -> Mesh:
    available = jax.devices()
    if num_devices > len(available):
        raise ConfigError(
            f"num_devices = {num_devices}, but JAX has {len(available)}; lower it, or on a CPU "
            "call jaxrl.tune_cpu(config) before anything else uses JAX"
        )
    return Mesh(np.array(available[:num_devices]), (AXIS,))


def first_replica(key: PRNGKeyArray, axis_name: str) -> PRNGKeyArray:
    """The first replica's key on every replica, so that all start from the same weights."""
    data = jnp.where(lax.axis_index(axis_name) == 0, jax.random.key_data(key), 0)
    return jax.random.wrap_key_data(lax.psum(data, axis_name), impl=jax.random.key_impl(key))


def map_runs(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Like `jax.vmap(function)`, but with the independent runs shared among all local devices.

    Every argument has one entry per run on its leading axis, and so has the result. An
    accelerator takes all of its runs at once. A CPU device takes a few at a time, to stay in cache.
    """

    def on_device(arguments: PyTree) -> PyTree:
        count = len(jax.tree.leaves(arguments)[0])
        most = _RUNS_PER_CORE if jax.default_backend() == "cpu" else count
        # A remainder would be compiled as a second program.
        group = max(n for n in range(1, most + 1) if count % n == 0)
        return lax.map(lambda one: function(*one[0], **one[1]), arguments, batch_size=group)

    @jax.jit
    def mapped(*args: Any, **kwargs: Any) -> PyTree:
        sizes = {x.shape[:1] for x in jax.tree.leaves((args, kwargs))}
        if len(sizes) != 1 or sizes & {(), (0,)}:
            raise ConfigError(
                "map_runs needs arrays with one entry per run, but the arguments have shapes "
                f"{jax.tree.map(jnp.shape, (args, kwargs))}; give them the same leading axis"
            )
        ((count,),) = sizes
        devices = jax.local_devices()[:count]
        # Repeat a few runs, if need be, so that each device has the same number.
        padded = np.arange(count + -count % len(devices)) % count
        arguments = jax.tree.map(lambda x: x[padded], (args, kwargs))
        mesh, split = Mesh(np.array(devices), (AXIS,)), PartitionSpec(AXIS)
        run = jax.shard_map(on_device, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
        return jax.tree.map(lambda x: x[:count], run(arguments))

    return mapped
