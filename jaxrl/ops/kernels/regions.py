"""Which things lie in each rectangle of a small grid.

The plain form counts them with two products. A CPU packs a cell's things into one integer instead.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from jaxrl.ops.kernels.forms import by_platform


def any_within(
    things: Sequence[Bool[Array, "N W H"]],
    columns: Bool[Array, "N A W"],
    rows: Bool[Array, "N B H"],
) -> Bool[Array, "N A B things"]:
    """Whether a thing, of at most 31, is in any cell of column group `a` and row group `b`."""
    return by_platform(_by_counting, things, columns, rows, cpu=_by_bits)


def _by_counting(things: Sequence[Array], columns: Array, rows: Array) -> Array:
    cells = jnp.stack(things, -1, dtype=jnp.float32)
    return jnp.einsum("naw,nbh,nwht->nabt", jnp.float32(columns), jnp.float32(rows), cells) > 0


def _by_bits(things: Sequence[Array], columns: Array, rows: Array) -> Array:
    def union(bits: Array, groups: Array) -> Array:
        """From `[I, J, N]` to `[J, groups, N]`. Unrolled, XLA would repeat it for each thing."""

        def add(found: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
            return found | row[0][:, None] * row[1], None

        nothing = jnp.zeros_like(bits, shape=(bits.shape[1], *groups.T.shape[1:]))
        return lax.scan(add, nothing, (bits, groups.T))[0]

    bits = sum((jnp.int32(x) << i for i, x in enumerate(things)), jnp.int32(0))
    bits = union(union(bits.transpose(1, 2, 0), columns), rows).transpose(2, 0, 1)
    return bits[..., None] >> np.arange(len(things), dtype=np.int32) & 1 > 0
