"""Spreading one run, or many, over devices."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PRNGKeyArray, PyTree

from jaxrl.core.errors import ConfigError
from jaxrl.core.records import is_key
from jaxrl.ops.kernels.sizes import runs_at_once

AXIS = "jaxrl_devices"
SHARED, BY_ENV, BY_COLUMN = PartitionSpec(), PartitionSpec(AXIS), PartitionSpec(None, AXIS)
BY_RUN = BY_ENV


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


def actor_devices(wanted: int, learning: list[Any], hosts: int) -> list[Any]:
    """This host's share of `num_actor_devices`, from those that are not `learning`."""
    free = [device for device in jax.local_devices() if device not in learning]
    count, rest = divmod(wanted, hosts)
    if rest or count > len(free):
        raise ConfigError(
            f"num_actor_devices = {wanted} must be shared equally by {hosts} "
            f"host(s), and num_devices = {hosts * len(learning)} leaves this one {len(free)}; "
            "lower either, or on a CPU call jaxrl.tune_cpu(config) before anything else uses JAX"
        )
    return free[:count]


def per_device(function: Callable[..., Any], mesh: Mesh | None, inputs: Any, outputs: Any) -> Any:
    """`function` on each device's share. As under pmap, it does every reduction itself."""
    if mesh is None:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def local_copy(tree: PyTree) -> PyTree:
    """Arrays that are the same on every device, as this host's first device has them."""
    return jax.tree.map(lambda x: x.addressable_data(0), tree)


def spread(mesh: Mesh, spec: PartitionSpec, x: Any) -> jax.Array:
    """`x` over `mesh`. No device is ever sent more than its share."""
    sharding = NamedSharding(mesh, spec)
    if isinstance(x, jax.Array) and len(x.sharding.device_set) > 1:
        return jax.device_put(x, sharding)
    if is_key(x):
        return jax.random.wrap_key_data(spread(mesh, spec, jax.random.key_data(x)), dtype=x.dtype)
    return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)


def replicated(tree: PyTree, mesh: Mesh | None) -> PyTree:
    with jax.core.eval_context():  # It may first be needed within a user's `jit`.
        put = jax.device_put if mesh is None else functools.partial(spread, mesh, SHARED)
        return jax.tree.map(put, tree)


def fetch(x: jax.Array) -> np.ndarray:
    """A copy of the rows that this host's devices have, with keys as their numbers."""
    shards = (jax.random.key_data(x) if is_key(x) else x).addressable_shards
    if x.is_fully_replicated:
        return np.array(shards[0].data)
    return np.concatenate([shard.data for shard in sorted(shards, key=lambda s: s.index[0].start)])


def first_replica(key: PRNGKeyArray, axis_name: str) -> PRNGKeyArray:
    """The first replica's key on every replica, so that all start from the same weights."""
    data = jnp.where(lax.axis_index(axis_name) == 0, jax.random.key_data(key), 0)
    return jax.random.wrap_key_data(lax.psum(data, axis_name), impl=jax.random.key_impl(key))


def map_runs(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Like `jax.vmap(function)`, but with the independent runs shared among all local devices.

    Every argument has one entry per run on its leading axis, and so has the result. An
    accelerator takes all of its runs at once. A CPU device takes a few at a time, to stay in cache.
    """

    @jax.jit
    def mapped(*args: Any, **kwargs: Any) -> PyTree:
        sizes = {x.shape[:1] for x in jax.tree.leaves((args, kwargs))}
        if len(sizes) != 1 or sizes & {(), (0,)}:
            raise ConfigError(
                "map_runs needs arrays with one entry per run, but the arguments have shapes "
                f"{jax.tree.map(jnp.shape, (args, kwargs))}; give them the same leading axis"
            )
        ((count,),) = sizes
        mesh, slots = spread_runs(count)
        run = over_runs(lambda args, kwargs: function(*args, **kwargs), mesh)
        padded = jax.tree.map(lambda x: x[slots], (args, kwargs))
        return jax.tree.map(lambda x: x[:count], run(*padded))

    return mapped


def spread_runs(count: int) -> tuple[Mesh, np.ndarray]:
    """The devices for `count` runs, and the run in each of their slots.

    A few runs are repeated to make equal groups, since a remainder would be a second program.
    """
    devices = jax.local_devices()[:count]
    each = math.ceil(count / len(devices))
    groups = math.ceil(each / runs_at_once(each))
    slots = len(devices) * groups * math.ceil(each / groups)
    return Mesh(np.array(devices), (AXIS,)), np.arange(slots) % count


def over_runs(function: Callable[..., PyTree], mesh: Mesh, num_shared: int = 0) -> Any:
    """Map over the slots of `spread_runs`. The last `num_shared` arguments are the same in all."""

    def on_device(by_run: PyTree, shared: PyTree) -> PyTree:
        count = len(jax.tree.leaves(by_run)[0])
        group = max(n for n in range(1, runs_at_once(count) + 1) if count % n == 0)
        return lax.map(lambda one: function(*one, *shared), by_run, batch_size=group)

    def mapped(*arguments: PyTree) -> PyTree:
        split = len(arguments) - num_shared
        run = per_device(on_device, mesh, (BY_RUN, SHARED), BY_RUN)
        return run(arguments[:split], arguments[split:])

    return mapped
