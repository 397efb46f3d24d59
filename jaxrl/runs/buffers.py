"""Moving replay buffers between devices and run folders, a piece at a time to spare memory."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
from jax import lax
from jaxtyping import PyTree

from jaxrl.runs.process.cluster import Hosts
from jaxrl.runs.store.arrays import Arrays, flatten, names_of
from jaxrl.runs.store.replay import BUFFER
from jaxrl.runs.store.writer import RunWriter
from jaxrl.training.groups import Group
from jaxrl.training.memory import bytes_of
from jaxrl.training.runners.devices import fetch

_LEAST_PIECE_BYTES, _MOST_PIECES = 2**24, 24


def pieces_of(group: Group, stored: PyTree, hosts: Hosts) -> Iterator[list[Arrays]]:
    """The next piece of each run's buffer, on the first host. It has some rows of every ring.

    The arrays without rows are whole in every piece.
    """
    axis, total = 1 + len(group.seats[0]), bytes_of(stored) / len(group.seats)
    count = min(math.ceil(total / _LEAST_PIECE_BYTES), _MOST_PIECES)

    def piece(index: int, x: jax.Array) -> Any:
        if x.ndim > axis:
            width = math.ceil(x.shape[axis] / count)
            start = min(index * width, x.shape[axis])
            x = lax.dynamic_slice_in_dim(x, start, min(width, x.shape[axis] - start), axis)
        return fetch(x)

    for index in range(count):
        whole = hosts.collect(jax.tree.map(partial(piece, index), stored))
        yield [flatten(own, BUFFER) for own in group.each(whole)]


def refilled(group: Group, stored: PyTree, writers: list[RunWriter], hosts: Hosts) -> PyTree:
    """Empty buffers, written over with those of the checkpoints that the runs start from."""
    names, (arrays, structure) = names_of(stored, BUFFER), jax.tree.flatten(stored)

    def put(x: jax.Array, rows: Any, seat: tuple[int, ...], start: int) -> jax.Array:
        corner = (*seat, 0, start, *[0] * x.ndim)[: x.ndim]
        return lax.dynamic_update_slice(x, rows[(None,) * len(seat)].astype(x.dtype), corner)

    puts = [jax.jit(put, donate_argnums=0, out_shardings=x.sharding) for x in arrays]
    for seat, writer in zip(group.seats, writers, strict=True):
        starts = Counter[str]()
        for index in range(hosts.on_first(lambda: writer.num_pieces)):  # noqa: B023
            piece = hosts.share(writer.read_piece(index) if hosts.is_first else {})
            if not piece:  # It is damaged, and what came before it is of no use.
                arrays = [_emptied(x, seat) for x in arrays]
                break
            for i, name in ((i, x) for i, x in enumerate(names) if x in piece):
                arrays[i] = puts[i](arrays[i], piece[name], seat, starts[name]).block_until_ready()
                starts[name] += sum(piece[name].shape[1:2])
    return jax.tree.unflatten(structure, arrays)


def _emptied(x: jax.Array, seat: tuple[int, ...]) -> jax.Array:
    return jax.jit(lambda x: x.at[seat].set(0), donate_argnums=0, out_shardings=x.sharding)(x)
