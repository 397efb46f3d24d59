"""A step that is not finite is left out if it ends its episode, and otherwise ends the run."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl import extend
from jaxrl.feeds import Buffer
from tests.helpers import KEY, RAW, assert_same, collect, runner_of, small


class Fragile(extend.Env):
    """Shows its age and pays 1. Step number `life` has `bad` in its `part`."""

    observation_space, action_space = spaces.Box(0, 99, (1,)), spaces.Discrete(2)

    def __init__(self, life=60, part="reward", bad=np.nan, ends=True):
        self.life, self.part, self.bad, self.ends = life, part, bad, ends

    def reset(self, key):
        return 0, extend.TimeStep(np.zeros(1, np.float32))

    def step(self, age, action, key, xp=jnp):
        age += 1
        parts = {"reward": 1.0, "observation": age * xp.ones(1, np.float32)}
        parts[self.part] = xp.where(age == self.life, np.float32(self.bad), parts[self.part])
        return age, extend.TimeStep(**parts, terminated=(age == self.life) & self.ends)


class OnHost(gymnasium.Env):
    observation_space, action_space = Fragile.observation_space, Fragile.action_space

    def __init__(self, env):
        self.env = env

    def reset(self, **_):
        self.age, now = self.env.reset(None)
        return now.observation, {}

    def step(self, action):
        self.age, now = self.env.step(self.age, action, None, np)
        return now.observation, float(now.reward), bool(now.terminated), False, {}


@pytest.fixture(params=["compiled", "host"])
def fragile(request):
    def build(**options):
        env = Fragile(**options)
        return env if request.param == "compiled" else lambda: OnHost(env)

    return build


def test_no_row_or_draw_leads_to_the_step_or_from_it():
    config = small(jaxrl.a2c, num_envs=1, rollout_length=8, **RAW)
    _, rollout = collect(runner_of(config, Fragile(3, "observation")))
    assert rollout.valid[:, 0].tolist() == [True, True, False, False] * 2
    assert rollout.observation[:, 0, 0].tolist() == [0, 1, 2, 0] * 2
    buffer = Buffer(16, gamma=0.5, n_step=3)
    drawn = buffer.sample(buffer.add(buffer.init(rollout), rollout), KEY, 64)
    parts = (
        drawn.observation[..., 0],
        drawn.reward,
        drawn.discount,
        drawn.next_observation[..., 0],
    )
    found = {tuple(x) for x in np.stack(parts, -1)[np.asarray(drawn.valid)].tolist()}
    assert found == {(0, 1.5, 0.25, 2), (1, 1, 0.5, 2)}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "dqn", "reinforce"])
def test_whatever_the_step_held_the_run_is_the_same_and_counts_it(name, fragile):
    algorithm, sizes = getattr(jaxrl, name), {"total_steps": 512, "num_logs": 1}
    sizes |= {"dqn": {"warm_up_steps": 64}, "reinforce": {"rollout_length": 64}}.get(name, {})
    envs = [fragile(part="reward", bad=np.inf), fragile(part="observation")]
    one, other = (algorithm.make_train(small(algorithm, **sizes), env=x)(KEY) for x in envs)
    assert_same(one.policy.params, other.policy.params)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(one.policy.params))
    assert one.metrics["blow_ups"] == one.metrics["episodes"] == (12 if name == "reinforce" else 8)
    assert one.metrics["episode_return"] == one.metrics["episode_length"] == 59
    assert_same(tuple(jaxrl.evaluate(one.policy, envs[0], KEY, num_episodes=1)), ([59], [59]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"life": 10}, "blew up on more than 2% of its recent steps at step"),
        ({"life": 20, "ends": False, "bad": np.inf}, "at step 128 and did not end the episode"),
        ({"life": 20, "ends": False, "part": "observation"}, "at step 128 and did not end"),
    ],
)
def test_a_run_stops_if_it_is_common_or_the_episode_goes_on(fragile, options, message, tmp_path):
    config, env = small(jaxrl.a2c, 20), fragile(**options)
    with pytest.raises(jaxrl.DivergedError, match=message):
        jaxrl.fit(config, tmp_path, env=env)
    with pytest.raises(jaxrl.DivergedError, match=message):
        jaxrl.a2c.make_train(config, env=env)(KEY)
    if not options.get("ends", True):
        with pytest.raises(jaxrl.DivergedError, match="did not end"):
            jaxrl.evaluate(jaxrl.load_policy(tmp_path), env, KEY, num_episodes=1)
