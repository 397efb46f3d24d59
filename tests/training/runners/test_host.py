import dataclasses
import gc
import os
import signal
import threading
import time
import traceback

import jax
import numpy as np
import optax
import psutil
import pytest

import jaxrl
from jaxrl.runs.store import checkpoints
from tests.helpers import (
    KEY,
    RAW,
    OnHost,
    assert_close,
    assert_same,
    full_batch,
    only,
    paired,
    small,
    untimed,
)
from tests.hosted import Probe
from tests.runs.folders import after_rows, read_csv

NORMALISED = {"normalize_observations": True, "normalize_returns": True}


@pytest.fixture
def leaves_nothing():
    children = psutil.Process().children()
    yield
    assert [thread.name for thread in threading.enumerate() if "jaxrl" in thread.name] == []
    assert psutil.Process().children() == children


@pytest.mark.slow
@paired(
    "changes",
    plain=["a2c", "impala", {"policy_lag": 0}],
    lagged=["ppo", {"policy_lag": 1, "recurrent": "lstm", **NORMALISED}],
)
def test_both_runners_give_the_same_run(algorithm, changes):
    options = {"max_steps_in_episode": 14}
    config = small(algorithm, 5, num_logs=2, env_options=options, learning_rate=0.01, **changes)
    tested = dataclasses.replace(config, test_env="same", num_test_envs=3)
    compiled = algorithm.make_train(tested)(KEY)
    envs = {"env": OnHost(config.env, options), "test_env": OnHost(config.env, {}, 4)}
    hosted = algorithm.make_train(tested, **envs)(KEY)

    assert_close(hosted.policy, compiled.policy)
    assert_close(untimed(hosted.metrics), compiled.metrics, 1e-4)
    assert (
        compiled.metrics["episode_length"].max() <= 14 < compiled.metrics["test/episode_length"][-1]
    )


@pytest.mark.slow
@pytest.mark.optimized  # Unoptimised programs round differently from each other.
@only("a2c")
def test_a_test_group_leaves_a_compiled_run_unchanged(algorithm):
    alone, tested = (
        algorithm.make_train(small(algorithm, test_env=name, **NORMALISED))(KEY)
        for name in ("", "same")
    )
    assert_same(tested.policy, alone.policy)
    assert_same({name: tested.metrics[name] for name in alone.metrics}, alone.metrics)


@pytest.mark.slow
def test_a_lagged_actor_is_exactly_one_update_behind():
    def run(updates, lag):
        config = small(jaxrl.impala, updates, policy_lag=lag, anneal_learning_rate=False, **RAW)
        return jaxrl.impala.make_train(config, env=Probe)(KEY, learning_rate=0.1)

    shorter, lagged, prompt = run(3, 1), run(4, 1), run(4, 0)
    assert_same(lagged.state.lagged_params, shorter.policy.params)
    assert lagged.metrics["kl"][0] < 1e-7 < lagged.metrics["kl"][1:].min()
    assert prompt.metrics["kl"].max() < 1e-7


@pytest.mark.slow
@pytest.mark.optimized  # Unoptimised programs round differently from each other.
def test_timing_and_test_groups_and_subprocesses_change_nothing(leaves_nothing):
    def run(sleep, **changes):
        config = small(jaxrl.impala, 6, rollout_length=4, env_options={"sleep": sleep}, **changes)
        return jaxrl.impala.make_train(config, env=Probe)(KEY)

    first = run(0.002)
    for other in (run(0.002, num_env_workers=2), run(0, test_env="same")):
        assert_same(other.policy, first.policy)
        assert_same({k: other.metrics[k] for k in untimed(first.metrics)}, untimed(first.metrics))
    phases = {f"time/{name}" for name in ("act", "step", "transfer", "learn", "wait")}
    assert first.metrics.keys() - untimed(first.metrics).keys() == phases
    assert all(first.metrics[name].sum() > 0 for name in phases)


def test_the_next_rollout_is_collected_while_the_learner_learns():
    learning, stepped, overlapped = threading.Event(), threading.Event(), []

    class Waiting(Probe):
        def step(self, action):
            if self.steps == 1:  # the first of the second rollout
                overlapped.append(learning.wait(30))
                stepped.set()
            return super().step(action)

    def learn_slowly(_):
        learning.set()
        overlapped.append(stepped.wait(30))

    def update(updates, state, params):
        jax.debug.callback(learn_slowly, updates)
        return updates, state

    config = small(jaxrl.impala, 2, num_envs=1, rollout_length=1)
    optimizer = optax.GradientTransformation(lambda _: (), update)
    jaxrl.impala.make_train(config, env=Waiting, optimizer=optimizer)(KEY)
    assert overlapped == [True] * 3


@pytest.mark.slow
@pytest.mark.parametrize("lag", [0, 1])
def test_devices_learn_as_one_device_does(lag):
    config = full_batch(small(jaxrl.ppo, policy_lag=lag, test_env="same", **NORMALISED))
    one, four = (
        jaxrl.ppo.make_train(dataclasses.replace(config, num_devices=n), env=Probe)(KEY)
        for n in (1, 4)
    )
    assert_close((four.policy, untimed(four.metrics)), (one.policy, untimed(one.metrics)), 1e-4)


