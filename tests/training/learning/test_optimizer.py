import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl import extend
from tests.helpers import assert_close, small


def steps(config, gradient, count=1, own=None):
    optimizer = extend.descent(config, extend.Context(None, optimizer=own)).optimizer
    gradient = {"w": jnp.array(gradient)}
    state, updates = optimizer.init(gradient), []
    for _ in range(count):
        update, state = optimizer.update(gradient, state, gradient)
        updates.append(update["w"])
    return np.array(updates)


@pytest.mark.parametrize(("anneal", "rates"), [(True, [4, 3, 2, 1]), (False, [4, 4, 4, 4])])
def test_annealing_spans_every_gradient_step(anneal, rates):
    # On a constant gradient, Adam's step is its learning rate.
    config = small(
        jaxrl.ppo, 1, num_epochs=2, num_minibatches=2, learning_rate=4, anneal_learning_rate=anneal
    )
    assert_close(steps(config, 0.3, 4), -np.array(rates), 1e-3)


def test_rmsprop_has_epsilon_outside_the_root():
    config = small(jaxrl.a2c, optimizer="rmsprop", optimizer_eps=0.01, learning_rate=1)
    assert_close(steps(config, 0.3), np.array([-0.3 / (0.03 + 0.01)]))


@pytest.mark.parametrize(("preset", "epsilon"), [("a2c/atari", 1e-5), ("impala/atari", 0.01)])
def test_the_atari_presets_have_tensorflows_rmsprop(preset, epsilon):
    config = jaxrl.load_config(preset, learning_rate=1, anneal_learning_rate=False)
    squares = 0.3**2 + (1 - 0.3**2) * 0.99 ** np.array([1, 2])
    assert_close(steps(config, 0.3, 2), -0.3 / np.sqrt(squares + epsilon), 1e-6)


def test_clipping_scales_the_whole_gradient():
    config = small(jaxrl.a2c, optimizer="adam", max_grad_norm=1, optimizer_eps=1, learning_rate=1)
    assert_close(steps(config, [3.0, 4.0]), -np.array([[0.6 / 1.6, 0.8 / 1.8]]))
    assert_close(steps(config, [3.0, 4.0], own=optax.sgd(1)), -np.array([[0.6, 0.8]]))
