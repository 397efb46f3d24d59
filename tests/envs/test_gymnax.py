import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces
from gymnax.wrappers.purerl import FlattenObservationWrapper

import jaxrl
from jaxrl.core.spaces import Box, Discrete
from jaxrl.envs.making import make_env
from tests.helpers import (
    KEY,
    Clock,
    Constant,
    assert_close,
    assert_same,
    collect,
    only,
    play,
    runner_of,
    small,
)

# MNISTBandit downloads its images.
NAMES = [name for name in gymnax.registered_envs if not name.startswith("MNIST")]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@only("ppo")
def test_every_gymnax_environment_builds_a_whole_program(algorithm, name):
    train = algorithm.make_train(small(algorithm, env=name))
    assert jax.eval_shape(train, KEY).metrics["loss"].shape == (4,)


@pytest.mark.parametrize("name", ["FrozenLake-misc", "BernoulliBandit-misc", "PointRobot-misc"])
def test_environments_with_unusual_types_train(name):
    metrics = jaxrl.a2c.make_train(small(jaxrl.a2c, 20, env=name, num_logs=1))(KEY).metrics
    assert all(np.isfinite(x).all() for x in metrics.values())


@pytest.mark.parametrize(
    "wrap", [lambda env: env, FlattenObservationWrapper], ids=["plain", "wrapped"]
)
@pytest.mark.parametrize(
    ("options", "terminated"),
    [
        ({"terminate_at": 2}, True),
        ({"max_steps_in_episode": 2}, False),
        ({"terminate_at": 2, "max_steps_in_episode": 2}, True),
    ],
)
def test_the_reset_comes_on_the_step_after_the_last(wrap, options, terminated):
    rows = jax.tree.map(lambda x: x.ravel().tolist(), play(make_env(wrap(Clock()), options), 4))
    assert rows.observation == [1, 2, 0, 1]
    assert rows.reward == [1, 1, 0, 1]
    assert rows.first == [False, False, True, False]
    assert rows.terminated == [False, terminated, False, False]
    assert rows.truncated == [False, not terminated, False, False]


def test_a_wrapper_is_not_bypassed():
    env, params = gymnax.make("Catch-bsuite")
    assert make_env((FlattenObservationWrapper(env), params), {}).spec.observation == Box((50,))


def test_a_step_equals_gymnaxs_own():
    (env, params), adapted = gymnax.make("CartPole-v1"), make_env("CartPole-v1", {"gravity": 3})
    state, timestep = adapted.reset(KEY[None])
    _, after = adapted.step(state, timestep.last, jnp.ones(1, int), KEY[None])
    _, start = env.reset_env(KEY, params)
    assert_close(
        after.observation[0], env.step(KEY, start, 1, params.replace(gravity=3.0))[0], 1e-7
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if name.endswith("MinAtar")])
def test_minatar_loses_nothing_as_booleans(name):
    env = make_env(name, {})
    assert jax.eval_shape(env.reset, KEY[None])[1].observation.dtype == bool
    as_floats = make_env(gymnax.make(name), {})
    state, timestep = as_floats._like
    as_floats._like = state, timestep._replace(observation=as_floats.spec.observation)
    observations = play(as_floats, 300, 4).observation
    assert observations.dtype == jnp.float32
    assert np.unique(observations).tolist() == [0, 1]


def test_options_reach_the_constructor_and_the_parameters():
    env = make_env("Catch-bsuite", {"rows": 6, "max_steps_in_episode": 1e2})
    assert (env.spec.observation, env.spec.action) == (Box((6, 5)), Discrete(3))
    assert env.params.max_steps_in_episode == 100


def test_environments_get_keys_that_every_sampler_takes():
    class Arrivals(Constant):
        def pay(self, key, state, action, params):
            return jax.random.poisson(key, 3.0)

    _, trajectory = collect(runner_of(small(jaxrl.a2c, rollout_length=500), Arrivals()))
    assert trajectory.reward.mean() == pytest.approx(3, abs=0.2)


def test_actions_are_clipped_and_shaped():
    spec = make_env("PointRobot-misc", {}).spec
    assert_same(spec.env_action(jnp.array([5, -0.05])), np.float32([0.1, -0.05]))


@pytest.mark.parametrize(
    ("name", "reading", "is_task"),
    [
        *((name, (), True) for name in ("DiscountingChain-bsuite", "Freeway-MinAtar")),
        *(
            (f"{name}-misc", (), True)
            for name in ("BernoulliBandit", "GaussianBandit", "PointRobot")
        ),
        ("PointRobot-misc", ["no_horizons"], False),
        ("Pendulum-v1", (), False),
    ],
)
def test_a_horizon_that_is_part_of_the_task_terminates(name, reading, is_task):
    env = make_env(name, {"max_steps_in_episode": 1}, 0, reading)
    action = jnp.zeros((1, *env.spec.action.shape), env.spec.action.dtype)
    _, now = jax.jit(lambda keys: env.step(env.reset(keys)[0], np.zeros(1, bool), action, keys))(
        KEY[None]
    )
    assert (now.terminated[0], now.truncated[0]) == (is_task, not is_task)


class NoActions(Constant):
    def action_space(self, params):
        return spaces.Tuple([])


class Broken(Constant):
    def pay(self, key, state, action, params):
        return jnp.ones(2)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPol-v1", {}, "unknown env 'CartPol-v1'; did you mean 'CartPole-v1'"),
        ("CartPole-v0", {}, "did you mean 'gymnasium:CartPole-v0'"),
        ("breakout", {}, "did you mean 'Breakout-MinAtar'"),
        ("CartPole-v1", {"gravty": 1}, "env_options entry 'gravty'; did you mean 'gravity'"),
        ("CartPole-v1", {"gravity": "x"}, "env_options.gravity is 'x', but must be a number"),
        ("CartPole-v1", {"max_steps_in_episode": 0}, "max_steps_in_episode is 0.*at least 1"),
        ("Catch-bsuite", {"rows": "x"}, "check env_options"),
        (Constant, {}, "must be a name.*an instance"),
        (NoActions(), {}, "env has the unsupported action space Tuple.*wrap it"),
        (Broken(), {}, "env fails on its first reset and step"),
    ],
)
def test_a_bad_environment_is_refused_before_compiling(env, options, message, compiles):
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.a2c.make_train({"env_options": options}, env=env)
    assert "jit(run)" not in compiles