@pytest.mark.slow
def test_every_environment_has_its_own_seed():
    seeds = []
    train = jaxrl.a2c.make_train(
        small(jaxrl.a2c, 1, num_envs=20, test_env="same"), env=lambda: Probe(log=seeds)
    )
    for seed in (0, 1):
        policy = train(jax.random.key(seed)).policy
    jaxrl.evaluate(policy, lambda: Probe(log=seeds), jax.random.key(1), num_episodes=20)
    assert len(set(seeds)) == len(seeds) == 100


@pytest.mark.slow
def test_fit_matches_train_and_resumes_the_learner_with_new_episodes(tmp_path, monkeypatch):
    seeds, config = [], small(jaxrl.impala, 12, num_logs=4, **NORMALISED)
    own = {"env": lambda: Probe(log=seeds)}
    expected = jaxrl.impala.make_train(config, **own)(KEY)
    whole = jaxrl.fit(config, tmp_path / "a", checkpoint_every_steps=384, **own)
    assert_same((whole.state, untimed(whole.metrics)), (expected.state, untimed(expected.metrics)))
    assert_same(read_csv(tmp_path / "a"), whole.metrics)

    seeds.clear()
    after_rows(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        jaxrl.fit(config, tmp_path / "b", **own)
    a, b = (checkpoints.load(tmp_path / name, 384) for name in "ab")
    assert_same(*({k: x for k, x in table.items() if "time/" not in k} for table in (a, b)))
    resumed = jaxrl.fit(config, tmp_path / "b", **own)
    assert_same(resumed.metrics["step"], expected.metrics["step"])
    assert len(set(seeds)) == len(seeds) == 8
    assert resumed.state.learner.optimizer_state[1][1].count == 12


@pytest.mark.parametrize(("lag", "workers"), [(0, 0), (1, 0), (1, 2)])
def test_an_environments_error_arrives_with_its_traceback(lag, workers, leaves_nothing):
    options = {"fault": "raise", "at": 20}
    config = small(jaxrl.a2c, env_options=options, policy_lag=lag, num_env_workers=workers)
    with pytest.raises(KeyError, match="the probe broke") as caught:
        jaxrl.a2c.make_train(config, env=Probe)(KEY)
    assert "in strike" in "".join(traceback.format_exception(caught.value))


def test_a_dead_subprocess_is_an_error(leaves_nothing):
    config = small(jaxrl.impala, env_options={"fault": "die", "at": 20}, num_env_workers=1)
    with pytest.raises(ChildProcessError, match="died with exit code 7"):
        jaxrl.impala.make_train(config, env=Probe)(KEY)


@pytest.mark.slow
@pytest.mark.parametrize(("lag", "workers"), [(0, 0), (1, 1)])
def test_ctrl_c_leaves_a_stuck_environment_and_saves(
    lag, workers, tmp_path, monkeypatch, leaves_nothing
):
    options = {"fault": "hang", "at": 40, "length": 99}
    config = small(jaxrl.a2c, env_options=options, policy_lag=lag, num_env_workers=workers)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
    after_rows(monkeypatch, 2, timer.start)
    started = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        jaxrl.fit(config, tmp_path, env=Probe)
    signal.signal(signal.SIGINT, handler)
    assert time.monotonic() - started < 300  # The environment sleeps for 600.
    assert checkpoints.saved_steps(tmp_path) == [128]


def test_a_non_finite_reward_is_an_error():
    config = small(jaxrl.a2c, env_options={"fault": "nan", "at": 20, "length": 99}, num_logs=1)
    with pytest.raises(jaxrl.DivergedError, match="step 128 and did not end"):
        jaxrl.a2c.make_train(config, env=Probe)(KEY)


def test_tracing_is_explained():
    train = jaxrl.a2c.make_train(small(jaxrl.a2c), env=Probe)
    for traced in (
        lambda: jax.jit(train)(KEY),
        lambda: jax.jit(lambda: train(KEY))(),
        lambda: jax.vmap(train)(KEY[None]),
        lambda: jax.vmap(lambda gamma: train(KEY, gamma=gamma))(np.ones(2)),
    ):
        with pytest.raises(jaxrl.ConfigError, match=r"cannot be traced.*step in Python"):
            traced()
    with pytest.raises(jaxrl.ConfigError, match="set num_devices instead"):
        jaxrl.a2c.make_train({}, env=Probe, axis_name="i")


@pytest.mark.slow
def test_nothing_piles_up_over_a_run():
    counts = []

    class Counting(Probe):
        def step(self, action):
            if self.steps in (40, 400):
                gc.collect()
                counts.append((len(jax.live_arrays()), len(gc.get_objects())))
            return super().step(action)

    config = small(
        jaxrl.a2c, 110, num_envs=1, rollout_length=4, num_logs=1, env_options={"length": 999}
    )
    jaxrl.a2c.make_train(config, env=Counting)(KEY)
    (arrays, objects), (later_arrays, later_objects) = counts
    assert later_arrays == arrays
    assert later_objects < objects + 90  # one for each update in between
