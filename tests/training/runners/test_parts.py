"""`train` up to a step, and from a state."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from tests.helpers import KEY, assert_close, assert_same, member, small
from tests.hosted import Probe

CONFIG = small(jaxrl.a2c, 6, num_logs=3, entropy_coef="linear(0.1, 0)")
DQN = {"warm_up_steps": 64, "buffer_size": 256, "batch_size": 8, "head_sizes": ()}


@pytest.mark.parametrize(
    "config",
    [
        CONFIG,
        pytest.param(small(jaxrl.ppo, 6, num_devices=2, policy_lag=1), marks=pytest.mark.slow),
        pytest.param(small(jaxrl.dqn, 6, **DQN), marks=pytest.mark.slow),
        pytest.param(small(jaxrl.reinforce, 6), marks=pytest.mark.slow),
    ],
    ids=lambda config: config.algorithm,
)
def test_half_a_run_continued_equals_the_whole(config):
    train = getattr(jaxrl, config.algorithm).make_train(config)
    whole, half = train(KEY), train(KEY, until_step=190)
    rest = train(KEY, state=half.state)
    assert 190 <= half.metrics["step"][-1] < 256
    assert_close(rest.state.learner, whole.state.learner, 1e-6)
    assert rest.metrics["step"][-1] == whole.metrics["step"][-1]
    assert (
        half.metrics["episodes"].sum() + rest.metrics["episodes"].sum()
        == whole.metrics["episodes"].sum()
    )
    assert np.isnan(half.metrics["loss"][-1]) and np.isnan(rest.metrics["loss"][0])


@pytest.mark.slow
def test_a_finished_state_trains_for_as_long_again_under_vmap():
    steady = dataclasses.replace(CONFIG, anneal_learning_rate=False, entropy_coef=0.0)
    short = jax.vmap(jaxrl.a2c.make_train(steady))
    long = jax.vmap(jaxrl.a2c.make_train(dataclasses.replace(steady, total_steps=768)))
    keys, rates = jax.random.split(KEY, 2), {"learning_rate": jnp.array([0.01, 0.02])}
    twice = short(keys, state=short(keys, **rates).state, **rates)
    assert_close(twice.policy, long(keys, **rates).policy, 1e-6)
    assert twice.metrics["step"].tolist() == [[512, 640, 768]] * 2
    with pytest.raises(jaxrl.ConfigError, match="map over the states of several runs"):
        jaxrl.a2c.make_train(steady)(KEY, state=twice.state)


@pytest.mark.slow
def test_past_the_end_annealing_and_schedules_begin_again_and_a_new_key_forks():
    train = jaxrl.a2c.make_train(CONFIG)
    first = train(KEY)
    again, forked = (train(key, state=first.state) for key in (KEY, jax.random.key(1)))
    assert_close(*(x.metrics["schedule/entropy_coef"] for x in (again, first)), 2e-3)
    assert again.metrics["loss"][0] != forked.metrics["loss"][0]

    rate = jaxrl.extend.descent(
        dataclasses.replace(CONFIG, optimizer="adam"), jaxrl.extend.Context(None)
    ).optimizer
    state, steps = rate.init(jnp.zeros(1)), []
    for _ in range(8):
        step, state = rate.update(jnp.full(1, 0.1), state)
        steps.append(member(step, 0) / -CONFIG.learning_rate)
    np.testing.assert_allclose(steps, np.array([6, 5, 4, 3, 2, 1, 6, 5]) / 6, 1e-3)


@pytest.mark.slow
def test_a_host_run_goes_on_and_leaves_the_callers_buffer():
    train = jaxrl.dqn.make_train(small(jaxrl.dqn, 6, **DQN), env=Probe)
    half = train(KEY, until_step=192)
    rest, repeated = (train(KEY, state=half.state) for _ in range(2))
    assert_same(rest.policy, repeated.policy)
    assert rest.metrics["step"].tolist() == [256, 320, 384]
    assert train(KEY, state=rest.state).metrics["step"][-1] == 768
    with pytest.raises(jaxrl.ConfigError, match="until_step is 100, but state is at 192"):
        train(KEY, state=half.state, until_step=100)


def test_a_wrong_state_or_step_is_refused():
    train = jaxrl.a2c.make_train(CONFIG)
    with pytest.raises(jaxrl.ConfigError, match=r"state is a dict; pass an earlier result\.state"):
        train(KEY, state={})
    with pytest.raises(jaxrl.ConfigError, match="until_step is -1, but must be at least 1"):
        train(KEY, until_step=-1)
