import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxrl.ops.kernels import optimizers
from jaxrl.ops.kernels.native import building
from tests.helpers import assert_same, member


def rate(count):
    return 0.1 / (1 + count)


# Ours from the limit on the norm, and Optax's own.
KINDS = {
    "adam": (lambda x: optimizers.adam(rate, 0.8, 0.01, x), optax.adam(rate, 0.8, eps=0.01)),
    "adamw": (
        lambda x: optimizers.adam(rate, 0.0, 0.01, x, 0.5),
        optax.adamw(rate, 0.0, eps=0.01, weight_decay=0.5),
    ),
    "rmsprop": (
        lambda x: optimizers.rmsprop(rate, 0.01, x, as_tensorflow=False),
        optax.rmsprop(rate, 0.99, 0.01, eps_in_sqrt=False),
    ),
    "tensorflow": (
        lambda x: optimizers.rmsprop(rate, 0.01, x, as_tensorflow=True),
        optax.rmsprop(rate, 0.99, 0.01, initial_scale=1.0),
    ),
}


def drawn(width, *leading):
    rng = np.random.default_rng(len(leading))
    shapes = {"bias": (width,), "scale": (), "weight": (width, width)}
    return {name: np.float32(rng.normal(size=(*leading, *x))) for name, x in shapes.items()}


def stepping(optimizer, weights):
    """From the gradients of several steps to the last state, and the changes."""

    def steps(gradients):
        def step(state, gradients):
            return optimizer.update(gradients, state, weights)[::-1]

        return jax.lax.scan(step, optimizer.init(weights), gradients)

    return jax.jit(steps)


def reference(kind, max_norm):
    return optax.flatten(optax.chain(optax.clip_by_global_norm(max_norm), KINDS[kind][1]))


def assert_agrees(ours, theirs):
    jax.tree.map(lambda *x: np.testing.assert_allclose(*x, 1e-4, 1e-6, strict=True), ours, theirs)


@pytest.mark.parametrize("kind", KINDS)
def test_each_is_optaxs_own_natively_and_in_an_export(kind):
    weights, gradients = drawn(3), drawn(3, 4)
    norms = np.sqrt(sum((x.reshape(4, -1) ** 2).sum(1) for x in gradients.values()))
    limit = float(np.median(norms))  # It clips half of the steps.
    ours = stepping(KINDS[kind][0](limit), weights)
    assert "jaxrl_dense_descend" in ours.lower(gradients).as_text()
    wanted = stepping(reference(kind, limit), weights)(gradients)
    assert_agrees(ours(gradients), wanted)
    assert_agrees(jax.export.export(ours)(gradients).call(gradients), wanted)


@pytest.mark.parametrize("limit", [math.inf, 50.0])
def test_mapped_runs_of_many_weights_each_have_the_bits_of_one_alone(limit):
    weights, gradients = drawn(401), drawn(401, 2, 3)
    ours, second = stepping(KINDS["adam"][0](limit), weights), member(gradients, 1)
    assert_agrees(ours(second), stepping(reference("adam", limit), weights)(second))
    assert_same(member(jax.vmap(ours)(gradients), 1), ours(second))


def test_a_step_can_be_differentiated():
    def slope(build):
        def size(limit, gradients):
            return optax.tree.norm(stepping(build(limit), drawn(3))(gradients)[1])

        return jax.jit(jax.grad(size, (0, 1)))(3.5, drawn(3, 4))

    assert_agrees(slope(KINDS["adam"][0]), slope(lambda limit: reference("adam", limit)))


def test_a_step_leaves_its_arguments_as_they_were():
    optimizer, gradients = KINDS["adam"][0](1.0), jax.device_put(drawn(3))
    optimizer.update(gradients, state := optimizer.init(gradients))
    assert_agrees((gradients, state), (drawn(3), optimizer.init(gradients)))


def test_a_gradient_that_is_not_finite_spoils_the_step():
    optimizer = KINDS["adam"][0](1.0)
    gradients = {"w": jnp.array([1.0, jnp.nan])}
    assert np.isnan(optimizer.update(gradients, optimizer.init(gradients))[0]["w"]).all()


@pytest.mark.parametrize("wrong", [{"rule": 6}, {"mean": 4}, {"square": 6}, {"gradient": 3}])
def test_the_library_refuses_other_shapes(wrong):
    def call(**changes):
        sizes = {"rule": 7, "mean": 5, "square": 5, "gradient": 5} | changes
        rule, *arrays = (np.ones((1, x), "f") for x in sizes.values())
        function = jax.ffi.ffi_call("jaxrl_dense_descend", arrays)
        return jax.block_until_ready(function(rule, *arrays, options=np.array([1, 2], np.int64)))

    assert building.is_available("dense")
    call()
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="cannot take these shapes"):
        call(**wrong)
