import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.feeds.feed import EpisodeTotals
from jaxrl.runs.store import checkpoints
from jaxrl.training.runners.summary import RunningReturn
from tests.helpers import Constant, assert_close, small
from tests.hosted import Probe


def running_after(*updates, episodes=0):
    running = RunningReturn(jnp.float32(0), jnp.uint32(episodes))
    for returns in updates:
        running = running.add(EpisodeTotals(*np.float32([0, len(returns), sum(returns), 0, 0])))
    return running


def test_the_running_return_on_paper():
    assert np.isnan(running_after([]).value)
    assert running_after([-300]).value == pytest.approx(-300, rel=1e-5)
    assert running_after([30], [], [0]).value == pytest.approx(0.95 * 30 / 1.95, rel=1e-5)
    assert running_after([20, 40]).value == pytest.approx(running_after([30], [30]).value)


def test_episodes_are_counted_past_what_a_float_can():
    assert running_after([1], [1], [1], episodes=2**24).episodes == 2**24 + 3
    assert running_after([1] * 9, episodes=2**32 - 4).has_reached(0.1, 4)


def test_neither_an_infinite_return_nor_a_lucky_first_episode_stops_a_run():
    assert not running_after([1] * 30 + [jnp.inf]).has_reached(jnp.inf, 4)
    assert not running_after([0] * 25).has_reached(1e-6, 4)
    assert not running_after([1]).has_reached(0.8, 4)
    assert not running_after([1] * 25).has_reached(0.8, 64)
    assert running_after([1] * 25).has_reached(0.8, 4)


@pytest.mark.parametrize("top", [20, 500, -1])
def test_it_reaches_a_score_that_every_episode_has(top):
    running = jax.lax.fori_loop(
        0, 2000, lambda _, x: x.add(EpisodeTotals(*jnp.float32([0, 1, top, 0, 0]))), running_after()
    )
    assert running.has_reached(top, 4)
    assert not running.has_reached(top + 0.01, 4)


@pytest.mark.slow
def test_fit_stops_on_the_update_that_reaches_it_and_a_higher_one_goes_on(tmp_path):
    # An update is four episodes that pay 30, so the fifth brings the twenty that count.
    options = {"terminate_at": 15, "reward": 2.0}
    config = small(jaxrl.a2c, 15, num_logs=2, env_options=options, stop_at_return=25)
    for threshold, updates in [(25, 5), (25, 5), (31, 15)]:
        config = dataclasses.replace(config, stop_at_return=threshold)
        metrics = jaxrl.fit(config, tmp_path, env=Constant()).metrics
        assert metrics["step"][-1] == checkpoints.saved_steps(tmp_path)[-1] == 64 * updates
        assert_close(metrics["running_return"][-1], 30)


@pytest.mark.slow
def test_the_members_of_a_sweep_stop_on_the_host_too(tmp_path):
    config = jaxrl.reinforce.Config(rollout_length=5, hidden_sizes=(8,), total_episodes=80)
    vary = {"stop_at_return": [0.0, 100.0]}
    members = jaxrl.sweep(config, tmp_path, vary=vary, env=Probe, eval_episodes=1).members
    updates = {
        x.settings["stop_at_return"]: checkpoints.load_latest(x.run_dir)[1]["state.updates"]
        for x in members
    }
    assert updates == {0: 5, 100: 20}
