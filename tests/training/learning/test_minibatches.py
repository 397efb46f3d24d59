import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import chisquare

from jaxrl.training.learning.minibatches import permutations, take
from tests.helpers import KEY


@pytest.mark.parametrize("size", [1, 2, 7, 512, 100_003])
def test_an_order_visits_every_sequence_once(size):
    assert (np.sort(permutations(KEY, 3, size)) == np.arange(size)).all()


@pytest.mark.parametrize("size", [2, 4, 5])
def test_all_orders_are_equally_likely(size):
    _, counts = np.unique(permutations(KEY, 24_000, size), axis=0, return_counts=True)
    assert len(counts) == np.prod(range(1, size + 1))
    assert chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("distance", [1, 4, 256])
def test_neighbouring_rows_fall_into_minibatches_independently(distance):
    minibatch = np.argsort(permutations(KEY, 8000, 512)) // 128
    pairs = 4 * minibatch[:, 0] + minibatch[:, distance]
    assert chisquare(np.bincount(pairs)).pvalue > 1e-3


def test_take_gives_whole_rollouts_or_single_rows():
    rows, chosen = jnp.arange(6).reshape(2, 3), jnp.array([2, 0])
    assert take(rows, chosen, recurrent=True).tolist() == [[2, 0], [5, 3]]
    assert take(rows, chosen + 3, recurrent=False).tolist() == [[5, 3]]
