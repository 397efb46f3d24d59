import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.runs.store.arrays import flatten, unflatten
from jaxrl.training.runners.devices import fetch
from tests.helpers import KEY, assert_close, assert_same, full_batch, member, runner_of, small


@pytest.mark.slow
def test_devices_and_pmap_learn_as_one_device_does(algorithm):
    config = full_batch(
        small(algorithm, rollout_length=24, normalize_observations=True, normalize_returns=True)
    )
    alone = algorithm.make_train(config)(KEY)
    expected = (alone.policy.params, alone.metrics)

    meshed = algorithm.make_train(dataclasses.replace(config, num_devices=4))(KEY)
    assert_close((meshed.policy.params, meshed.metrics), expected, 1e-4)
    for x in jax.tree.leaves(meshed.state.learner):
        assert len({np.asarray(shard.data).tobytes() for shard in x.addressable_shards}) == 1
    # The devices' episodes ended at different times, so they had different numbers of valid rows.
    assert len(set(meshed.state.actors.tally.length.tolist())) > 1

    train = algorithm.make_train(config, axis_name="devices")
    mapped = jax.pmap(train, axis_name="devices")(jnp.stack([KEY, jax.random.key(1)]))
    assert_close(member((mapped.policy.params, mapped.metrics), 0), expected, 1e-4)
    assert_same(member(mapped.policy, 0), member(mapped.policy, 1))


@pytest.mark.slow
def test_pmap_without_an_axis_trains_independent_seeds():
    train, keys = jaxrl.a2c.make_train(small(jaxrl.a2c)), jax.random.split(KEY)
    assert_close(member(jax.pmap(train)(keys).policy, 1), train(keys[1]).policy, 1e-4)


@pytest.mark.parametrize("env", ["CartPole-v1", "gymnasium:CartPole-v1"])
def test_an_update_exchanges_only_all_reduces(algorithm, env):
    runner = runner_of(small(algorithm, env=env, num_devices=2, normalize_observations=True))
    function, arguments, _ = runner.programs()["update"]
    program = function.lower(*arguments)
    exchanges = r" (all-\w+|reduce-scatter|collective-\w+|send|recv)[-\w]*\("
    assert set(re.findall(exchanges, program.compile().as_text())) == {"all-reduce"}


@pytest.mark.slow
def test_map_runs_matches_vmap_when_the_runs_do_not_divide():
    train = jaxrl.a2c.make_train(small(jaxrl.a2c))
    keys, gammas = jax.random.split(KEY, 5), jnp.linspace(0.5, 0.9, 5)
    ours, theirs = (mapper(train)(keys, gamma=gammas) for mapper in (jaxrl.map_runs, jax.vmap))
    assert_close((ours.policy, ours.metrics), (theirs.policy, theirs.metrics), 1e-4)


@pytest.mark.parametrize("count", [1, 3, 24, 41])
def test_map_runs_keeps_the_order(count):
    assert jaxrl.map_runs(lambda x: 2 * x)(np.arange(count)).tolist() == list(
        range(0, 2 * count, 2)
    )


def test_map_runs_uses_every_device():
    indices = jaxrl.map_runs(lambda _: jax.lax.axis_index("jaxrl_devices"))(np.zeros(8))
    assert indices.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


def test_misuse_of_devices_is_explained():
    with pytest.raises(jaxrl.ConfigError, match="num_devices = 8, but JAX has 4"):
        jaxrl.a2c.make_train({"num_devices": 8})
    with pytest.raises(jaxrl.ConfigError, match="not mapped over that axis"):
        jaxrl.a2c.make_train({}, axis_name="i")(KEY)
    with pytest.raises(jaxrl.ConfigError, match="same leading axis"):
        jaxrl.map_runs(jnp.add)(jnp.ones(2), jnp.ones(3))


def test_saving_and_restoring_put_no_whole_state_on_a_device():
    runner = runner_of(small(jaxrl.a2c, num_envs=404, num_devices=4))
    state = jax.jit(runner.init)(KEY)
    before = {id(x) for x in jax.live_arrays()}
    saved = jax.tree.map(fetch, state)
    placed = runner.place(unflatten(flatten(saved, "state"), state, "state"))
    assert_same(jax.device_get(placed), jax.device_get(state))
    assert all(isinstance(x, np.ndarray) for x in jax.tree.leaves(saved))
    new = [x for x in jax.live_arrays() if id(x) not in before and x.shape[:1] == (404,)]
    assert {x.sharding.shard_shape(x.shape)[0] for x in new} == {101}
