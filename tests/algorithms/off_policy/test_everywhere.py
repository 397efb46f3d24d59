"""The off-policy algorithms get all that the on-policy ones do."""

import dataclasses
import shutil
import zipfile

import flax.linen as nn
import jax
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl.cli import main
from jaxrl.training.memory import needs
from tests.algorithms.off_policy.variants import is_continuous, make_train, tiny
from tests.envs.toys import toy
from tests.helpers import (
    KEY,
    OnHost,
    assert_close,
    assert_same,
    floats_of,
    member,
    runner_of,
    untimed,
)
from tests.runs.folders import interrupted

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("variant", "num_devices"), [("pqn", 1), ("rainbow", 2), ("sac", 1), ("fast-td3", 1)]
)
def test_a_run_resumes_exactly_and_is_scored_and_exported(
    variant, num_devices, tmp_path, monkeypatch
):
    monkeypatch.setattr("jaxrl.runs.buffers._LEAST_PIECE_BYTES", 1)
    monkeypatch.setattr("jaxrl.runs.buffers._MOST_PIECES", 3)
    config = tiny(variant, 12, num_devices=num_devices)
    interrupted(config, tmp_path / "a", monkeypatch, 8)  # after the buffer has wrapped around
    resumed, whole = (jaxrl.fit(config, tmp_path / name) for name in "ab")
    assert_same((resumed.state, untimed(resumed.metrics)), (whole.state, untimed(whole.metrics)))
    pieces = sorted(x.name for x in tmp_path.glob("a/replay/*"))
    assert pieces == ["192", "192-1", "192-2"] * (variant != "pqn")

    policy = jaxrl.load_policy(tmp_path / "a")
    assert_same(policy, whole.policy)
    assert main(["eval", str(tmp_path / "a"), "--num-episodes", "2"]) == 0
    jaxrl.export(policy, tmp_path / "policy.zip")
    act = jax.export.deserialize(zipfile.ZipFile(tmp_path / "policy.zip").read("act")).call
    seen = np.asarray(whole.state.actors.timestep.observation)[0]
    assert_close(act(seen, (), jax.random.key_data(KEY))[0], policy.act(seen, (), KEY)[0])


@pytest.mark.parametrize("is_lost", [False, True], ids=["left out", "lost"])
def test_without_its_buffer_a_run_warms_up_again(is_lost, tmp_path, monkeypatch, recwarn):
    config = tiny("dqn", checkpoint_buffer=is_lost)
    interrupted(config, tmp_path, monkeypatch)
    assert (tmp_path / "replay").exists() == is_lost
    shutil.rmtree(tmp_path / "replay", ignore_errors=True)
    losses = jaxrl.fit(config, tmp_path).metrics["loss"]
    assert (losses > 0).tolist() == (~np.isnan(losses)).tolist() == [0, 1, 1, 1, 1, 0, 1, 1]
    assert any("empty replay buffer" in str(x.message) for x in recwarn) == is_lost


def test_a_warm_up_does_not_count_toward_the_means_of_its_interval():
    each, whole = (make_train(tiny("dqn", num_logs=n))(KEY).metrics["loss"] for n in (8, 1))
    assert np.isnan(each[0])
    assert whole[0] == pytest.approx(np.nanmean(each), rel=0.05)


