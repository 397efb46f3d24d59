import jax
import numpy as np
import pytest
from scipy import stats

import jaxrl
from jaxrl.ops.kernels.first_weights import light_key

SIZE = 4096


@jax.jit
def draws(keys):
    """From each key itself, and from those that Flax or an initialiser might derive from it."""

    def of(key):
        key, fold = light_key(key), jax.random.fold_in
        derived = [key, fold(key, 0), fold(fold(key, 0), 0), fold(key, 2**32 - 1)]
        derived += [fold(fold(key, 1), 2), fold(fold(key, 2), 1), *jax.random.split(key, 3)[1:]]
        return jax.numpy.stack([jax.random.normal(x, (SIZE,)) for x in derived])

    return jax.vmap(of)(keys).reshape(-1, SIZE)


@pytest.mark.parametrize("word", [0, 1])
def test_neighbouring_keys_and_layers_draw_independent_normal_numbers(word):
    data = np.zeros((8, 2), np.uint32)
    data[:, word] = range(8)
    rows = np.asarray(draws(jax.random.wrap_key_data(data)), np.float64)
    assert stats.kstest(rows.ravel(), "norm").pvalue > 1e-3
    for shift in (0, 1, 2, 64):  # One row must not be another's, a little further on.
        together = rows @ np.roll(rows, shift, 1).T / SIZE - np.eye(len(rows)) * (shift == 0)
        assert abs(together[~np.eye(len(rows), dtype=bool) | (shift > 0)]).max() < 5 / SIZE**0.5


def test_64_bit_draws_fill_every_bit():
    with jax.enable_x64(True):
        bits = np.asarray(jax.random.bits(light_key(jax.random.key(0)), (SIZE,), "uint64"))
    shares = np.unpackbits(bits.view(np.uint8)).reshape(SIZE, 64).mean(0)
    assert abs(shares - 0.5).max() < 0.04


def test_a_deeper_network_adds_no_threefry_draws():
    def count(sizes):
        train = jaxrl.a2c.make_train(jaxrl.a2c.Config(hidden_sizes=sizes))
        return jax.jit(train).lower(jax.random.key(0)).as_text().count("threefry")

    assert count((8,)) == count((8, 4, 2))
