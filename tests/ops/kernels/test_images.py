from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.ops.kernels.convolution import convolve
from jaxrl.ops.kernels.images import Layer
from tests.ops.kernels.forms import assert_forms_agree

RNG = np.random.default_rng(0)


def max_pool(x):
    same = jnp.eye(x.shape[-1])
    return convolve(Layer(1, "SAME", pools=True), x, same[None, None], 0 * same[0])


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
def test_convolution_matches_xla(image, kernel, stride, padding):
    x, weights = (RNG.normal(size=s).astype("f") for s in ((2, *image, kernel[2]), kernel))
    layer, bias = partial(convolve, Layer(stride, padding)), weights[0, 0, 0]
    assert_forms_agree(layer, x, weights, bias, tolerance=1e-4)


@pytest.mark.parametrize("image", [(8, 6), (7, 5), (1, 2)])
def test_pooling_matches_xla(image):
    x = RNG.normal(size=(2, *image, 3)).astype("f") - 3
    assert_forms_agree(max_pool, x)


@pytest.mark.parametrize("channels", [1, 16], ids=["products", "native"])
def test_a_tie_gets_its_gradient_once(channels):
    gradient = jax.grad(lambda x: max_pool(x).sum())(jnp.ones((1, 4, 4, channels)))
    assert gradient[0, ..., 0].tolist() == [[1, 0, 1, 0], [0] * 4] * 2
