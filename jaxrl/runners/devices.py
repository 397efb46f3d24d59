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


def make_mesh(num_devices: int) -> Mesh:
    available = jax.devices()
    if num_devices > len(available):
        raise ConfigError(
            f"num_devices = {num_devices}, but JAX has {len(available)}; lower it, or on a CPU "
            f"call jaxrl.tune_cpu(num_devices={num_devices}) before anything else uses JAX"
        )
    return Mesh(np.array(available[:num_devices]), (AXIS,))


def first_replica(key: PRNGKeyArray, axis_name: str) -> PRNGKeyArray:
    """The first replica's key on every replica, so that all start from the same weights."""
    data = jnp.where(lax.axis_index(axis_name) == 0, jax.random.key_data(key), 0)
    return jax.random.wrap_key_data(lax.psum(data, axis_name), impl=jax.random.key_impl(key))


def map_runs(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Like `jax.vmap(function)`, but with the independent runs shared among all local devices.

    Every argument has one entry per run on its leading axis, and so has the result. A CPU device
    takes its runs one after another, which keeps each in the core's cache. An accelerator takes
    them together, under `vmap`.
    """

    def on_device(arguments: PyTree) -> PyTree:
        def one(arguments: tuple[Any, Any]) -> PyTree:
            return function(*arguments[0], **arguments[1])

        if jax.default_backend() == "cpu":
            return lax.map(one, arguments) if not __import__("os").environ.get("VM") else jax.vmap(one)(arguments)
        return jax.vmap(one)(arguments)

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
