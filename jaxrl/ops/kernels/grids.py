"""3x3 convolutions with stride 2 and a border of one zero, for images of a few cells.

The plain forms are XLA's own convolution. The others skip work that images this small allow.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Bool, Float, UInt8

from jaxrl.ops.kernels.forms import by_platform
from jaxrl.ops.kernels.images import by_xla

Kernel = Float[Array, "3 3 C O"]


def halve(x: Float[Array, "N W H C"], kernel: Kernel) -> Float[Array, "N w h O"]:
    is_one_window = max(x.shape[1:3]) <= 2  # and so a dense layer
    accelerator = _halve_by_product if is_one_window else None
    return by_platform(_halve_by_xla, x, kernel, cpu=_halve_by_product, accelerator=accelerator)


def _halve_by_xla(x: Array, kernel: Kernel) -> Array:
    return by_xla(x, kernel, 2, [(1, 1)] * 2)


def _halve_by_product(x: Array, kernel: Kernel) -> Array:
    for axis in (2, 1):
        size = x.shape[axis]
        if size <= 2:  # One window covers it all, and the rest of the kernel meets only zeros.
            kernel = lax.slice_in_dim(kernel, 1, 1 + size, axis=axis - 1)
            taps = [lax.slice_in_dim(x, i, i + 1, axis=axis) for i in range(size)]
        else:
            x = jnp.pad(x, [(int(a == axis),) * 2 for a in range(x.ndim)])
            taps = [lax.slice_in_dim(x, i, i + size, 2, axis) for i in range(3)]
        x = jnp.concatenate(taps, -1)
    return (x.reshape(-1, x.shape[-1]) @ kernel.reshape(x.shape[-1], -1)).reshape(*x.shape[:3], -1)


def halve_codes(
    codes: UInt8[Array, "N W H K"], tables: Sequence[Array], kernel: Kernel
) -> Float[Array, "N w h O"]:
    """`halve` of the image that joins row `codes[..., k]` of each table `k`.

    A code adds the same vector wherever a tap meets it. On a CPU, looking those vectors up and
    summing them trains four times faster than multiplying.
    """
    return by_platform(_halve_one_hot, codes, tables, kernel, cpu=_halve_by_look_ups)


def one_hot(codes: UInt8[Array, "... K"], sizes: Sequence[int]) -> Bool[Array, "... F"]:
    """Every code of a cell, side by side. One that is too large counts as the last."""
    parts = [jnp.minimum(codes[..., k, None], n - 1) == np.arange(n) for k, n in enumerate(sizes)]
    return jnp.concatenate(parts, -1)


def _halve_one_hot(codes: Array, tables: Sequence[Array], kernel: Kernel) -> Array:
    """The gradient of a look-up would be a scatter, in which every cell adds to a few rows."""
    cells = one_hot(codes, [len(table) for table in tables]).astype(kernel.dtype)
    return _halve_by_xla(cells, block_diag(*tables) @ kernel)


def _halve_by_look_ups(codes: Array, tables: Sequence[Array], kernel: Kernel) -> Array:
    count, width, height, _ = codes.shape
    embeddings = jnp.pad(block_diag(*tables), ((1, 0), (0, 0)))  # Row 0 is the border's.
    vectors = (embeddings @ kernel.reshape(9, *kernel.shape[2:])).reshape(-1, kernel.shape[-1])

    sizes = np.array([len(table) for table in tables], np.int32)
    rows = jnp.minimum(codes, sizes - 1) + (np.cumsum(sizes, dtype=np.int32) - sizes + 1)
    rows = jnp.pad(rows.reshape(count, width * height, -1), ((0, 0), (1, 0), (0, 0)))
    cells = np.pad(1 + np.arange(width * height).reshape(width, height), 1)
    windows = np.lib.stride_tricks.sliding_window_view(cells, (3, 3))[::2, ::2]
    rows = rows[:, windows.reshape(-1, 9)] + len(embeddings) * np.arange(9, dtype=np.int32)[:, None]
    sums = _sum_rows(vectors, rows.reshape(-1, 9 * len(tables)))
    return sums.reshape(count, *windows.shape[:2], -1)


@jax.custom_vjp
def _sum_rows(table: Float[Array, "R O"], rows: Array) -> Float[Array, "N O"]:
    """`table[rows].sum(1)`, as one kernel."""

    def add_up() -> Array:
        first, *others = (table.at[i].get(mode="promise_in_bounds") for i in rows.T)
        return sum(others, first)

    # A branch keeps XLA from storing every term, to sum them again for each of the result's uses.
    return lax.cond(
        rows[0, 0] >= 0, add_up, lambda: jnp.zeros_like(table, shape=(len(rows), table.shape[1]))
    )


def _spread_rows(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, None]:
    table, rows = saved

    def add(total: Array, column: Array) -> tuple[Array, None]:
        return total.at[column].add(gradient, mode="promise_in_bounds"), None

    return lax.scan(add, jnp.zeros_like(table), rows.T)[0], None


_sum_rows.defvjp(lambda table, rows: (_sum_rows(table, rows), (table, rows)), _spread_rows)


@jax.custom_jvp
def elu(x: Array) -> Array:
    """ELU, with its slope taken from its result, so that its input need not be kept."""
    return jnp.where(x > 0, x, jnp.exp(jnp.minimum(x, 0)) - 1)


elu.defjvps(lambda tangent, y, _: tangent * (jnp.minimum(y, 0) + 1))
