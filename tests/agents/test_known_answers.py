import jax
import numpy as np
import pytest

import jaxrl
from tests.agents import games
from tests.helpers import KEY

SMALL = {"num_envs": 8, "rollout_length": 12, "hidden_sizes": (16,), "num_logs": 2}
runners = pytest.mark.parametrize(
    "adapt", [games.compiled, pytest.param(games.hosted, marks=pytest.mark.slow)]
)


def trained(env, module=jaxrl.a2c, updates=150, **settings):
    settings = SMALL | {"learning_rate": 0.02, "total_steps": 96 * updates} | settings
    return module.make_train(module.Config(**settings), env=env)(KEY)


def value(policy, agent, observation, **more):
    ((name, agents),) = (x for x in policy.agents.items() if agent in x[1])
    one, seen = policy.policies[name], {"observation": observation, "agent_id": agents.index(agent)}
    return float(one.value(seen | more, one.initial_carry()))


@runners
def test_one_policy_finds_the_best_joint_action(adapt):
    policy = trained(adapt(games.Matrix)).policy
    seen = dict.fromkeys(games.Matrix.seen, np.ones(1))
    actions, _ = policy.act(seen, policy.initial_carry(), KEY, greedy=True)
    assert actions == {"agent_0": 2, "agent_1": 0}


@runners
def test_agents_with_other_spaces_learn_to_signal(adapt):
    result = trained(env := adapt(games.Signal), jaxrl.ppo, 60, num_epochs=2)
    assert list(result.policy.policies) == ["speaker", "listener"]
    assert {"speaker/entropy", "listener/value", "info/return/speaker"} < set(result.metrics)
    assert jaxrl.evaluate(result.policy, env, KEY, num_episodes=20).returns.mean() > 0.9


@runners
def test_the_values_of_agents_that_die_early_and_join_late(adapt):
    result = trained(env := adapt(games.Lives), gamma=0.5, updates=250)
    values = [value(result.policy, *x) for x in (("short", 0), ("long", 0), ("late", 3))]
    np.testing.assert_allclose(values, [1.5, 1.9375, 1.5], atol=0.03)
    scores = jaxrl.evaluate(result.policy, env, KEY, num_episodes=3)
    wanted = {"short": [2] * 3, "long": [5] * 3, "late": [2] * 3}
    assert {name: x.tolist() for name, x in scores.agent_returns.items()} == wanted
    np.testing.assert_allclose([*scores.returns, result.metrics["episode_return"][-1]], 3, 1e-6)
    assert result.metrics["episode_length"][-1] == 5
    assert result.metrics["info/return/long"][-1] == pytest.approx(5)
    assert result.metrics["step"][-1] == 96 * 250


@runners
def test_a_time_limit_bootstraps(adapt):
    policy = trained(adapt(games.Endless), jaxrl.impala, 250, gamma=0.5, optimizer="adam").policy
    values = [value(policy, name, np.ones(1)) for name in games.Endless.seen]
    np.testing.assert_allclose(values, [2, 6], atol=0.05)


@runners
def test_a_central_critic_gets_the_rows_of_its_own_agent_and_environment(adapt):
    policy = trained(adapt(games.Hidden), jaxrl.ppo, 40, central_critic=True, num_epochs=2).policy
    for cue in (0, 1):
        state = {"global_state": np.array([cue, 0.0])}
        assert value(policy, "agent_0", np.full(1, cue), **state) == pytest.approx(
            -2 * cue, abs=0.1
        )
        assert value(policy, "agent_1", np.zeros(1), **state) == pytest.approx(cue, abs=0.1)


@pytest.mark.slow
@runners
def test_a_memory_outlasts_another_agents_death(adapt):
    settings = {"recurrent": "gru", "recurrent_size": 16, "num_epochs": 2, "num_minibatches": 1}
    result = trained(env := adapt(games.Recall), jaxrl.ppo, 80, **settings)
    scores = jaxrl.evaluate(result.policy, env, KEY, num_episodes=20, greedy=True)
    assert scores.agent_returns["agent_1"].mean() == 1


def test_what_a_dead_agent_is_shown_and_paid_changes_nothing():
    class Haunted(games.Compiled):
        def __init__(self):
            super().__init__(games.Lives())
            self.scale = 0.0

        def step(self, state, actions, key):
            state, each = super().step(state, actions, key)
            is_dead = (state[0] > 2) * self.scale
            seen = (each["short"].observation * (1 - is_dead)).astype(int)
            each = {name: x._replace(reward=1.0 * state[0]) for name, x in each.items()}
            each["short"] = each["short"]._replace(observation=seen, reward=1 + 1e3 * is_dead)
            return state, each

    config = jaxrl.ppo.Config(**SMALL, total_steps=960, num_epochs=1)
    train = jaxrl.ppo.make_train(config, env=Haunted())
    calm, haunted = (train(KEY, env_options={"scale": x}) for x in (0.0, 1.0))
    assert haunted.metrics["episode_return"][-1] > calm.metrics["episode_return"][-1] + 100
    jax.tree.map(np.testing.assert_array_equal, calm.policy.params, haunted.policy.params)


@pytest.mark.parametrize("settings", [{}, {"microbatch_size": 9}])
def test_summed_values_are_those_of_the_team(settings):
    """The team gets 2, 2, 1, 2 and 2 thirds of `episode_return`, whoever is paid."""
    settings = settings | {"sum_values": True, "gamma": 0.5, "num_minibatches": 2}
    policy = trained(games.compiled(games.Lives), jaxrl.pqn, 200, **settings).policy
    start = (value(policy, "short", 0) + value(policy, "long", 0)) / 3
    assert start == pytest.approx((2 + 2 / 2 + 1 / 4 + 2 / 8 + 2 / 16) / 3, abs=0.03)
    assert value(policy, "long", 2) / 3 == pytest.approx((1 + 2 / 2 + 2 / 4) / 3, abs=0.03)
