import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.ops.kernels.choices import log_softmax, sum_choices
from tests.helpers import assert_close


@pytest.mark.usefixtures("both_forms")
@pytest.mark.parametrize("size", [1, 2, 8, 9])
def test_they_and_their_gradients_are_jaxs_with_large_and_impossible_choices(size):
    logits, weights = np.float32(np.random.default_rng(size).normal(size=(2, 3, 4, size)))
    logits[0] += 1000
    logits[1, :, 1:] -= 200
    logits[2, :, :-1] = -np.inf

    def results(normalize, add):
        def total(x):
            return add(jnp.exp(normalize(x)) * weights).sum()

        return jax.jit(lambda x: (normalize(x), add(weights), jax.grad(total)(x)))(logits)

    assert_close(
        results(log_softmax, sum_choices), results(jax.nn.log_softmax, lambda x: x.sum(-1))
    )
