import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.kernels import images
from tests.kernels.forms import assert_forms_agree

RNG = np.random.default_rng(0)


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
    assert_forms_agree(lambda *x: images.convolve(*x, stride, padding), x, weights, tolerance=1e-4)


@pytest.mark.parametrize("image", [(8, 6), (7, 5), (1, 2)])
def test_pooling_matches_xla(image):
    x = RNG.normal(size=(2, *image, 3)).astype("f") - 3
    assert_forms_agree(images.max_pool, x)


def test_a_tie_gets_its_gradient_once():
    gradient = jax.grad(lambda x: images.max_pool(x).sum())(jnp.ones((1, 4, 4, 1)))
    assert gradient[0, ..., 0].tolist() == [[1, 0, 1, 0], [0] * 4] * 2
