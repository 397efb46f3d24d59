"""Drawn layers, and the native form beside a float64 one in NumPy that shares nothing with it.

As a program, it runs some of them with whatever build `CXX` gives.
"""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.ops.kernels.convolution import convolve, dense, has_native_form
from jaxrl.ops.kernels.images import Layer
from jaxrl.ops.kernels.native import primitives

# Size, stride and channels. The first five take Winograd's method.
FILTERS = [(3, 1, 16), (3, 1, 48), (4, 2, 8), (8, 4, 4), (6, 2, 8), (3, 1, 3), (5, 2, 7), (1, 1, 1)]


def drawn(seed):
    rng = np.random.default_rng(seed)
    size, stride, channels = FILTERS[seed % len(FILTERS)]
    layer = Layer(stride, str(rng.choice(["SAME", "VALID"])), *(rng.random(2) < 0.5).tolist())
    sides = rng.integers(size if layer.padding == "VALID" else 1, 14 + 3 * stride, 2)
    outputs = 16 * rng.integers(1, 4)
    shapes = [(rng.integers(1, 30), *sides, channels), (size, size, channels, outputs), (outputs,)]
    return layer, [rng.normal(size=shape).astype("f") for shape in shapes]


def windows(x, size, stride, is_same, fill):
    """Each tap's view of a padded copy of `x`, and the view of `x` itself."""
    counts = [-(-(n if is_same else n - size + 1) // stride) for n in x.shape[1:3]]
    extra = [max((c - 1) * stride + size - n, 0) for c, n in zip(counts, x.shape[1:3], strict=True)]
    padded = np.pad(
        x, [(0, 0), *((n // 2, n - n // 2) for n in extra), (0, 0)], constant_values=fill
    )
    taps = np.ndindex(size, size)
    views = {(i, j): padded[:, i::stride, j::stride][:, : counts[0], : counts[1]] for i, j in taps}
    return views, padded[:, extra[0] // 2 :, extra[1] // 2 :][:, : x.shape[1], : x.shape[2]]


def expected(layer, x, kernel, bias, dy):
    """The result, and the gradients. No gradient goes to a window whose greatest is nearly tied."""
    where = (len(kernel), layer.stride, layer.padding == "SAME", 0)
    taps, _ = windows(np.float64(x.clip(0) if layer.rectifies else x), *where)
    y = sum(view @ kernel[tap] for tap, view in taps.items()) + bias
    d_out = dy
    if layer.pools:
        (d_taps, d_out), choices = windows(0 * y, 3, 2, True, 0), windows(y, 3, 2, True, -np.inf)[0]
        *_, second, y = np.sort(list(choices.values()), 0)
        dy *= y - second > 1e-2
        for tap, view in d_taps.items():
            view += dy * (choices[tap] == y)
    d_taps, dx = windows(np.zeros(x.shape), *where)
    for tap, view in d_taps.items():
        view += d_out @ kernel[tap].T
    d_kernel = [np.tensordot(view, d_out, ([0, 1, 2],) * 2) for view in taps.values()]
    dx = dx * (x > 0) if layer.rectifies else dx
    return y, dx, np.reshape(d_kernel, kernel.shape), d_out.sum((0, 1, 2))


def check_bits(seed):
    rng = np.random.default_rng(seed)
    count, inputs, outputs = rng.integers(1, 9), rng.integers(128, 300), 16 * rng.integers(1, 11)
    x = rng.random((count, inputs)) < rng.choice([0, 0.1, 0.5, 1])
    weight, bias, dy = (
        rng.normal(size=s).astype("f") for s in [(outputs, inputs), outputs, (count, outputs)]
    )

    @jax.jit
    def both(x, *weights):
        y, pull_back = jax.vjp(lambda *weights: dense(x, *weights), *weights)
        return y, *pull_back(dy)

    assert "jaxrl_backward" in both.lower(x, weight, bias).as_text()
    for found, exact in zip(
        both(x, weight, bias), [x @ weight.T + bias, dy.T @ x, dy.sum(0)], strict=True
    ):
        np.testing.assert_allclose(found, exact, 0, 1e-4)


def check(seed):
    layer, arrays = drawn(seed)
    assert has_native_form() and primitives.suits(layer, *arrays[:2])

    @jax.jit
    def both(dy, *arrays):
        y, pull_back = jax.vjp(lambda *x: convolve(layer, *x), *arrays)
        return y, *pull_back(dy)

    @jax.jit
    def in_groups(dy, x, *weights):
        """Each image has weights of its own, which need no gradient."""
        weights = [jnp.stack([each] * len(x)) for each in weights]
        y, pull_back = jax.vjp(
            lambda x: jax.vmap(partial(convolve, layer))(x, *weights), x[:, None]
        )
        return y[:, 0], pull_back(dy[:, None])[0][:, 0]

    check_bits(seed)
    shape = jax.eval_shape(layer.by_xla, *arrays).shape
    dy = np.random.default_rng(seed).normal(size=shape).astype("f")
    wanted = expected(layer, *arrays, dy)
    results = (*both(dy, *map(jnp.array, arrays)), *in_groups(dy, *arrays))
    for found, exact in zip(results, (*wanted, *wanted[:2]), strict=True):
        np.testing.assert_allclose(found, exact, 0, 1e-4 * abs(exact).max(), err_msg=str(layer))


if __name__ == "__main__":
    for seed in range(int(sys.argv[1])):
        check(seed)
    print("agreed")
