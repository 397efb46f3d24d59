import jax
import pytest

from jaxrl.ops.kernels.threefry import UNROLLED
from tests.helpers import assert_same


@pytest.mark.parametrize("seed", [0, 1, 2**32 - 1])
def test_every_draw_equals_that_of_jaxs_default_generator(seed):
    def draws(key):
        return (
            jax.random.key_data(jax.random.split(key, (2, 3))),
            jax.random.key_data(jax.random.fold_in(key, 77)),
            [jax.random.bits(key, (5, 3), f"uint{width}") for width in (8, 16, 32)],
            jax.vmap(jax.random.uniform)(jax.random.split(key, 3)),
        )

    assert_same(draws(jax.random.key(seed, impl=UNROLLED)), draws(jax.random.key(seed)))


def test_64_bit_draws_are_equal_too():
    with jax.enable_x64(True):
        keys = jax.random.key(3, impl=UNROLLED), jax.random.key(3)
        assert_same(*(jax.random.bits(key, (4,), "uint64") for key in keys))


def test_the_tests_native_draws_are_jaxs_own():
    def draws(key):
        return jax.vmap(lambda key: jax.random.bits(key, (5, 3)))(jax.random.split(key, 4))

    key, jitted = jax.random.PRNGKey(7), jax.jit(draws)
    exported = jax.export.export(jitted)(key)
    assert "@threefry(" not in exported.mlir_module().replace("@threefry2x32", "")
    assert "custom_call @threefry" in jitted.lower(key).as_text()
    assert_same(jitted(key), exported.call(key))
