"""Loops, in forms that launch few kernels and never wait for the host.

A GPU launches every kernel of a loop's body on each pass. Where it does not know the number of
passes, it also copies the loop's test to the host and waits.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun
from jaxtyping import Array, Float, PyTree

from jaxrl.ops.kernels.forms import by_platform

Step = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]

NARROW = 32  # A TPU would pad a last axis up to this size at least fourfold, to 128.


def scan(step: Step, start: PyTree, rows: PyTree, *, together: int) -> tuple[PyTree, PyTree]:
    """`lax.scan`. An accelerator takes up to `together` steps a pass, so that their work fuses."""
    step = jax.jit(step, inline=True)  # traced once, for both forms
    accelerator = partial(_scan_in_blocks, step, together)
    return by_platform(partial(lax.scan, step), start, rows, accelerator=accelerator)


def _scan_in_blocks(step: Step, most: int, start: PyTree, rows: PyTree) -> tuple[PyTree, PyTree]:
    turned: list[bool] = []

    def turning(carry: PyTree, row: PyTree) -> tuple[PyTree, PyTree]:
        carry, outputs = step(carry, row)
        turned[:] = [x.ndim == 2 and x.shape[1] <= NARROW for x in jax.tree.leaves(outputs)]
        return carry, turn(outputs)

    def turn(outputs: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(outputs)
        return jax.tree.unflatten(
            structure, (x.mT if y else x for x, y in zip(leaves, turned, strict=True))
        )

    length = len(jax.tree.leaves(rows)[0])
    unroll = max(n for n in range(1, most + 1) if length % n == 0)  # A remainder compiles again.
    end, outputs = lax.scan(turning, start, rows, unroll=unroll)
    return end, turn(outputs)


def repeat_while(goes_on: Callable, step: Callable, start: PyTree, *, together: int) -> PyTree:
    """`step` while `goes_on(loop, 1)`. An accelerator tests only once in `together` passes, for as
    long as `goes_on(loop, together)` says that so many are due.
    """

    def repeat(count: int, step: Callable, loop: PyTree) -> PyTree:
        return lax.while_loop(lambda loop: goes_on(loop, count), step, loop)

    if together == 1:
        return repeat(1, step, start)
    step = jax.jit(step, inline=True)  # traced once, for all three loops
    block = partial(lax.fori_loop, 0, together, lambda _, loop: step(loop))
    singly = partial(repeat, 1, step)
    return by_platform(singly, start, accelerator=lambda x: singly(repeat(together, block, x)))


def sum_ahead(terms: Float[Array, "T *B"], decays: Float[Array, "T *B"]) -> Float[Array, "T *B"]:
    """x[t] = terms[t] + decays[t] * x[t+1], with x[T] = 0."""
    return by_platform(_sum_row_by_row, terms, decays, accelerator=_sum_by_doubling)


def sum_ahead_until(end: Array, terms: Array, decays: Array) -> Array:
    """`sum_ahead` of terms that are 0 from row `end` on. A CPU skips those rows."""

    def step_back(done: Array, loop: tuple[Array, Array]) -> tuple[Array, Array]:
        t = end - 1 - done
        x_t = terms[t] + decays[t] * loop[1]
        return loop[0].at[t].set(x_t), x_t

    def skipping() -> Array:
        zeros = jnp.zeros_like(terms)
        return lax.fori_loop(0, end, step_back, (zeros, zeros[0]))[0]

    return by_platform(partial(sum_ahead, terms, decays), cpu=skipping)


def _sum_row_by_row(terms: Array, decays: Array) -> Array:
    def step_back(x_tp1: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        term_t, decay_t = row
        x_t = term_t + decay_t * x_tp1
        return x_t, x_t

    zero = jnp.zeros(terms.shape[1:], terms.dtype)
    return lax.scan(step_back, zero, (terms, decays), reverse=True)[1]


def _sum_by_doubling(terms: Array, decays: Array) -> Array:
    """After each round, a row has the sum of twice as many rows (Hillis and Steele, 1986)."""
    for done in range(math.ceil(math.log2(max(len(terms), 1)))):
        later_terms, later_decays = (
            jnp.pad(x[2**done :], [(0, 2**done)] + [(0, 0)] * (x.ndim - 1)) for x in (terms, decays)
        )
        terms, decays = terms + decays * later_terms, decays * later_decays
    return terms


def with_bounded_loops(function: Callable[..., PyTree], most: int) -> Callable[..., PyTree]:
    """For another library's `function`, whose own `while_loop`s end within `most` passes."""

    def written_out(*arguments: PyTree) -> PyTree:
        traced, like = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = _evaluate(traced, jax.tree.leaves(arguments), most)
        return jax.tree.unflatten(jax.tree.structure(like), results)

    return lambda *arguments: by_platform(function, *arguments, accelerator=written_out)


def _evaluate(traced: ClosedJaxpr, arguments: list[Array], most: int) -> list[Array]:
    jaxpr = traced.jaxpr
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*traced.consts, *arguments), strict=True))

    def read(names: Any) -> list[Any]:
        return [x.val if isinstance(x, Literal) else values[x] for x in names]

    for equation in jaxpr.eqns:
        primitive, inputs = equation.primitive, read(equation.invars)
        if primitive.name == "while":
            results = _masked_passes(inputs, most, **equation.params)
        else:
            result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
            results = result if primitive.multiple_results else [result]
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _masked_passes(inputs: list[Array], most: int, **loop: Any) -> list[Array]:
    first, second = loop["cond_nconsts"], loop["cond_nconsts"] + loop["body_nconsts"]
    carry = inputs[second:]
    for _ in range(most):
        (goes_on,) = jaxpr_as_fun(loop["cond_jaxpr"])(*inputs[:first], *carry)
        after = jaxpr_as_fun(loop["body_jaxpr"])(*inputs[first:second], *carry)
        carry = jax.tree.map(partial(jnp.where, goes_on), after, carry)
    return carry
