"""A Flax NNX module as a linen one, which is what the rest of jaxrl runs."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx, traverse_util
from jaxtyping import Array, PyTree

from jaxrl.core.errors import ConfigError, brief
from jaxrl.networks import modes
from jaxrl.networks.interface import Inputs, Network, Outputs


@dataclasses.dataclass(frozen=True, eq=False)
class _Source:
    sample: nnx.Module
    make: Callable[..., nnx.Module] | None  # without which every run starts from `sample`


def adapted(given: Any) -> nn.Module:
    """From a module, or a function of `rngs` that builds one."""
    with jax.core.eval_context():
        sample = nnx.clone(given) if isinstance(given, nnx.Module) else given(rngs=nnx.Rngs(0))
    if not isinstance(sample, nnx.Module):
        raise ConfigError(f"{brief(given)} gives {brief(sample)}, but must give an nnx.Module")
    source = _Source(sample, None if isinstance(given, nnx.Module) else given)
    if not hasattr(sample, "initial_carry"):
        return Nnx(source)
    return (_FedNetwork if getattr(sample, "takes_feedback", False) else _Network)(source)


class Nnx(nn.Module):
    source: _Source

    @nn.compact
    def __call__(self, *arguments: Any) -> Any:
        return _run(self, *arguments)


class _Network(Network):
    source: _Source

    @nn.nowrap
    def initial_carry(self) -> PyTree:
        return self.source.sample.initial_carry()  # type: ignore[attr-defined]

    @nn.compact
    def __call__(self, carry: PyTree, inputs: Inputs) -> tuple[PyTree, Outputs]:
        return _run(self, carry, inputs)


class _FedNetwork(_Network):
    takes_feedback = True


def _run(owner: Any, *arguments: Any) -> Any:
    source, now = owner.source, modes.mode()
    if owner.is_initializing() and not owner.variables:
        first = source.make(rngs=nnx.Rngs(owner.make_rng("params"))) if source.make else None
        _keep(owner, first or source.sample, "params", "batch_stats")
    kept = traverse_util.flatten_dict(dict(owner.variables))
    module = nnx.merge(*nnx.split(source.sample), copy=True)
    for number, (path, x) in enumerate(nnx.iter_graph(module)):
        if collection := _collection_of(x):
            x.set_value(kept[collection, *map(str, path)])
        elif isinstance(x, nnx.RngKey) and now and now.key is not None:
            key = jax.random.fold_in(owner.make_rng("dropout"), now.salt + number)
            x.set_value(jax.random.wrap_key_data(jax.random.key_data(key)))
        elif type(x) is nnx.BatchNorm:
            object.__setattr__(x, "__class__", _BatchNorm)
    module.train() if now else module.eval()
    outputs = module(*arguments, **modes.with_flags(module.__call__, arguments, {}))
    if now:
        _keep(owner, module, "batch_stats")
    return outputs


def _collection_of(x: Any) -> str | None:
    """Variables that hold no floats stay as the module has them."""
    dtype = getattr(x.get_value(), "dtype", bool) if isinstance(x, nnx.Variable) else bool
    if not jnp.issubdtype(dtype, jnp.floating):
        return None
    return "params" if isinstance(x, nnx.Param) else "batch_stats"


def _keep(owner: nn.Module, module: nnx.Module, *collections: str) -> None:
    found = {(_collection_of(x), *map(str, path)): x for path, x in nnx.iter_graph(module)}
    values = {path: x.get_value() for path, x in found.items() if path[0] in collections}
    for collection, parts in traverse_util.unflatten_dict(values).items():
        for name, part in parts.items():
            owner.put_variable(collection, name, part)


class _BatchNorm(nnx.BatchNorm):
    def __call__(self, x: Array, use_running_average: Any = None, **_: Any) -> Array:
        by_statistics = partial(super().__call__, x, True)
        if use_running_average:
            return by_statistics()
        read, write = lambda n: getattr(self, n)[...], lambda n, y: getattr(self, n).set_value(y)
        return modes.normalized(self, x, read, write, by_statistics)
