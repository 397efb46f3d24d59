"""Room for contacts on Warp, which keeps one table of them for all the worlds that step together.

A task fixes that table's size, and Warp drops the contacts that do not fit.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import custom_vmap
from mujoco.mjx._src import io

from jaxrl.suites.wrapping import swapped


def by_worlds(make: Callable[[int], Callable[..., Any]], worlds: int = 1) -> Callable[..., Any]:
    """The function `make(n)`, where `n` is the product of the sizes of all `vmap`s around it."""

    @custom_vmap
    def function(*arguments: Any) -> Any:
        return make(worlds)(*arguments)

    @function.def_vmap
    def mapped(size: int, is_batched: Any, *arguments: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda x: 0 if x else None, tuple(is_batched))
        result = by_worlds(lambda n: jax.vmap(make(n), axes), worlds * size)(*arguments)
        return result, jax.tree.map(lambda _: True, result)

    return function


def room_for(contacts: int) -> contextlib.AbstractContextManager[None]:
    """Warp's data is made with a table of this size, whatever size the task asks for."""
    make = io._make_data_warp

    def enlarged(model: Any, device: Any, asked: Any, for_convex: Any, *others: Any) -> Any:
        # Collisions of convex shapes have a budget within that one, which keeps its share.
        share = -(-for_convex * contacts // asked) if asked and for_convex else for_convex
        return make(model, device, contacts, share, *others)

    return swapped(io, "_make_data_warp", enlarged)
