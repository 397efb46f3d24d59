"""Drawn layers, and the native form beside a float64 one in NumPy that shares nothing with it.

As a program, it runs some of them with whatever build `CXX` gives, or only the dense ones.
"""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.ops.kernels import optimizers
from jaxrl.ops.kernels.convolution import convolve, is_native
from jaxrl.ops.kernels.dense import ACTIVATIONS, dense
from jaxrl.ops.kernels.images import Layer
from jaxrl.ops.kernels.orthogonal import orthogonal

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


def check_dense(seed):
    """Two groups. A fourth have booleans, and every seventh has rows for several threads."""
    rng = np.random.default_rng(seed)
    is_bits, activation = seed % 4 == 3, ACTIVATIONS[seed % 3]
    inputs = rng.integers(1, 700) if is_bits else rng.choice([1, 3, 23, 16, 64, 80])
    outputs, rows = rng.choice([1, 2, 4, 5, 16, 37, 64, 144]), rng.choice([1, 3, 8, 97, 200])
    if seed % 7 == 0:
        inputs, outputs, rows = (
            *rng.choice([97, 112, 128], 2),
            rng.integers(1500, 1700) * 4**is_bits,
        )
    shapes = [(rows, inputs), (outputs, inputs), (outputs,), (rows, outputs)]
    x, weight, bias, dy = (rng.normal(size=(2, *shape)).astype("f") for shape in shapes)
    x = x > rng.choice([-9, 0, 1.3, 9]) if is_bits else x / np.float32(inputs**0.5)

    @jax.jit
    def both(dy, *arrays):
        layer = jax.vmap(partial(dense, activation=activation))
        y, pull_back = jax.vjp(layer, *arrays)
        _, to_bias = jax.vjp(partial(layer, *arrays[:2]), arrays[2])
        dx, *others = pull_back(dy)
        return y, *others, *to_bias(dy), *[dx] * (not is_bits)

    z = np.float64(x) @ weight.mT + bias[:, None]
    dy *= abs(z) > 1e-3  # where rounding decides a ReLU
    y, slope = [(z, 1), (np.tanh(z), np.cosh(z) ** -2), (z.clip(0), z > 0)][seed % 3]
    dz = np.float64(dy) * slope
    wanted = [y, dz.mT @ x, dz.sum(1), dz.sum(1), *[dz @ weight] * (not is_bits)]
    assert "jaxrl_dense_backward" in both.lower(dy, x, weight, bias).as_text()
    for found, exact in zip(both(dy, x, weight, bias), wanted, strict=True):
        np.testing.assert_allclose(found, exact, 0, 2e-5 * max(abs(exact).max(), 1))
    first = orthogonal(3.0, jax.random.key(seed), (int(outputs), int(inputs)), jnp.float32)
    np.testing.assert_allclose(np.linalg.svdvals(first), 3, 1e-5)


def check(seed):
    layer, arrays = drawn(seed)
    assert is_native(layer, *arrays[:2])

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

    shape = jax.eval_shape(layer.by_xla, *arrays).shape
    dy = np.random.default_rng(seed).normal(size=shape).astype("f")
    wanted = expected(layer, *arrays, dy)
    results = (*both(dy, *map(jnp.array, arrays)), *in_groups(dy, *arrays))
    for found, exact in zip(results, (*wanted, *wanted[:2]), strict=True):
        np.testing.assert_allclose(found, exact, 0, 1e-4 * abs(exact).max(), err_msg=str(layer))


def check_first_step():
    """Adam's is the sign of the gradient. The largest array takes several threads."""
    gradients = [np.float32(np.arange(size) % 2 - 0.5) for size in (1, 17, 150_001)]
    adam = optimizers.adam(lambda _: 2.0, 0.9, 1e-12, 1.0)
    changes, _ = jax.jit(lambda x: adam.update(x, adam.init(x)))(gradients)
    np.testing.assert_allclose(np.concatenate(changes), -4 * np.concatenate(gradients), 1e-4)


if __name__ == "__main__":
    check_first_step()
    for seed in range(int(sys.argv[1])):
        check_dense(seed)
        if "dense" not in sys.argv:
            check(seed)
    print("agreed")
