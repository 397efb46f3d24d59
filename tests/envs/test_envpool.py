import contextlib
import ctypes
import importlib.util
import itertools
import sys
import types

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.envs.envpool import importing as envpool_import
from jaxrl.envs.making import make_env
from jaxrl.feeds.clocks import Until
from tests.helpers import KEY, assert_same, runner_of

ATARI = {"episodic_life": True, "reward_clip": True}


def play(name, seeds, steps, **options):
    """A random policy's timesteps, as one with arrays `[T, B]`, without observations."""
    env, rng = make_env(f"envpool:{name}", options), np.random.default_rng(0)
    with contextlib.closing(env.open(seeds)) as pool:
        pool.reset()
        actions = rng.integers(env.spec.action.size, size=(steps, len(seeds)))
        rows = [pool.step(action)._replace(observation=None) for action in actions]
    return jax.tree.map(lambda *x: np.stack(x), *rows)


@pytest.mark.slow
def test_atari_trains_on_lives_and_clipped_rewards_but_scores_whole_games():
    rows, plain = play("Seaquest-v5", [1], 1200, **ATARI), play("Seaquest-v5", [1], 1200)
    end = np.flatnonzero(rows.last)[0]
    assert rows.life_lost[: end + 1].sum() == 4
    assert rows.terminated[end] and rows.first[end + 1] and not rows.first[: end + 1].any()
    assert set(rows.reward.ravel()) == {0, 1}
    np.testing.assert_array_equal(rows.score, plain.reward)
    assert rows.score[: end + 1].sum() >= 20
    assert not plain.life_lost.any()


@pytest.mark.slow
def test_a_lost_life_ends_the_return_but_not_the_episode():
    config = jaxrl.load_config(
        "a2c/atari", network="mlp", hidden_sizes=(), num_envs=1, rollout_length=1200
    )
    runner, rollouts = runner_of(config), []
    update = runner.update
    runner.update = lambda *arguments: rollouts.append(arguments[3][0]) or update(*arguments)
    state = jax.jit(runner.init)(KEY)
    with runner.running(state, {}) as (advance, _):
        state = advance(state, 1, True, Until(None)).state
    (trajectory,), report = rollouts, state.summary.report()
    games = int(report["episodes"])
    assert 1 <= games == (~trajectory.valid).sum() <= trajectory.terminated.sum() // 4
    until = np.flatnonzero(~trajectory.valid)[-1]
    assert report["episode_return"] * games == 20 * trajectory.reward[:until].sum() > 0


@pytest.mark.parametrize(("reading", "lives_lost"), [(["no_fire"], 1), ([], 5)])
def test_breakout_serves_again_after_a_lost_life(reading, lives_lost):
    with contextlib.closing(make_env("envpool:Breakout-v5", ATARI, 0, reading).open([0])) as pool:
        pool.reset()
        rows = [pool.step(np.zeros(1, np.int32)) for _ in range(400)]
    game = itertools.takewhile(lambda row: not row.first[0], rows)
    assert sum(row.life_lost[0] for row in game) == lives_lost


@pytest.mark.slow
def test_a_game_without_fire_keeps_the_agents_action_after_a_lost_life():
    counted, plain = (play("Asterix-v5", [1], 600, **x) for x in ({"episodic_life": True}, {}))
    assert counted.life_lost[:500].any()
    assert_same(counted.score, plain.score)
    assert not make_env("envpool:Asterix-v5", ATARI)._fires


@pytest.mark.parametrize("name", ["CartPole-v1", "Breakout-v5"])
def test_interrupting_some_environments_leaves_the_others_rows(name):
    def after(which):
        with contextlib.closing(make_env(f"envpool:{name}", {}).open([0, 1, 2])) as pool:
            pool.reset()
            for step in range(5):
                pool.interrupt(np.array(which) & (step == 4))
                now = pool.step(np.ones(3, np.int32))
            return now

    cut, whole = after([False, True, False]), after([False] * 3)
    assert cut.first.tolist() == [False, True, False] and cut.reward[1] == 0
    assert_same(cut.observation[::2], whole.observation[::2])
    assert not np.array_equal(cut.observation[1], whole.observation[1])


@pytest.mark.slow
def test_every_procgen_game_and_mode_steps():
    entries = envpool_import.import_envpool().registration.registry.specs
    names = [name for name, entry in entries.items() if entry[0] == "envpool.procgen"]
    assert sum(name.endswith("Easy-v0") for name in names) == 16
    for name in names:
        assert play(name, [0], 2).reward.shape == (2, 1)


def test_procgen_keeps_to_its_levels():
    def levels(**options):
        env = make_env("envpool:CoinrunEasy-v0", options)
        with contextlib.closing(env.open(list(range(40)))) as pool:
            return set(pool.vector.reset()[1]["level_seed"].tolist())

    assert levels(num_levels=3, start_level=10) == {10, 11, 12}
    assert len(levels()) == 40


def test_procgen_has_no_final_observation_to_bootstrap_from():
    rows = play("MazeHard-v0", [0, 1, 2, 3], 502)
    assert rows.terminated[499].any()
    assert not rows.truncated.any()


