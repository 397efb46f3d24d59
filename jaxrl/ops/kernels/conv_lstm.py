"""A convolutional LSTM with 3x3 kernels (Shi et al., 2015), without peepholes.

On a CPU they are native layers. Those that are too wide for that still use Winograd's F(4x4, 3x3)
(Lavin and Gray, 2016), which takes a quarter of the multiplications and rounds to about 1e-5.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxrl.ops.kernels.convolution import convolve, is_native
from jaxrl.ops.kernels.forms import by_platform
from jaxrl.ops.kernels.images import Layer, by_products, by_xla

State = tuple[Float[Array, "B H W C"], Float[Array, "B H W C"]]  # cell and output
Convolution = Callable[[Array], Callable[[Array], Array]]  # from a kernel

_LAYER = Layer(1, "SAME")
_LEAST_CHANNELS = 64  # With fewer, the transforms cost more than they save.

# From polynomials at 0, 1, -1, 2, -2 and infinity.
_POINTS = np.array([0, 1, -1, 2, -2])


def _evaluation(degrees: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, degrees, increasing=True), np.eye(degrees)[-1]])


_KERNEL, _OUTPUT, _INPUT = _evaluation(3), _evaluation(4).T, np.linalg.inv(_evaluation(6)).T


def conv_lstm(
    state: State,
    x: Float[Array, "T B H W I"],
    first: Bool[Array, "T B"],
    input_kernel: Float[Array, "3 3 I G"],
    hidden_kernel: Float[Array, "3 3 C G"],
    bias: Float[Array, "G"],
) -> tuple[State, Float[Array, "T B H W C"]]:
    """The `G = 4 C` gates are input, forget, candidate and output. `first` forgets the state."""

    def unroll(form: Convolution, recur: Any = _recur) -> tuple[State, Array]:
        gates = form(input_kernel)(x.reshape(-1, *x.shape[2:])) + bias
        return recur(form, hidden_kernel, first, state, gates.reshape(*x.shape[:-1], -1))

    if is_native(_LAYER, state[1], hidden_kernel):
        cpu = partial(unroll, _native, _scan)  # Each step gives the kernel's gradient anyway.
    else:
        cpu = partial(unroll, _for_cpu)
    return by_platform(partial(unroll, _plain), cpu=cpu)


def _scan(form: Convolution, kernel: Array, first: Array, state: State, gates: Array) -> Any:
    convolution = form(kernel)

    def step(state: State, row: tuple[Array, Array]) -> tuple[State, Array]:
        cell, output = (_forgotten(x, row[0]) for x in state)
        enter, keep, new, show = jnp.split(row[1] + convolution(output), 4, -1)
        cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(enter) * jnp.tanh(new)
        output = jax.nn.sigmoid(show) * jnp.tanh(cell)
        return (cell, output), output

    return lax.scan(step, state, (first, gates))


def _forward(form: Convolution, kernel: Array, first: Array, state: State, gates: Array) -> Any:
    result, pull_back = jax.vjp(partial(_scan, form, kernel, first), state, gates)
    before = _forgotten(jnp.concatenate([state[1][None], result[1][:-1]]), first)
    return result, (pull_back, kernel, before)


def _backward(form: Convolution, saved: Any, gradient: Any) -> tuple[Any, ...]:
    """The kernel's gradient is one product over all steps, and not a sum of small ones."""
    pull_back, kernel, before = saved
    state, gates = pull_back(gradient)
    before, flat = (x.reshape(-1, *x.shape[2:]) for x in (before, gates))
    (kernel,) = jax.vjp(lambda kernel: form(kernel)(before), kernel)[1](flat)
    return kernel, None, state, gates


_recur = jax.custom_vjp(_scan, nondiff_argnums=(0,))
_recur.defvjp(_forward, _backward)


def _forgotten(images: Array, first: Array) -> Array:
    return jnp.where(first[..., None, None, None], 0, images)


def _plain(kernel: Array) -> Callable[[Array], Array]:
    return lambda x: by_xla(x, kernel, 1, "SAME")


def _native(kernel: Array) -> Callable[[Array], Array]:
    return lambda x: convolve(_LAYER, x, kernel, jnp.zeros_like(kernel[0, 0, 0]))


def _for_cpu(kernel: Array) -> Callable[[Array], Array]:
    if kernel.shape[2] < _LEAST_CHANNELS or kernel.dtype != jnp.float32:
        return lambda x: by_products(x, kernel, 1, "SAME")
    spectrum = _in_two_axes(_KERNEL) @ kernel.reshape(9, -1)
    return partial(_winograd, spectrum.reshape(36, *kernel.shape[2:]))


def _winograd(spectrum: Float[Array, "36 C O"], x: Float[Array, "N H W C"]) -> Array:
    count, height, width, channels = x.shape
    rows, columns = _tiling(height), _tiling(width)
    x = jnp.einsum("arh,nhwc->arnwc", rows, x)
    x = jnp.einsum("bsw,arnwc->abnrsc", columns, x).reshape(36, -1, channels)
    y = _in_two_axes(_OUTPUT) @ (x @ spectrum).reshape(36, -1)
    y = y.reshape(4, 4, count, rows.shape[1], columns.shape[1], -1).transpose(2, 3, 0, 4, 1, 5)
    return y.reshape(count, 4 * rows.shape[1], 4 * columns.shape[1], -1)[:, :height, :width]


def _in_two_axes(transform: np.ndarray) -> Array:
    return jnp.asarray(np.kron(transform, transform), jnp.float32)


def _tiling(size: int) -> Float[np.ndarray, "6 tiles size"]:
    """Pad an axis, cut it into overlapping tiles of six, and transform each."""
    tiles = -(-size // 4)
    matrix = np.zeros((6, tiles, 4 * tiles + 2), np.float32)
    for tile in range(tiles):
        matrix[:, tile, 4 * tile : 4 * tile + 6] = _INPUT
    return matrix[..., 1 : size + 1]
