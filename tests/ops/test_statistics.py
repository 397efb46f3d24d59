import jax
import jax.numpy as jnp
import pytest
from hypothesis import assume, given

from jaxrl import ops
from tests.helpers import KEY, assert_close, assert_same, member
from tests.ops.cases import flags, floats

X, VALID = jnp.array([1.0, jnp.nan, 3.0]), jnp.array([True, False, True])


def test_values_worked_on_paper():
    assert ops.masked_mean(X, VALID) == 2
    assert ops.masked_mean(X, jnp.zeros(3, bool)) == 0
    assert ops.standardize(X, VALID).tolist() == [-1, 0, 1]
    assert ops.explained_variance(X / 2, X, VALID) == 0.75
    assert ops.explained_variance(X, jnp.ones(3), VALID) == 0


@given(floats((3, 5, 2)), flags((3, 5)))
def test_running_statistics_equal_those_of_all_valid_samples(batches, valid):
    assume(valid.any())
    running = ops.RunningStatistics.init((2,))
    for batch, rows in zip(batches, valid, strict=True):
        running = running.update(jnp.where(rows[:, None], batch, jnp.nan), jnp.asarray(rows))
    samples = batches[valid]
    assert_close(tuple(running), (len(samples), samples.mean(0), samples.var(0)), 1e-4)


def test_an_empty_batch_changes_nothing():
    running = ops.RunningStatistics.init()
    assert_same(running.update(X, jnp.zeros(3, bool)), running)


def test_a_large_mean_does_not_swamp_the_variance():
    running = ops.RunningStatistics.init().update(10_000 + jax.random.normal(KEY, (100, 100)))
    assert running.variance == pytest.approx(1, abs=0.05)
    assert running.normalize(jnp.array([0.0, 20_000.0]), limit=5.0).tolist() == [-5, 5]


def test_a_batch_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"must end in \(2,\)"):
        ops.RunningStatistics.init((2,)).update(jnp.zeros((4, 1)))


def test_devices_count_by_their_valid_rows():
    x, valid = jax.random.normal(KEY, (2, 4)), jnp.array([[1, 0, 0, 0], [1, 1, 0, 1]], bool)

    def reduce(x, valid, **axis):
        return (
            ops.masked_mean(x, valid, **axis),
            ops.explained_variance(x**2, x, valid, **axis),
            ops.RunningStatistics.init().update(x, valid, **axis),
        ), ops.standardize(x, valid, **axis)

    mapped, rows = jax.vmap(lambda *a: reduce(*a, axis_name="i"), axis_name="i")(x, valid)
    assert_close((member(mapped, 0), rows), reduce(x, valid))
