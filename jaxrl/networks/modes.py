"""Running a Flax module whose layers, such as BatchNorm and Dropout, differ while they learn.

A module learns just when its weights are the ones that a `Descent` is differentiating. Its running
statistics lie among those weights, so targets, checkpoints and exports need no word about them.
Their "gradient" is how far they should move. It leaves any loss, and is summed over microbatches
and devices, as real gradients are.
"""

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrl.core.errors import ConfigError
from jaxrl.ops.kernels.first_weights import light_key
from jaxrl.ops.statistics import moments

RUNNING = "_running"  # the entry of a module's weights that has its other variables

_FLAGS = {"train": True, "training": True, "is_training": True, "deterministic": False}


class Running(NamedTuple):
    collections: PyTree
    passes: Array  # It stays 0, and its gradient counts the passes that are summed.


class Learning(NamedTuple):
    key: Any = None
    salt: Any = 0  # that tells apart the gradient steps with one key
    weights: PyTree = None
    valid: Any = None  # the rows that batch statistics are of
    axis_name: str | None = None


_LEARNING = contextvars.ContextVar("learning", default=Learning())  # noqa: B039
_MODE = contextvars.ContextVar[Learning | None]("mode", default=None)


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def learning(**fields: Any) -> contextlib.AbstractContextManager[None]:
    """While tracing, set these fields of `Learning`."""
    return _setting(_LEARNING, _LEARNING.get()._replace(**fields))


def mode_of(weights: PyTree) -> Learning | None:
    learned = set(map(id, jax.tree.leaves((now := _LEARNING.get()).weights)))
    return now if any(id(x) in learned for x in jax.tree.leaves(weights)) else None


def mode() -> Learning | None:
    """For the module that is running. It is None unless that is learning."""
    return _MODE.get()


def init(module: nn.Module, key: PRNGKeyArray, *arguments: Any) -> tuple[Any, PyTree]:
    """The module's outputs, and its first weights."""
    with nn.intercept_methods(_intercept), _setting(_MODE, None):
        outputs, variables = module.init_with_output(light_key(key), *arguments)
    others = dict(variables)
    weights = dict(others.pop("params", {}))
    for path, x in jax.tree.leaves_with_path(others):
        if not jnp.issubdtype(jnp.result_type(x), jnp.floating):
            raise ConfigError(
                f"network keeps the variable {jax.tree_util.keystr(path)}, which is no float, but "
                "jaxrl averages such variables over devices; make it a float32"
            )
    return outputs, weights | {RUNNING: Running(others, jnp.float32(0))} if others else weights


def apply(
    module: nn.Module, weights: PyTree, *arguments: Any, now: Learning | None, noise: Any = None
) -> Any:
    """Noisy layers draw from the key `noise`, as Flax's stream of that name."""
    running, params = weights.get(RUNNING), {n: x for n, x in weights.items() if n != RUNNING}
    kept = {} if running is None else lax.stop_gradient(running.collections)
    keys = {"noise": noise, "dropout": now and now.key}
    run = partial(module.apply, {"params": params} | kept, *arguments)
    run = partial(run, rngs={name: x for name, x in keys.items() if x is not None})
    with nn.intercept_methods(_intercept), _setting(_MODE, now):
        if not (now and running):
            return run()
        outputs, new = run(mutable=list(kept))
    moves = jax.tree.map(jnp.subtract, lax.stop_gradient(new), kept)
    return _moving(outputs, running, Running(moves, jnp.float32(1)))


@jax.custom_vjp
def _moving(outputs: PyTree, running: Running, moves: Running) -> PyTree:
    return outputs


_moving.defvjp(lambda outputs, _, moves: (outputs, moves), lambda moves, x: (x, moves, None))


def stepped(step: Callable[[PyTree], Any], weights: PyTree, gradients: PyTree) -> tuple[Any, Any]:
    """`step(gradients)` gives new weights and a state. It does not see or move the statistics."""

    def moved(new: Any, old: Any, sums: Any) -> Any:
        if not _is_running(old):
            return new
        # With several workers, there is an axis for them.
        sums = jax.tree.map(lambda x, y: y.reshape(-1, *x.shape).sum(0), old, sums)
        passes = jnp.maximum(sums.passes, 1)
        return jax.tree.map(lambda x, y: x + (y.T / passes.T).T, old, sums)._replace(passes=old[1])

    each = partial(jax.tree.map, is_leaf=_is_running)
    blank = partial(jax.tree.map, jnp.zeros_like)
    new, state = step(each(lambda x: blank(x) if _is_running(x) else x, gradients))
    return each(moved, new, weights, gradients), state


def _is_running(x: Any) -> bool:
    return isinstance(x, Running)


def batch_moments(x: Array, axis: Any, now: Learning) -> tuple[Array, Array]:
    """Each feature's mean and variance, over the valid rows of all devices."""
    features = np.sort(np.atleast_1d(axis) % x.ndim).tolist()
    x, rows = jnp.moveaxis(x, features, range(-len(features), 0)), x.ndim - len(features)
    valid = None
    if now.valid is not None and now.valid.size in (len(x), np.prod(x.shape[:2])):
        leading = x.shape[: 1 if now.valid.size == len(x) else 2]
        valid = jnp.broadcast_to(now.valid.reshape((*leading, *[1] * rows)[:rows]), x.shape[:rows])
    return moments(x, valid, rows, now.axis_name)[1:]


def normalized(layer: Any, x: Array, read: Any, write: Any, by_statistics: Any) -> Array:
    """A BatchNorm `layer` that learns. Flax's own would count invalid rows, and only one device."""
    if (now := mode()) is None:
        return by_statistics()
    old, new = (read("mean"), read("var")), batch_moments(x, layer.axis, now)
    for name, value in zip(("mean", "var"), new, strict=True):
        write(name, value)
    y = by_statistics()
    for name, before, value in zip(("mean", "var"), old, new, strict=True):
        write(name, layer.momentum * before + (1 - layer.momentum) * value)
    return y


def with_flags(
    function: Any, arguments: tuple[Any, ...], options: dict[str, Any]
) -> dict[str, Any]:
    """`options`, and any argument such as `train` that `function` takes and is not given."""
    names = list(inspect.signature(function).parameters)[len(arguments) :]
    return {name: _FLAGS[name] == bool(mode()) for name in names if name in _FLAGS} | options


def _intercept(call: Any, arguments: Any, options: Any, context: Any) -> Any:
    layer, home = context.module, type(context.module).__module__
    if context.method_name != "__call__" or home.startswith("jaxrl."):
        return call(*arguments, **options)
    if not isinstance(layer, nn.BatchNorm | nn.Dropout):
        if type(layer.parent).__module__.startswith(("jaxrl.", "flax.core")):
            options = with_flags(context.orig_method, arguments, options)
        return call(*arguments, **options)

    flag = "deterministic" if isinstance(layer, nn.Dropout) else "use_running_average"
    given = inspect.signature(context.orig_method).bind(*arguments, **options).arguments
    x, declared, now = next(iter(given.values())), getattr(layer, flag), mode()
    is_off = given.pop(flag, None) or declared
    if isinstance(layer, nn.Dropout):
        if is_off or not now or now.key is None:
            return x
        key = jax.random.fold_in(layer.make_rng("dropout"), now.salt)
        return call(**{"rng": key} | given | ({flag: False} if declared is None else {}))
    object.__setattr__(layer, flag, True)
    try:
        read, write = (partial(f, "batch_stats") for f in (layer.get_variable, layer.put_variable))
        return call(x) if is_off else normalized(layer, x, read, write, partial(call, x))
    finally:
        object.__setattr__(layer, flag, declared)
