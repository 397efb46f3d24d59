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
SHARED, BY_ENV, BY_COLUMN = PartitionSpec(), PartitionSpec(AXIS), PartitionSpec(None, AXIS)
_RUNS_PER_CORE = 8


def make_mesh(num_devices: int) -> Mesh:
    """`num_devices` devices, with the same number from every host."""
    available, hosts = jax.devices(), jax.process_count()
    if num_devices > len(available):
        raise ConfigError(
            f"num_devices = {num_devices}, but JAX has {len(available)}; lower it, or on a CPU "
            "call jaxrl.tune_cpu(config) before anything else uses JAX"
        )
    by_host = [[d for d in available if d.process_index == host] for host in range(hosts)]
    if num_devices % hosts or min(map(len, by_host)) < num_devices // hosts:
        raise ConfigError(
            f"num_devices = {num_devices} does not divide among {hosts} hosts with "
            f"{[len(own) for own in by_host]} devices; set it to {hosts * min(map(len, by_host))}"
        )
    return Mesh(np.array([d for own in by_host for d in own[: num_devices // hosts]]), (AXIS,))


def per_device(function: Callable[..., Any], mesh: Mesh | None, inputs: Any, outputs: Any) -> Any:
    """`function` on each device's share. As under pmap, it does every reduction itself."""
    if mesh is None:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def local_copy(tree: PyTree) -> PyTree:
    """Arrays that are the same on every device, as this host's first device has them."""
    return jax.tree.map(lambda x: x.addressable_data(0), tree)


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
        split = PartitionSpec(AXIS)
        run = per_device(on_device, Mesh(np.array(devices), (AXIS,)), split, split)
        return jax.tree.map(lambda x: x[:count], run(arguments))

    return mapped
