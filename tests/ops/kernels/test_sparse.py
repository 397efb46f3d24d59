import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.ops.kernels import sparse
from jaxrl.ops.kernels.forms import forced
from tests.helpers import assert_close
from tests.ops.kernels.forms import assert_forms_agree


@pytest.mark.parametrize("count", [5, 62])
def test_on_a_cpu_an_update_under_vmap_runs_only_where_it_is_needed(count):
    calls, x = [], np.arange(count, dtype=np.float32)

    def scaled(x, factor):
        jax.debug.callback(calls.append, x)
        return x * factor

    update = jax.vmap(lambda needed, x: sparse.update_if(needed, x, scaled, x, jnp.float32(10)))
    needed = x % 31 == 3
    assert_close(jax.jit(update)(needed, x), np.where(needed, 10 * x, x))
    jax.effects_barrier()
    assert sorted(map(float, calls)) == x[needed].tolist()


@pytest.mark.parametrize("form", ["auto", "accelerator"])
@pytest.mark.parametrize("share", [0, 0.1, 1])
def test_the_needed_rows_of_mapped_runs_are_replaced_and_no_others(form, share):
    x = np.random.default_rng(0).random((3, 70), np.float32)

    def all_three(x):
        return (
            sparse.replace_rows(x < share, x, lambda: -x),
            sparse.update_rows(x < share, x, lambda rows: -x[rows]),
            jax.vmap(lambda x: sparse.update_if(x < share, x, jnp.negative, x))(x),
        )

    with forced(form):
        assert_close(jax.jit(jax.vmap(all_three))(x), (np.where(x < share, -x, x),) * 3)


def test_replacing_has_one_gradient_and_on_a_cpu_stays_a_branch_under_vmap():
    def replace(x):
        return sparse.replace_rows(x > 2, x, lambda: x**2)

    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert_forms_agree(jax.vmap(replace), x)
    assert "conditional" in jax.jit(jax.vmap(replace)).lower(x).compile().as_text()


def test_a_mapped_run_repeats_only_if_it_needs_to_itself(both_forms):
    def counted(needed):
        return sparse.repeat_if(needed, 3, lambda _, total, is_on: total + is_on, jnp.int32(0))

    needed = jnp.array([[True, False], [False, False]])
    assert [jax.jit(counted)(x) for x in needed[0]] == [3, 0]
    assert jax.jit(jax.vmap(counted))(needed[0]).tolist() == [3, 0]
    assert jax.jit(jax.vmap(jax.vmap(counted)))(needed).tolist() == [[3, 0], [0, 0]]


@pytest.mark.parametrize("unknown", [0, 1, 2, 2**32 - 1])
@pytest.mark.parametrize("size", [128, 129])
def test_a_step_in_order_is_taken_once_and_only_a_tiny_one_is_a_loop(unknown, size):
    step = jax.jit(jax.vmap(lambda x, unknown: sparse.in_order(lambda x: x + 1, x, unknown)))
    arguments = (np.zeros((2, size), "f"), np.uint32([unknown, 6]))
    assert (step(*arguments) == 1).all()
    assert ("stablehlo.while" in step.lower(*arguments).as_text()) == (size == 128)
