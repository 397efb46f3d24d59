"""Brax, MuJoCo Playground, Craftax and Jumanji themselves."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.envs.making import make_env
from tests.helpers import KEY, assert_close, assert_same, collect, runner_of, small, untimed
from tests.runs.folders import interrupted, read_csv

pytestmark = pytest.mark.slow

CRAFTAX = "Craftax-Classic-Symbolic-v1"
TASKS = {
    "brax:inverted_pendulum": ({"episode_length": 5, "backend": "positional"}, None),
    "playground:CartpoleBalance": ({"episode_length": 5}, "info/reward/upright"),
    f"craftax:{CRAFTAX}": ({"max_timesteps": 5}, "info/achievements/collect_wood"),
    "jumanji:Snake-v1": ({"time_limit": 5}, None),
}


def brax_task():
    from brax import envs

    env = envs.get_environment("inverted_pendulum", backend="positional")
    return (
        env,
        env.reset,
        lambda x, action, _: env.step(x, action),
        lambda x: (x.obs, x.reward, x.done),
    )


def playground_task():
    from mujoco_playground import registry

    env = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    return (
        env,
        env.reset,
        lambda x, action, _: env.step(x, action),
        lambda x: (x.obs, x.reward, x.done),
    )


def craftax_task():
    from craftax.craftax_env import make_craftax_env_from_name

    env = make_craftax_env_from_name(CRAFTAX, auto_reset=False)
    return (
        env,
        lambda key: (*env.reset_env(key, env.default_params), jnp.zeros(()), jnp.array(False)),
        lambda x, action, key: env.step_env(key, x[1], action, env.default_params)[:4],
        lambda x: (x[0], x[2], x[3]),
    )


def jumanji_task():
    import jumanji

    env = jumanji.make("Snake-v1")
    return (
        env,
        env.reset,
        lambda x, action, _: env.step(x[0], action),
        lambda x: (x[1].observation._asdict(), x[1].reward, x[1].last()),
    )


@pytest.mark.parametrize("task", [brax_task, playground_task, craftax_task, jumanji_task])
def test_an_adapter_gives_the_suites_own_numbers_up_to_its_first_end(task):
    env, reset, step, read = task()
    ours = make_env(env, {})._one
    our_reset, our_step, reset, step = map(jax.jit, (ours.reset, ours.step, reset, step))
    (state, now), theirs = our_reset(KEY), reset(jax.random.key_data(KEY))
    assert_same(now.observation, read(theirs)[0])
    ours.action_space.seed(0)
    for key in jax.random.split(KEY, 1000):
        action = ours.action_space.sample()
        theirs = jax.tree.map(lambda x: np.asarray(x) if jax.typeof(x).weak_type else x, theirs)
        (state, now), theirs = our_step(state, action, key), step(theirs, action, key)
        assert_same((now.observation, now.reward, now.terminated), read(theirs))
        if now.last:
            break
    assert (now.terminated, now.last) == (task is not playground_task, True)


@pytest.mark.parametrize("env", TASKS)
def test_a_run_on_two_devices_resumes_exactly_and_logs(env, tmp_path, monkeypatch):
    options, logged = TASKS[env]
    config = small(jaxrl.ppo, env=env, env_options=options, num_devices=2, rollout_length=6)
    interrupted(config, tmp_path / "a", monkeypatch, 2)
    resumed, whole = (jaxrl.fit(config, tmp_path / name) for name in "ab")
    assert jax.tree.all(jax.tree.map(lambda x, y: (x == y).all(), resumed.state, whole.state))
    assert_same(untimed(resumed.metrics), untimed(whole.metrics))
    assert np.isfinite(whole.metrics["loss"]).all()
    assert whole.metrics["episode_length"][0] <= 5
    assert logged is None or np.isfinite(read_csv(tmp_path / "a")[logged][0])


def test_playgrounds_randomisers_and_warp_give_the_same_physics():
    from mujoco_playground import registry, wrapper

    from jaxrl.suites.playground import Playground

    def lighter(model, keys):
        masses = jax.vmap(lambda _: model.body_mass / 2)(keys)
        axes = jax.tree.map(lambda _: None, model).replace(body_mass=0)
        return model.replace(body_mass=masses), axes

    keys, actions = jax.random.split(KEY, 2), jnp.array([[1.0], [-1.0]])
    env, seeds = playground_task()[0], jax.random.key_data(keys)
    theirs = wrapper.BraxDomainRandomizationVmapWrapper(env, lambda x: lighter(x, keys))
    expected = jax.jit(lambda: theirs.step(theirs.reset(seeds), actions).obs)()
    warp = registry.load("CartpoleBalance", config_overrides={"impl": "warp"})
    ours = make_env(Playground(warp, randomizer=lighter), {})
    step = jax.jit(lambda: ours.step(ours.reset(keys)[0], jnp.zeros(2, bool), actions, keys)[1])
    assert_close(step().observation, expected)


def test_a_time_limit_in_jumanji_and_craftax_is_no_termination():
    for name in list(TASKS)[2:]:
        env = make_env(name, TASKS[name][0])._one

        def step(state, action, env=env):
            state, after = env.step(state, action, KEY)
            return state, (after.terminated, after.last)

        state = jax.jit(env.reset)(KEY)[0]
        ends = jax.lax.scan(step, state, jnp.arange(5) % 4)[1]  # The snake goes round.
        assert np.array(ends).tolist() == [[0] * 5, [0] * 4 + [1]]


def test_a_joint_mask_never_lets_an_illegal_pair_through():
    config = small(jaxrl.ppo, env="jumanji:Tetris-v0", rollout_length=4)
    runner = runner_of(config)
    seen = collect(runner)[1]
    masks = np.asarray(seen.observation["action_mask"])
    assert masks.shape[-1] == 4 * 10
    assert not masks.all()
    assert np.take_along_axis(masks, seen.action[..., None], -1).all()
    assert not seen.terminated.any()  # as an illegal move would be


def test_jumanji_is_recorded_with_its_own_renderer():
    from tests.experiments.videos.test_record import random_policy

    env = "jumanji:Snake-v1"
    frames = jaxrl.record(random_policy(env), env, KEY, max_steps=1).frames
    assert frames.shape == (2, 400, 400, 3)
    assert (frames[0] != frames[1]).any()


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("brax:hoper", {}, "brax:hopper"),
        ("playground:cartpolebalance", {}, "playground:CartpoleBalance"),
        ("craftax:Craftax-Symbolic", {}, "craftax:Craftax-Symbolic-v1"),
        ("jumanji:Snake", {}, "jumanji:Snake-v1"),
        ("jumanji:Connector-v3", {}, "Connector gives each of its agents a reward"),
        ("jumanji:Sokoban-v0", {}, "could not be downloaded"),
        ("playground:Go1JoystickFlatTerrain", {}, "Menagerie, which could not be downloaded"),
        ("playground:CartpoleBalance", {"randomize": True}, "no randomiser for this task"),
        ("playground:CartpoleBalance", {"impl": "cuda"}, "env_options.impl"),
        ("playground:CartpoleBalance", {"action_repeat": 0}, "action_repeat"),
        ("brax:hopper", {"episode_lenght": 9}, "episode_length"),
        (f"craftax:{CRAFTAX}", {"max_timestep": 9}, "max_timesteps"),
    ],
)
def test_bad_input_is_named_in_one_line(env, options, message, capfd):
    with pytest.raises(jaxrl.ConfigError, match=message) as caught:
        make_env(env, options)
    assert "\n" not in str(caught.value)
    assert capfd.readouterr() == ("", "")


def test_a_missing_extra_gives_its_install_command_and_the_others_are_listed(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "craftax", None)
    with pytest.raises(jaxrl.ConfigError, match=r"pip install.*\[craftax\]"):
        make_env(f"craftax:{CRAFTAX}", {})
    assert main(["list", "envs"]) == 0
    listed, said = capsys.readouterr()
    assert [x for x in TASKS if x not in listed.splitlines()] == [f"craftax:{CRAFTAX}"]
    assert "[craftax]" in said
