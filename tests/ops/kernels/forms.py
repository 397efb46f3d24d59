import jax
import jax.numpy as jnp

from jaxrl.ops.kernels.forms import forced
from tests.helpers import assert_close


def assert_forms_agree(function, *arrays, tolerance=1e-5, distinct=2):
    """In the values of `function`, and the gradients of its float results."""

    def objective(*arrays):
        results = function(*arrays)
        floats = [x for x in jax.tree.leaves(results) if x.dtype == jnp.float32]
        return sum((jnp.sin(jnp.arange(1, x.size + 1)) * x.ravel()).sum() for x in floats), results

    found, programs = [], set()
    for form in ("plain", "accelerator", "auto"):
        with forced(form):
            both = jax.grad(objective, range(len(arrays)), has_aux=True)
            lowered = jax.jit(both).lower(*arrays)
            found.append(lowered.compile()(*arrays))
            programs.add(len(lowered.as_text().splitlines()))
    assert len(programs) >= distinct
    for other in found[1:]:
        assert_close(other, found[0], tolerance)
    return found[0][1]
