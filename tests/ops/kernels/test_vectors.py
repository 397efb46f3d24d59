import jax
import numpy as np
import optax
import pytest

from jaxrl.ops.kernels.vectors import on_one_vector


@pytest.mark.parametrize("width", [3, 200], ids=["joined", "written"])
def test_it_steps_as_optaxs_flatten_does(width):
    rng = np.random.default_rng(0)
    shapes = {"bias": (width,), "scale": (), "weight": (width, width)}
    weights, gradients = (
        {n: np.float32(rng.normal(size=x)) for n, x in shapes.items()} for _ in "ab"
    )
    inner = optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.1, weight_decay=0.5))
    ours, theirs = (
        jax.jit(x.update)(gradients, x.init(weights), weights)
        for x in (on_one_vector(inner), optax.flatten(inner))
    )
    jax.tree.map(lambda *x: np.testing.assert_allclose(*x, 1e-5, 1e-7, strict=True), ours, theirs)
