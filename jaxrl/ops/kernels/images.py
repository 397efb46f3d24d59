"""Convolution and pooling of images `[N, H, W, C]`.

The plain forms are XLA's own operations. On a CPU those are slow to differentiate, and inside a
loop the gradient of a kernel is some twenty times slower again, so there they are written with
matrix products and slices, for any layer that `native` cannot take.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array


class Layer(NamedTuple):
    """Cross-correlation and a bias, with `padding` "SAME" or "VALID" as XLA defines them."""

    stride: int
    padding: str
    rectifies: bool = False  # its input, with a ReLU
    pools: bool = False  # its output, to the greatest of each 3x3 window at stride 2, "SAME"

    @property
    def library(self) -> str:
        return "convolution"

    @property
    def options(self) -> tuple[int, ...]:
        return self.stride, self.padding == "SAME", self.rectifies, self.pools

    def results(self, x: Any, kernel: Any) -> list[Any]:
        """The native form's: the images, and the pool's choices."""
        lost = (kernel.shape[1] - 1) * (self.padding == "VALID")
        sides = [-((lost - side) // (self.stride * (1 + self.pools))) for side in x.shape[2:4]]
        shape, outputs = (*x.shape[:2], *sides), kernel.shape[-1]
        y = x.update(shape=(*shape, outputs), weak_type=False)
        return [y, y.update(shape=(*shape, outputs * self.pools), dtype=np.dtype("int32"))]

    def by_xla(self, x: Array, kernel: Array, bias: Array) -> Array:
        return self._by(by_xla, _pool_by_xla, x, kernel, bias)

    def by_products(self, x: Array, kernel: Array, bias: Array) -> Array:
        return self._by(by_products, _pool_by_slices, x, kernel, bias)

    def _by(self, convolve: Any, pool: Any, x: Array, kernel: Array, bias: Array) -> Array:
        y = convolve(jax.nn.relu(x) if self.rectifies else x, kernel, self.stride, self.padding)
        return pool(y + bias) if self.pools else y + bias


def by_xla(x: Array, kernel: Array, stride: int, padding: Any) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, layout)


def by_products(x: Array, kernel: Array, stride: int, padding: str) -> Array:
    rows, columns = lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], (stride,) * 2, padding)
    x = _pad(x, 2, *columns)
    if stride > 1:
        x, kernel = _without_stride(_pad(x, 1, *rows), kernel, stride)
        rows = (0, 0)
    height, width, channels, outputs = kernel.shape

    # Copying out whole patches takes height * width times the input's memory. Copying one row of
    # each and adding up the rows' products takes less, unless the input has very few channels.
    x = jnp.concatenate(_shifts(x, 2, width), -1)
    if (height - 1) * width * channels < height * outputs:
        patches = jnp.concatenate(_shifts(_pad(x, 1, *rows), 1, height), -1)
        return _product(patches, kernel.reshape(-1, outputs))
    products = _product(x, kernel.transpose(1, 2, 0, 3).reshape(width * channels, -1))
    products = _pad(products.reshape(*x.shape[:3], height, outputs), 1, *rows)
    top, *others = (y[..., row, :] for row, y in enumerate(_shifts(products, 1, height)))
    return sum(others, top)


def _pool_by_xla(x: Array) -> Array:
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def _pool_by_slices(x: Array) -> Array:
    for axis in (1, 2):
        size = x.shape[axis]
        padded = _pad(x, axis, size % 2, 2 * (size % 2), -jnp.inf)
        x = lax.slice_in_dim(_halve(padded, axis), 0, (size + 1) // 2, axis=axis)
    return x


def _pad(x: Array, axis: int, before: int, after: int, value: float = 0) -> Array:
    """A negative amount cuts."""
    amounts = [(before, after, 0) if a == axis else (0, 0, 0) for a in range(x.ndim)]
    return lax.pad(x, jnp.array(value, x.dtype), amounts) if before or after else x


def _shifts(x: Array, axis: int, count: int) -> list[Array]:
    size = x.shape[axis] - count + 1
    return [lax.slice_in_dim(x, start, start + size, axis=axis) for start in range(count)]


def _product(x: Array, matrix: Array) -> Array:
    return (x.reshape(-1, x.shape[-1]) @ matrix).reshape(*x.shape[:-1], -1)


def _without_stride(x: Array, kernel: Array, stride: int) -> tuple[Array, Array]:
    """The same convolution with stride 1, on blocks of `stride x stride` pixels."""
    for axis in (0, 1):
        windows = (x.shape[axis + 1] - kernel.shape[axis]) // stride + 1
        kernel = _pad(kernel, axis, 0, -kernel.shape[axis] % stride)
        x = _pad(x, axis + 1, 0, (windows - 1) * stride + kernel.shape[axis] - x.shape[axis + 1])

    def blocks(x: Array) -> Array:
        count, height, width, _ = x.shape
        x = x.reshape(count, height // stride, stride, width // stride, -1).swapaxes(2, 3)
        return x.reshape(*x.shape[:3], -1)

    flat = blocks(kernel.reshape(1, *kernel.shape[:2], -1))[0]
    return blocks(x), flat.reshape(*flat.shape[:2], -1, kernel.shape[-1])


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _halve(x: Array, axis: int) -> Array:
    """`max(x[2i], x[2i + 1], x[2i + 2])` along an axis of even size."""
    return _halve_and_choose(x, axis)[0]


def _halve_and_choose(x: Array, axis: int) -> tuple[Array, Array]:
    pairs = x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :])
    even, odd = (lax.index_in_dim(pairs, index, axis + 1, keepdims=False) for index in (0, 1))
    best = jnp.maximum(jnp.maximum(even, odd), _pad(even, axis, -1, 1, -jnp.inf))
    return best, jnp.where(even == best, 0, jnp.where(odd == best, 1, 2)).astype(x.dtype)


def _halve_backward(axis: int, choice: Array, gradient: Array) -> tuple[Array]:
    even, odd, next_even = (jnp.where(choice == index, gradient, 0) for index in range(3))
    pairs = jnp.stack([even + _pad(next_even, axis, 1, -1), odd], axis + 1)
    return (pairs.reshape(*gradient.shape[:axis], -1, *gradient.shape[axis + 1 :]),)


_halve.defvjp(_halve_and_choose, _halve_backward)
