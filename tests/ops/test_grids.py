import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.ops import grids
from jaxrl.ops.sparse import update_if
from tests.helpers import assert_close


@pytest.mark.parametrize("size", [(7, 4), (2, 3), (1, 2)])
def test_the_cpu_forms_equal_xlas_convolution(size, monkeypatch):
    rng = np.random.default_rng(0)
    codes = np.stack([rng.integers(n, size=(3, *size)) for n in (5, 2)], -1).astype(np.uint8)
    shapes = [(5, 3), (2, 1), (3, 3, 4, 6), (3, 3, 6, 2)]
    weights = [np.float32(rng.normal(0, 0.5, shape)) for shape in shapes]

    def run(elu):
        def total(weights):
            x = elu(grids.halve_codes(jnp.asarray(codes), weights[:2], weights[2]))
            return jnp.sin(grids.halve(x, weights[3])).sum()

        return jax.jit(jax.value_and_grad(total))(weights)

    ours = run(grids.elu)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert_close(ours, run(jax.nn.elu), 1e-4)


@pytest.mark.parametrize("count", [5, 62])
def test_an_update_under_vmap_runs_only_where_it_is_needed(count):
    calls, x = [], np.arange(count, dtype=np.float32)

    def scaled(x, factor):
        jax.debug.callback(calls.append, x)
        return x * factor

    update = jax.vmap(lambda needed, x: update_if(needed, x, scaled, x, jnp.float32(10)))
    needed = x % 31 == 3
    assert_close(jax.jit(update)(needed, x), np.where(needed, 10 * x, x))
    jax.effects_barrier()
    assert sorted(map(float, calls)) == x[needed].tolist()
