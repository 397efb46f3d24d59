import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.ops.kernels.orthogonal import orthogonal


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (7, 7), (5, 64), (64, 5)], ids=str)
def test_it_is_jaxs_own_up_to_rounding_when_mapped_and_in_an_export(shape):
    keys = jax.random.split(jax.random.key(0), 3)
    ours = jax.jit(lambda key: orthogonal(1.5, key, shape, jnp.float32))
    theirs = jax.jit(lambda key: jax.nn.initializers.orthogonal(1.5, column_axis=0)(key, shape))
    assert "jaxrl_dense_orthogonal" in ours.lower(keys[0]).as_text()
    wanted = np.stack([theirs(key) for key in keys])
    np.testing.assert_allclose(jax.vmap(ours)(keys), wanted, 0, 1e-5)
    np.testing.assert_allclose(jax.export.export(ours)(keys[0]).call(keys[0]), wanted[0], 0, 1e-5)