def test_the_members_of_a_sweep_get_their_own_buffers_back(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxrl.runs.buffers._LEAST_PIECE_BYTES", 1)
    monkeypatch.setattr("jaxrl.runs.buffers._MOST_PIECES", 2)
    config, options = tiny("dqn"), {"seeds": 2, "eval_episodes": 1}

    def fail(row):
        if row["step"] == 64:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        jaxrl.sweep(config, tmp_path / "a", callback=fail, **options)
    for name in "ab":
        jaxrl.sweep(config, tmp_path / name, **options)
    resumed, whole = (
        [x.read_text() for x in sorted(tmp_path.glob(f"{n}/*/metrics.csv"))] for n in "ab"
    )
    assert resumed == whole and len(set(whole)) == 2


def test_the_memory_to_save_a_buffer_or_to_search_is_counted_first(tmp_path, monkeypatch):
    config = jaxrl.dqn.Config(buffer_size=10**7, total_steps=10**7)  # of 300 MB
    monkeypatch.setattr("jaxrl.training.memory.usable_memory", lambda: 400 * 10**6)
    with pytest.raises(jaxrl.ConfigError, match=r"while it saves.*checkpoint_buffer = false"):
        jaxrl.fit(config, tmp_path / "run")
    config = dataclasses.replace(config, buffer_size=10**6)
    with pytest.raises(jaxrl.ConfigError, match=r"4 trials at once need.*buffer_size"):
        jaxrl.tune(config, tmp_path / "search", {"gamma": [0.9, 0.99]}, trials_at_once=4)
    assert not list(tmp_path.iterdir())


def test_a_block_of_updates_passes_no_pause_and_hides_no_divergence(tmp_path, force, monkeypatch):
    force("accelerator")
    monkeypatch.setattr("jaxrl.training.driver.next_chunk", lambda *_: 100)
    config = tiny("dqn", 20, num_logs=1, env_options={"max_steps_in_episode": 7})
    jaxrl.fit(config, tmp_path / "a", checkpoint_every_episodes=12, keep_checkpoints=9)
    assert sorted(int(x.name) for x in tmp_path.glob("a/checkpoints/*")) == [96, 192, 288, 320]
    with pytest.raises(jaxrl.DivergedError) as caught:
        jaxrl.fit(dataclasses.replace(config, learning_rate=1e30), tmp_path / "b")
    assert caught.value.step == 48  # Update 2 is the first to learn.


@pytest.mark.parametrize("variant", ["pqn", "rainbow", "td3"])
def test_the_host_runner_and_the_accelerators_forms_learn_the_same(variant, force):
    # An accelerator takes 8 of each interval's 11 updates as one block.
    config = tiny(variant, 22, num_logs=2, env_options={"max_steps_in_episode": 7})
    compiled = make_train(config)(KEY)
    env = OnHost(config.env, dict(config.env_options))
    hosted = make_train(dataclasses.replace(config, env_options={}), env=env)(KEY)
    force("accelerator")
    for other in (hosted, make_train(config)(KEY)):
        assert_close(other.state.learner, compiled.state.learner, 1e-3)
        assert_close(untimed(other.metrics), compiled.metrics, 1e-3)


@pytest.mark.parametrize("variant", ["pqn", "rainbow", "fast-sac", "td3"])
def test_every_float_setting_is_mapped_over_and_acts(variant):
    config = tiny(variant)
    floats = {k: x for k, x in floats_of(config).items() if k != "return_gamma"}
    changes = {name: min(x, 1) / 100 or 0.5 for name, x in floats.items()}
    changes |= {"target_entropy": 5.0} if "sac" in variant else {}
    changes |= {"exploration_share": 1.0} if "exploration_share" in floats else {}
    # Run 0 has the config's values, and each other run one change.
    columns = {
        k: np.float32([x, *(changes[k] if j == k else x for j in floats)])
        for k, x in floats.items()
    }
    train = make_train(config)
    if variant != "pqn":
        with pytest.raises(jaxrl.ConfigError, match="there is no dataset"):
            train(KEY, demonstrations=0.5)
    mapped = jax.vmap(lambda values: train(KEY, **values).state.learner)(columns)
    assert_close(member(mapped, 0), train(KEY).state.learner, 1e-3)
    flat = np.hstack([x.reshape(len(x), -1) for x in jax.tree.leaves(mapped)])
    assert [name for name, x in zip(floats, flat[1:], strict=True) if (x == flat[0]).all()] == []


@pytest.mark.parametrize("variant", ["rainbow", "fast-sac"])
def test_devices_keep_their_own_rows_and_the_same_learner(variant):
    state = make_train(tiny(variant, num_devices=4))(KEY).state
    for x in jax.tree.leaves(state.learner):
        assert len({np.asarray(shard.data).tobytes() for shard in x.addressable_shards}) == 1
    assert {x.sharding.shard_shape(x.shape)[0] for x in jax.tree.leaves(state.stored)} == {1}


@pytest.mark.parametrize("variant", ["dqn", "sac"])
def test_microbatches_change_only_rounding(variant):
    changes = {"prioritized": True} if variant == "dqn" else {}
    whole, parts = (make_train(tiny(variant, microbatch_size=x, **changes))(KEY) for x in (0, 8))
    assert_close(parts.state, whole.state, 1e-3)


class Joined(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.Dense(5)(x["place"])) * x["cue"][:, :1]


@pytest.mark.parametrize(
    ("variant", "network"), [("dqn", Joined()), ("sac", Joined()), ("td3", None)]
)
def test_dicts_and_own_networks_on_the_host(variant, network, tmp_path, monkeypatch):
    seen = spaces.Dict(place=spaces.Box(-1, 1, (3,)), cue=spaces.Discrete(2))
    acts = spaces.Dict(arm=spaces.Box(-1, 3, (2, 2)), grip=spaces.Box(0, 0.1, ()))
    env = toy(
        observation_space=seen,
        action_space=acts if is_continuous(variant) else spaces.Discrete(3, start=5),
        pay=lambda self, action: 1.0,
    )
    config = tiny(variant, **({"hidden_sizes": (64, 64)} if network else {}))
    interrupted(config, tmp_path, monkeypatch, env=env, network=network)
    result = jaxrl.fit(config, tmp_path, env=env, network=network)
    assert (result.metrics["loss"] > 0).tolist() == [False] + [True] * 7
    assert jaxrl.evaluate(result.policy, env, KEY, num_episodes=2).returns.tolist() == [8, 8]


def test_a_sweep_resumes_its_buffers_and_records(tmp_path):
    config, grid = tiny("sac", anneal_learning_rate=False), {"tau": [0.01, 0.1]}
    half = dataclasses.replace(config, total_steps=config.total_steps // 2)
    jaxrl.sweep(half, tmp_path / "sweep", vary=grid, seeds=2)
    members = jaxrl.sweep(config, tmp_path / "sweep", vary=grid, seeds=2).members
    (last,) = (x for x in members if (x.seed, x.settings) == (1, {"tau": 0.1}))
    alone = make_train(config)(jax.random.key(1), tau=0.1)
    assert_close(jaxrl.load_policy(last.run_dir).params, alone.policy.params, 1e-3)
    assert len(jaxrl.record(alone.policy, config.env, KEY, max_steps=3).frames) == 4


def test_a_million_atari_steps_take_seven_gigabytes():
    runner = runner_of(jaxrl.load_config("dqn/rainbow_atari"))
    stored = jax.eval_shape(runner.init, KEY).stored
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(stored))
    assert size == pytest.approx(7.07e9, rel=0.002)
    assert needs(runner, 1)[0].bytes == pytest.approx(size, rel=0.002)


UNBOUNDED = toy(action_space=spaces.Box(-np.inf, 1, (2,)))


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        (
            "dqn",
            {"env": "envpool:Pong-v5", "buffer_size": 10**9},
            "replay buffer.*lower buffer_size",
        ),
        ("dqn", {"env": "Pendulum-v1"}, "needs one Discrete choice; use sac or td3"),
        ("pqn", {"env": "Pendulum-v1"}, "needs one Discrete choice; use sac or td3"),
        ("sac", {"env": "CartPole-v1"}, "needs continuous ones; use ppo.*dqn or pqn"),
        ("td3", {"env": UNBOUNDED}, "unbounded.*give the action space finite ones"),
        ("sac", {"total_steps": 999}, "before learning starts, at step 1000; raise total_steps"),
        ("dqn", {"buffer_size": 500}, "warm_up_steps.*raise it to at least 1000"),
        ("dqn", {"batch_size": 33, "num_devices": 2}, "does not divide.*such as 34"),
        ("dqn", {"num_atoms": 5, "value_range": [3, 1]}, "put the lesser end first"),
        ("sac", {"log_std_range": [2, -5]}, "put the lesser end first"),
        ("dqn", {"burn_in": 3}, "the network has no memory"),
    ],
)
def test_bad_input_is_refused_before_compiling(name, fields, message, compiles):
    own = {"env": UNBOUNDED} if fields.get("env") is UNBOUNDED else {}
    with pytest.raises(jaxrl.ConfigError, match=message):
        getattr(jaxrl, name).make_train({} if own else fields, **own)
    assert not {"jit(run)", "jit(init)"} & set(compiles)
