import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrl.ops.kernels.conv_lstm import conv_lstm
from tests.helpers import assert_close

FIRST = np.array([[False, True], [False, False], [True, False]])


def plain(state, x, first, input_kernel, hidden_kernel, bias):
    kernel, outputs = jnp.concatenate([input_kernel, hidden_kernel], 2), []
    for x_t, first_t in zip(x, first, strict=True):
        c, h = (jnp.where(first_t[:, None, None, None], 0, part) for part in state)
        both, layout = jnp.concatenate([x_t, h], -1), ("NHWC", "HWIO", "NHWC")
        gates = lax.conv_general_dilated(both, kernel, (1, 1), "SAME", None, None, layout)
        i, f, g, o = jnp.split(gates + bias, 4, -1)
        c = lax.logistic(f) * c + lax.logistic(i) * jnp.tanh(g)
        state = (c, lax.logistic(o) * jnp.tanh(c))
        outputs.append(state[1])
    return state, jnp.stack(outputs)


@pytest.mark.parametrize("width", [3, 16, 80], ids=["products", "native", "gate by gate"])
def test_values_and_gradients_equal_a_plain_loops(width, both_forms):
    rng, frame = np.random.default_rng(0), (2, 7, 4, width)
    shapes = [frame, frame, (3, *frame), *[(3, 3, width, 4 * width)] * 2, (4 * width,)]
    arrays = [np.float32(rng.normal(0, 0.5 / width**0.5, shape)) for shape in shapes]

    def run(function):
        def total(c, h, x, *weights):
            state, outputs = function((c, h), x, jnp.asarray(FIRST), *weights)
            return jnp.sin(3 * outputs + 1).sum() + jnp.square(state[0]).sum(), outputs

        return jax.jit(jax.grad(total, range(6), has_aux=True))(*arrays)

    assert_close(run(conv_lstm), run(plain), 3e-4)
