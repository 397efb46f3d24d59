"""Moving replay buffers between devices and run folders, a piece at a time to spare memory."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
from jax import lax
from jaxtyping import PyTree

from jaxrl.process.cluster import Hosts
from jaxrl.runners.base import Runner
from jaxrl.runners.devices import fetch
from jaxrl.runners.memory import bytes_of
from jaxrl.store.arrays import Arrays, flatten, names_of
from jaxrl.store.journal import Journal
from jaxrl.store.replay import BUFFER

_LEAST_PIECE_BYTES, _MOST_PIECES = 2**24, 24


def pieces_of(runner: Runner, stored: PyTree, hosts: Hosts) -> Iterator[list[Arrays]]:
    """The next piece of each run's buffer, on the first host. It has some rows of every ring.

    The arrays without rows are whole in every piece.
    """
    axis, total = 1 + len(runner.seats[0]), bytes_of(stored) / len(runner.seats)
    count = min(math.ceil(total / _LEAST_PIECE_BYTES), _MOST_PIECES)

    def piece(index: int, x: jax.Array) -> Any:
        if x.ndim > axis:
            width = math.ceil(x.shape[axis] / count)
            start = min(index * width, x.shape[axis])
            x = lax.dynamic_slice_in_dim(x, start, min(width, x.shape[axis] - start), axis)
        return fetch(x)

    for index in range(count):
        whole = hosts.collect(jax.tree.map(partial(piece, index), stored))
        yield [flatten(own, BUFFER) for own in runner.each(whole)]


def refilled(runner: Runner, stored: PyTree, journals: list[Journal], hosts: Hosts) -> PyTree:
    """Empty buffers, written over with those of the checkpoints that the runs start from."""
    names, (arrays, structure) = names_of(stored, BUFFER), jax.tree.flatten(stored)

    def put(x: jax.Array, rows: Any, seat: tuple[int, ...], start: int) -> jax.Array:
        corner = (*seat, 0, start, *[0] * x.ndim)[: x.ndim]
        return lax.dynamic_update_slice(x, rows[(None,) * len(seat)].astype(x.dtype), corner)

    puts = [jax.jit(put, donate_argnums=0, out_shardings=x.sharding) for x in arrays]
    for seat, journal in zip(runner.seats, journals, strict=True):
        starts = Counter[str]()
        for index in range(hosts.on_first(lambda: journal.num_pieces)):  # noqa: B023
            piece = hosts.share(journal.read_piece(index) if hosts.is_first else {})
            for i, name in ((i, x) for i, x in enumerate(names) if x in piece):
                arrays[i] = puts[i](arrays[i], piece[name], seat, starts[name]).block_until_ready()
                starts[name] += sum(piece[name].shape[1:2])
    return jax.tree.unflatten(structure, arrays)
