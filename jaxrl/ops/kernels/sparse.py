"""Work that few rows of a batch need.

A CPU does it for those rows only. The plain forms do it for all and select, which suits an
accelerator: it has the arithmetic to spare, and would have to ask the host about a branch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, PyTree

from jaxrl.ops.kernels.forms import by_platform

_ROUNDS_FOR_ALL, _MOST_AT_ONCE = 32, 32
_TINY_BYTES = 512  # as XLA has it


def select(condition: Bool[Array, "..."], chosen: PyTree, other: PyTree) -> PyTree:
    """`where` over two pytrees, with `condition` matching their leading axes."""

    def pick(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, jnp.ndim(a))), a, b)

    return jax.tree.map(pick, chosen, other)


def replace_rows(needed: Bool[Array, "B"], rows: PyTree, new_rows: Callable[[], PyTree]) -> PyTree:
    """The `needed` rows of `new_rows()`, and the others of `rows`. For work that is cheap."""

    def replace() -> PyTree:
        return select(needed, new_rows(), rows)

    return by_platform(replace, cpu=lambda: lax.cond(_any(needed), replace, lambda: rows))


def when(needed: Any, new: Callable[[], PyTree], old: PyTree) -> PyTree:
    """`new() if needed else old`, for a test on which mapped runs mostly agree.

    A CPU skips `new` unless some run needs it, and an accelerator never asks the host.
    """
    return new() if needed is True else replace_rows(needed, old, new)


def repeat_if(needed: Bool[Array, ""], count: int, step: Any, start: PyTree) -> PyTree:
    """`count` times `step(index, loop, is_on)`, which must change nothing unless `is_on`.

    A CPU skips the loop unless some mapped run needs it.
    """
    step = jax.jit(step, inline=True)  # traced once, for both forms

    def repeat(count: Any, is_on: Array) -> PyTree:
        return lax.fori_loop(0, count, lambda index, loop: step(index, loop, is_on), start)

    return by_platform(
        lambda: repeat(count, needed), cpu=lambda: repeat(count * _any(needed), _if_any(needed))
    )


def in_order(step: Callable[[PyTree], PyTree], start: PyTree, unknown: Array) -> PyTree:
    """`step(start)`. On tiny arrays, a CPU takes it as a loop of one pass.

    XLA runs a body of only tiny arrays in order, and shares any other among its threads, which
    takes longer than the work. `unknown` is any integer that keeps it from counting the passes.
    """

    def looped(start: PyTree) -> PyTree:
        return lax.fori_loop(0, jnp.int32(_any(unknown | 1 != 0)), lambda _, x: step(x), start)

    if any(x.nbytes > _TINY_BYTES for x in jax.tree.leaves(start)):
        return step(start)
    step = jax.jit(step, inline=True)  # traced once, for both forms
    return by_platform(step, start, cpu=looped)


@custom_vmap
def _any(flags: Array) -> Array:
    """Over all mapped runs too, so that a branch on it stays one under `vmap`."""
    return flags.any()


_any.def_vmap(lambda _count, _batched, flags: (_any(flags), False))


@custom_vmap
def _if_any(flag: Array) -> Array:
    """`flag`, given that some mapped run's is set. For a run alone, that is a constant."""
    return jnp.array(True)


_if_any.def_vmap(lambda _count, batched, flags: (flags, batched[0]))


def update_rows(
    needed: Bool[Array, "B"], rows: PyTree, new_rows: Callable[[Array], PyTree]
) -> PyTree:
    """Replace the `needed` rows with `new_rows(indices)`. For work that is costly."""
    return by_platform(
        lambda: select(needed, new_rows(jnp.arange(len(needed))), rows),
        cpu=partial(_few_at_a_time, needed, rows, new_rows),
    )


def _few_at_a_time(needed: Array, rows: PyTree, new_rows: Callable[[Array], PyTree]) -> PyTree:
    count = len(needed)
    at_once = min(_MOST_AT_ONCE, -(-count // _ROUNDS_FOR_ALL))

    def update_some(loop: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
        if at_once == 1:
            chosen = jnp.argmax(loop[1])[None]
        else:
            (chosen,) = jnp.nonzero(loop[1], size=at_once, fill_value=count)
        new = new_rows(jnp.minimum(chosen, count - 1))
        return jax.tree.map(lambda x, y: x.at[chosen].set(y, mode="drop"), loop, (new, False))

    return lax.while_loop(lambda loop: loop[1].any(), update_some, (rows, needed))[0]


def update_if(
    needed: Bool[Array, ""], old: PyTree, function: Callable[..., PyTree], *arguments: PyTree
) -> PyTree:
    """`function(*arguments) if needed else old`, for one row that `vmap` may make a batch of.

    A mapped `lax.cond` would copy shared arguments, such as weights, for every row.
    """
    function = jax.jit(function)  # traced once, for every form

    @custom_vmap
    def update(needed: Array, old: PyTree, arguments: PyTree) -> PyTree:
        return lax.cond(needed, lambda: function(*arguments), lambda: old)

    @update.def_vmap
    def update_batch(count: int, batched: PyTree, *inputs: PyTree) -> tuple[PyTree, PyTree]:
        needed, old = jax.tree.map(
            lambda x, is_batched: x if is_batched else jnp.broadcast_to(x, (count, *x.shape)),
            inputs[:2],
            tuple(batched[:2]),
        )

        def new_row(index: Array) -> PyTree:
            return function(*jax.tree.map(lambda x, b: x[index] if b else x, inputs[2], batched[2]))

        new = _few_at_a_time(needed, old, jax.vmap(new_row))
        return new, jax.tree.map(lambda _: True, new)

    return by_platform(
        lambda: select(needed, function(*arguments), old),
        cpu=lambda: update(needed, old, arguments),
    )