def test_each_seed_reaches_its_own_environment():
    def starts(seeds):
        with contextlib.closing(make_env("envpool:CartPole-v1", {}).open(seeds)) as pool:
            with pytest.raises(ValueError, match="actions have shape"):
                pool.step(np.zeros(3, np.int32))
            return pool.reset().observation[:, 0].tolist()

    assert starts([7, 100]) == starts([100, 7])[::-1] != starts([7, 8])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("a2c/atari", {"compute_dtype": "bfloat16", "rmsprop_form": "pytorch"}),
        ("ppo/procgen_easy_generalization", {"num_test_envs": 1, "num_minibatches": 1}),
        ("impala/cartpole", {"env": "envpool:HalfCheetah-v4", "normalize_observations": True}),
    ],
)
def test_real_environments_train(preset, changes):
    config = jaxrl.load_config(preset, num_envs=2, rollout_length=4, total_steps=24, **changes)
    result = getattr(jaxrl, config.algorithm).make_train(config)(KEY)
    assert np.isfinite(result.metrics["loss"]).all()
    assert len(set(result.metrics["entropy"].tolist())) == 3
    assert {x.dtype.name for x in jax.tree.leaves(result.policy)} == {"float32"}
    assert ("test/episode_return" in result.metrics) == bool(config.test_env)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Seaquest-v4", {}, "did you mean 'Seaquest-v5'"),
        ("Seaquest-v5", {"frameskip": 2}, "did you mean 'frame_skip'"),
        ("Seaquest-v5", {"img_height": 0}, "img_height is 0, but must be at least 1"),
        ("Seaquest-v5", {"stack_num": "4"}, "must be a whole number"),
        ("Seaquest-v5", {"batch_size": 2}, "jaxrl's to choose; set policy_lag"),
        ("Seaquest-v5", {"task": "no_such_game"}, "failed on a trial"),
        ("CoinrunEasy-v0", {"distribution_mode": 2}, "follows from a Procgen env's name"),
        ("CoinrunExploration-v0", {"num_levels": 2}, "plays one fixed level"),
        ("CoinrunEasy-v0", {"start_level": 5}, "set num_levels as well"),
        ("CoinrunEasy-v0", {"num_levels": 2**31 - 1, "start_level": 1}, "lower one"),
    ],
)
def test_what_would_abort_envpool_is_an_error(name, options, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        make_env(f"envpool:{name}", options)


def test_what_is_missing_comes_with_its_install_command(monkeypatch):
    def fail(*_):
        raise OSError("libGL.so.1: cannot open shared object file")

    monkeypatch.setitem(sys.modules, "envpool.procgen", types.SimpleNamespace())  # as without Qt
    monkeypatch.setattr(ctypes, "CDLL", fail)
    with pytest.raises(jaxrl.ConfigError, match=r"libGL.*apt-get install libgl1"):
        envpool_import.load_procgen.__wrapped__()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(jaxrl.ConfigError, match=r"pip install '\.\[procgen\]'"):
        envpool_import.load_procgen.__wrapped__()
    with pytest.raises(jaxrl.ConfigError, match=r"pip install '\.\[envpool\]'"):
        envpool_import.import_envpool()


@pytest.mark.parametrize(("options", "threads"), [({}, 3), ({"num_threads": 5}, 5)])
def test_threads_follow_the_cores_that_the_process_may_use(options, threads, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(3), raising=False)
    pool = make_env("envpool:CartPole-v1", options).open(list(range(8)))
    assert pool.vector.config["num_threads"] == threads
    pool.close()


@pytest.fixture
def _without_trials(monkeypatch):
    """Trying an environment in a subprocess takes seconds."""
    monkeypatch.setattr("jaxrl.envs.envpool.options._try_in_subprocess", lambda *_: None)


@pytest.mark.usefixtures("_without_trials")
@pytest.mark.parametrize(("name", "sizes"), [("Tetris-v0", [40]), ("Cleaner-v0", [4, 4, 4])])
def test_a_mask_over_several_parts_of_an_action_is_applied(name, sizes):
    env = make_env(f"envpool:{name}", {})
    assert env.spec.has_action_mask
    assert list(getattr(env.spec.action, "sizes", [env.spec.action.size])) == sizes
    raw = make_env(f"envpool:{name}", {"raw_action_mask": True})
    with contextlib.closing(env.open([0])) as pool, contextlib.closing(raw.open([0])) as theirs:
        ours, expected = pool.reset(), theirs.reset()
        for _ in range(3):
            mask = expected.observation["action_mask"][0]
            assert_same(ours.observation["action_mask"][0], mask.ravel())
            if len(sizes) == 1:
                chosen, parts = np.flatnonzero(mask)[-1], np.argwhere(mask)[-1]
            else:
                chosen = parts = mask.argmax(1)
            ours, expected = pool.step(np.int32([chosen])), theirs.step(np.int32([parts]))
            assert_same(ours.observation["grid"], expected.observation["grid"])
            assert not ours.last.any()  # as it is after an illegal move


@pytest.mark.usefixtures("_without_trials")
def test_a_robots_actor_does_not_see_what_is_privileged():
    name = "envpool:Go1JoystickFlatTerrain-v1"
    assert list(make_env(name, {}).spec.public.observation) == ["state"]
    assert make_env(name, {"privileged": []}).spec.privileged == ()


def test_procgen_asks_for_no_qt_where_envpool_brings_its_own(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool.procgen", types.SimpleNamespace(ProcgenEnvSpec=1))
    monkeypatch.setattr(ctypes, "CDLL", lambda *_: pytest.fail("Qt 5 was asked for"))
    envpool_import.load_procgen.__wrapped__()
