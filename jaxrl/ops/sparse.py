"""Work that few rows of a batch need. Under `vmap`, `lax.cond` would do it for all."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, PyTree

_ROUNDS_FOR_ALL, _MOST_AT_ONCE = 32, 32


def update_rows(
    needed: Bool[Array, "B"], rows: PyTree, new_rows: Callable[[Array], PyTree]
) -> PyTree:
    """Replace the `needed` rows, with `new_rows(indices)` for a few indices at a time."""
    count = len(needed)
    at_once = min(count, _MOST_AT_ONCE)
    if jax.default_backend() == "cpu":  # There, a row that is not needed is not free.
        at_once = min(at_once, -(-count // _ROUNDS_FOR_ALL))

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
    """`function(*arguments) if needed else old`, which stays cheap under `vmap`."""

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

        new = update_rows(needed, old, jax.vmap(new_row))
        return new, jax.tree.map(lambda _: True, new)

    return update(needed, old, arguments)
