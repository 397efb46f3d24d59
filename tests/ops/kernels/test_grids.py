import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.ops.kernels import grids
from tests.helpers import assert_close
from tests.ops.kernels.forms import assert_forms_agree


@pytest.mark.parametrize("size", [(7, 4), (2, 3), (1, 2)])
def test_every_form_equals_a_convolution_of_embeddings(size):
    rng = np.random.default_rng(0)
    codes = np.stack([rng.integers(n, size=(3, *size)) for n in (5, 2)], -1).astype(np.uint8)
    shapes = [(5, 3), (2, 1), (3, 3, 4, 6), (3, 3, 6, 2)]
    weights = [np.float32(rng.normal(0, 0.5, shape)) for shape in shapes]

    def ours(*weights):
        x = grids.elu(grids.halve_codes(jnp.asarray(codes), weights[:2], weights[2]))
        return grids.halve(x, weights[3])

    def halve(x, kernel):
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (2, 2), [(1, 1)] * 2, None, None, layout)

    embedded = np.concatenate([weights[k][codes[..., k]] for k in range(2)], -1)
    expected = halve(jax.nn.elu(halve(embedded, weights[2])), weights[3])
    assert_close(assert_forms_agree(ours, *weights, tolerance=1e-4), expected, 1e-4)


def test_elu_has_the_slope_of_jaxs():
    x = jnp.linspace(-3, 3, 8)
    assert_close(*(jax.vmap(jax.value_and_grad(elu))(x) for elu in (grids.elu, jax.nn.elu)))
