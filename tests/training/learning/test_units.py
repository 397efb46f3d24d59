"""The units of a task's rewards and observations change neither what is learned nor how well."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from benchmarks.tasks import Battery, Gamble
from jaxrl import extend, feeds, ops
from jaxrl.training.learning import units
from tests.helpers import KEY, collect, runner_of, small

# The factor on rewards, and the factor and the offset in deviations of an observation.
UNITS = np.float32([[1e-3, 1e-7, 0], [1e3, 1e7, 300], [1, 1e-7, -300]])
NARROW = {"total_steps": 3000, "hidden_sizes": (16,), "critic_sizes": (32, 32), "batch_size": 64}
SHORT = {
    "a2c": {"total_steps": 8000},
    "ppo": {"total_steps": 6000},
    "impala": {"total_steps": 20_000},
    "reinforce": {"total_steps": 2000, "rollout_length": 1},
    "pqn": {"total_steps": 16_000},
    "dqn": {"total_steps": 5000},
    "sac": NARROW,
    "td3": NARROW,
}


class Cue(extend.Env):
    """One step, whose only reward is 2 for the side that a reading shows and 1 for the other."""

    observation_space = spaces.Dict(
        reading=spaces.Box(-np.inf, np.inf, (1,)), fixed=spaces.Box(0, 1, (1,))
    )

    def __init__(self, pay, scale, offset, is_continuous=False):
        self.pay, self.scale, self.offset = pay, scale, offset
        self.action_space = spaces.Box(-1, 1, ()) if is_continuous else spaces.Discrete(2)

    def shown(self, side):
        reading = self.scale * (2.0 * side - 1 + self.offset)
        return {"reading": jnp.reshape(reading, 1), "fixed": jnp.full(1, 0.3)}

    def reset(self, key):
        side = jax.random.bernoulli(key)
        return side, extend.TimeStep(self.shown(side))

    def step(self, side, action, key):
        right = action if isinstance(self.action_space, spaces.Discrete) else (action + 1) / 2
        reward = self.pay * (1 + jnp.where(side, right, 1 - right))
        return side, extend.TimeStep(self.shown(side), reward, terminated=True)


def bare(name, env, **settings):
    config = jaxrl.load_config(name, **SHORT[name] | settings, num_logs=10)
    return getattr(jaxrl, name).make_train(config, env=env)(KEY)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"), [*((name, {}) for name in SHORT), ("dqn", {"num_atoms": 21})]
)
def test_the_defaults_learn_in_any_units_and_give_values_in_them(name, settings):
    def run(pay, scale, offset):
        env = Cue(pay, scale, offset, is_continuous=name in ("sac", "td3"))
        policy, _, metrics = bare(name, env, **settings)
        score = jaxrl.evaluate(policy, env, KEY, greedy=True).returns.mean()
        value = policy.value(env.shown(True), policy.initial_carry())
        return score / pay, value / pay, metrics["value"][-1] / pay

    scores, values, logged = jax.jit(jax.vmap(run))(*UNITS.T)
    assert scores.min() > 1.85
    np.testing.assert_allclose(values, 2, atol=0.25)
    np.testing.assert_allclose(logged, 1.8, atol=0.35)  # of actions that explore too


class CueOnHost(gymnasium.Env):
    observation_space, action_space = Cue.observation_space, spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.integers(2)
        self.seen = {"reading": np.float32([1e-7 * (self.side + 200)]), "fixed": np.ones(1, "f")}
        return self.seen, {}

    def step(self, action):
        return self.seen, 1e-3 * (action == self.side), True, False, {}


@pytest.mark.slow
def test_a_host_environment_may_have_any_units():
    policy = bare("ppo", CueOnHost).policy
    assert jaxrl.evaluate(policy, CueOnHost, KEY, greedy=True).returns == pytest.approx(1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"num_atoms": 51, "normalize_observations": False}])
def test_dqn_prefers_the_rare_large_reward_that_is_worth_more(settings):
    policy = bare("dqn", Gamble(), total_steps=20_000, **settings).policy
    arguments = (jnp.ones(1), policy.initial_carry())
    assert policy.act(*arguments, KEY, greedy=True)[0] == 1
    assert policy.value(*arguments) == pytest.approx(10, abs=2)


@pytest.mark.slow
@pytest.mark.optimized
def test_ppo_trades_a_battery_in_its_own_units():
    policy = bare("ppo", Battery(), total_steps=100_000).policy
    assert jaxrl.evaluate(policy, Battery(), KEY).returns.mean() > 100


@pytest.mark.parametrize("clips", [False, True])
def test_a_rare_reward_widens_the_unit_unless_rewards_are_clipped(clips):
    runner = runner_of(small(jaxrl.a2c, num_envs=20, rollout_length=20, clip_rewards=clips))
    state, rollout = collect(runner)
    rollout = rollout._replace(
        reward=jnp.zeros((20, 20)).at[0, 0].set(1000).at[1, 0].set(1),
        valid=jnp.ones((20, 20), bool),
        extras=rollout.extras._replace(discounted_return=jnp.zeros((20, 20))),
    )
    state, rewards, _ = runner.algorithm.actor.rewards(state, rollout)
    unit = 49.9374 if clips else 100  # the deviation, and a tenth of the largest
    assert state.params.reward_unit == pytest.approx(unit, 1e-4)
    assert rewards[:2, 0].tolist() == pytest.approx([10, 1 / unit], 1e-4)

    state, *_ = runner.algorithm.actor.rewards(state, rollout._replace(reward=0 * rollout.reward))
    assert state.params.reward_unit == pytest.approx(35.333 if clips else 100, 1e-3)


@pytest.mark.parametrize(
    ("rewards", "discounts", "plain", "reach"),
    [
        ([3, -4, 0, 0], [0, 0, 0, 0], 2.5, 4),  # No return is more than one reward.
        ([1, 1, 1, 1], [0.9, 0.9, 0.9, 0.9], 1, 10),
        ([0, 0, 0, 2], [0.99, 0.99, 0.99, 0], 1, 5),  # 2.5 times the largest
        ([1, 1, 1, 1], [1, 1, 1, 0], 1, 10),  # 2.5 times that of 4 steps
    ],
)
def test_the_units_of_a_buffers_batch(rewards, discounts, plain, reach):
    blank = feeds.Transitions._make([None] * len(feeds.Transitions._fields))
    valid, rows = jnp.arange(5)[None] < 4, jnp.float32([[[*rewards, 0]], [[*discounts, 0]]])
    batch = blank._replace(reward=rows[0], discount=rows[1], valid=valid)
    assert units.of_rewards(batch, None) == pytest.approx(plain)
    assert units.of_atoms(batch, None) * units.REACH == pytest.approx(reach, 1e-5)


@pytest.mark.parametrize(("scale", "offset"), [(1e-7, 0), (1e7, 0), (1e-7, 500), (40, 290)])
def test_standardising_undoes_any_scale_and_offset(scale, offset):
    batch = scale * (offset + jnp.array([[-1.0, 0], [1, 0]]))
    statistics = ops.RunningStatistics.init((2,)).update(batch)
    np.testing.assert_allclose(statistics.normalize(batch), [[-1, 0], [1, 0]], atol=1e-3)


@pytest.mark.parametrize("wanted", [False, True])
def test_pixels_and_booleans_are_standardised_only_if_asked(wanted):
    def statistics(config, observation):
        context = extend.Context(extend.Spec(observation, extend.Discrete(2)))
        init = extend.actor_critic(config, context).init
        return jax.eval_shape(init, KEY)[0].observation_statistics

    config = small(jaxrl.ppo, env="Breakout-MinAtar", normalize_pixels=wanted)
    parts = {
        "frame": extend.Box((4, 4, 3), "uint8"),
        "flags": extend.Box((3,), "bool"),
        "minatar": runner_of(config).context.spec.observation,
        "speed": extend.Box((3,)),
    }
    found = {name for name, x in statistics(config, parts).items() if x is not None}
    assert found == (parts.keys() if wanted else {"speed"})
