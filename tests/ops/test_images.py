import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.ops import images
from tests.helpers import assert_close

RNG = np.random.default_rng(0)


def on_both_backends(function, monkeypatch, *arrays):
    """Results and gradients of the CPU's version, and of XLA's own operation."""

    def measure():
        def both(*arrays):
            result, pull_back = jax.vjp(function, *arrays)
            return result, pull_back(jnp.sin(jnp.arange(result.size)).reshape(result.shape))

        return jax.jit(both)(*arrays), str(jax.make_jaxpr(both)(*arrays))

    ours, our_program = measure()
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    theirs, their_program = measure()
    assert our_program != their_program
    return ours, theirs


@pytest.mark.parametrize(
    ("image", "kernel", "stride", "padding"),
    [
        ((7, 6), (3, 3, 5, 4), 1, "SAME"),
        ((7, 6), (3, 3, 1, 8), 1, "SAME"),
        ((7, 6), (3, 2, 5, 4), 1, "VALID"),
        ((21, 20), (8, 8, 2, 3), 4, "VALID"),
        ((9, 8), (3, 3, 2, 3), 2, "SAME"),
        ((9, 8), (1, 2, 2, 3), 3, "VALID"),
    ],
)
def test_convolution_matches_xla(image, kernel, stride, padding, monkeypatch):
    x, weights = (RNG.normal(size=s).astype("f") for s in ((2, *image, kernel[2]), kernel))
    results = on_both_backends(
        lambda x, weights: images.convolve(x, weights, stride, padding), monkeypatch, x, weights
    )
    assert_close(*results, 1e-4)


@pytest.mark.parametrize("image", [(8, 6), (7, 5), (1, 2)])
def test_pooling_matches_xla(image, monkeypatch):
    x = RNG.normal(size=(2, *image, 3)).astype("f") - 3
    assert_close(*on_both_backends(images.max_pool, monkeypatch, x))


def test_a_tie_gets_its_gradient_once():
    gradient = jax.grad(lambda x: images.max_pool(x).sum())(jnp.ones((1, 4, 4, 1)))
    assert gradient[0, ..., 0].tolist() == [[1, 0, 1, 0], [0] * 4] * 2
