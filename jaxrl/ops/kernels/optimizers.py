"""The built-in optimisers, each after clipping the gradient's norm.

On one flat vector an optimiser takes a few operations, and on a tree several for each layer. On a
CPU, Adam and RMSProp are one native call, which joins no arrays and updates its moments in place.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, PyTree
from optax import GradientTransformation as Optimizer

from jaxrl.ops.kernels.native import calling

Rate = Callable[[Any], Any]  # from the count of earlier steps

_ADAM_BETA2, _RMSPROP_DECAY = 0.999, 0.99


class _Rule(NamedTuple):
    """With `g` the clipped gradient, which RMSProp takes in place of `mean`:

    mean += mean_share * (g - mean),  square += square_share * (g² - square)
    change = gain * mean / (sqrt(square_gain * square + inner_eps) + eps)
    """

    max_norm: Any
    mean_share: Any
    square_share: Any
    gain: Any
    square_gain: Any
    inner_eps: Any
    eps: Any


def clipped(inner: Optimizer, max_norm: Any) -> Optimizer:
    is_off = isinstance(max_norm, float) and max_norm == math.inf
    return optax.chain(optax.identity() if is_off else optax.clip_by_global_norm(max_norm), inner)


def adam(rate: Rate, beta1: Any, eps: Any, max_norm: Any, weight_decay: Any = None) -> Optimizer:
    """AdamW, with a `weight_decay`."""

    def rule(count: Array) -> _Rule:
        first, second = (1 - beta ** (count + 1) for beta in (beta1, _ADAM_BETA2))
        return _Rule(max_norm, 1 - beta1, 1 - _ADAM_BETA2, -rate(count) / first, 1 / second, 0, eps)

    if weight_decay is None:
        return _natively(clipped(optax.adam(rate, beta1, _ADAM_BETA2, eps), max_norm), rule)
    plain = optax.adamw(rate, beta1, _ADAM_BETA2, eps, weight_decay=weight_decay)
    return _natively(clipped(plain, max_norm), rule, lambda count: rate(count) * weight_decay)


def radam(rate: Rate, beta1: Any, eps: Any, max_norm: Any) -> Optimizer:
    return optax.flatten(clipped(optax.radam(rate, beta1, _ADAM_BETA2, eps), max_norm))


def rmsprop(rate: Rate, eps: Any, max_norm: Any, *, as_tensorflow: bool) -> Optimizer:
    """TensorFlow's starts its squares at 1, and has `eps` inside the root."""

    def rule(count: Array) -> _Rule:
        both = (eps, 0) if as_tensorflow else (0, eps)
        return _Rule(max_norm, 1, 1 - _RMSPROP_DECAY, -rate(count), 1, *both)

    plain = optax.rmsprop(rate, _RMSPROP_DECAY, eps, float(as_tensorflow), as_tensorflow)
    return _natively(clipped(plain, max_norm), rule)


def _natively(
    inner: Optimizer, rule: Callable[[Array], _Rule], shrinking: Rate | None = None
) -> Optimizer:
    """`optax.flatten(inner)`. In its state, vectors are moments and scalars count the steps."""
    plain = optax.flatten(inner)

    def update(gradients: PyTree, state: Any, weights: PyTree = None) -> tuple[PyTree, Any]:
        (leaves, structure), held = jax.tree.flatten(gradients), jax.tree.leaves(state)
        moments, count = [x for x in held if x.ndim], next(x for x in held if not x.ndim)
        arrays = [*moments, *map(jnp.ravel, leaves)]
        suits = all(x.dtype == jnp.float32 for x in arrays) and calling.takes(*arrays)
        if not (leaves and suits and calling.has_library("dense")):
            return plain.update(gradients, state, weights)
        numbers = jnp.array(rule(count), jnp.float32)
        results = iter(_descend.bind(*calling.in_a_group(numbers, *arrays), moments=len(moments)))
        after = optax.safe_increment(count)
        state = jax.tree.map(lambda x: next(results)[0] if x.ndim else after, state)
        changes = jax.tree.unflatten(structure, map(jnp.reshape, results, map(jnp.shape, leaves)))
        if shrinking is not None:
            changes = optax.tree.add_scale(changes, -shrinking(count), weights)
        return changes, state

    return Optimizer(plain.init, update)


def _descend_natively(numbers: Array, *arrays: Array, moments: int) -> list[Array]:
    in_place = {"input_output_aliases": {1 + i: i for i in range(len(arrays))}}
    return calling.call("dense", "descend", (moments,), arrays, numbers, *arrays, **in_place)


def _descend_plainly(numbers: Array, *arrays: Array, moments: int) -> list[Array]:
    rule, g = _Rule(*numbers.T[..., None]), jnp.concatenate(arrays[moments:], 1)
    squares = jnp.square(g).sum(1, keepdims=True)
    is_long = squares > rule.max_norm**2  # The inner choices keep the derivative finite.
    g *= jnp.where(is_long, rule.max_norm, 1) * lax.rsqrt(jnp.where(is_long, squares, 1))
    *means, square = arrays[:moments]
    means = [mean + rule.mean_share * (g - mean) for mean in means]
    square += rule.square_share * (g * g - square)
    root = jnp.sqrt(rule.square_gain * square + rule.inner_eps)
    change = rule.gain * (means[0] if means else g) / (root + rule.eps)
    return [*means, square, *lax.split(change, [x.shape[1] for x in arrays[moments:]], 1)]


_descend = calling.define(
    "descend", lambda _, *arrays, moments: arrays, _descend_natively, _descend_plainly
)
