"""A convolutional LSTM with 3x3 kernels (Shi et al., 2015), without peepholes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxrl.ops.kernels.convolution import MOST_WEIGHTS, convolve, is_native
from jaxrl.ops.kernels.forms import by_platform
from jaxrl.ops.kernels.images import Layer, by_xla

State = tuple[Float[Array, "B H W C"], Float[Array, "B H W C"]]  # cell and output
Convolution = Callable[[Array], Callable[[Array], Array]]  # from a kernel

_LAYER = Layer(1, "SAME")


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

    # For a small kernel, it is quicker that each step gives its share of the gradient.
    on_cpu = _scan if is_native(_LAYER, state[1], hidden_kernel) else _recur
    return by_platform(partial(unroll, _plain), cpu=partial(unroll, _for_cpu, on_cpu))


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


def _for_cpu(kernel: Array) -> Callable[[Array], Array]:
    """A kernel that is too large for one native layer is taken as one layer for each gate."""
    kernels = jnp.stack(jnp.split(kernel, 1 if kernel.size <= MOST_WEIGHTS else 4, -1))
    each = jax.vmap(partial(convolve, _LAYER), (None, 0, None))
    return lambda x: jnp.concatenate(each(x, kernels, jnp.zeros_like(kernels[0, 0, 0, 0])), -1)
