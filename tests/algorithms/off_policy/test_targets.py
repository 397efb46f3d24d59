"""Targets and losses, against values worked on paper and against rlax."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxrl
from jaxrl import dqn, extend, feeds, ops
from jaxrl.networks import Outputs
from tests.helpers import KEY, RAW, assert_close, collect, runner_of, small

ATOMS = np.linspace(-2, 2, 5, dtype=np.float32)
SEEDS = st.integers(0, 2**16)


def batch_of(observation, action, reward, discount, after):
    ones = np.ones_like(reward)
    return feeds.Transitions(observation, action, reward, discount, after, ones > 0, ones, (), ())


def table(name, with_atoms):
    """A policy whose outputs are written in its observations."""

    def look(observation, key):
        x = jnp.asarray(observation[name])
        values = jax.nn.softmax(x) @ ATOMS if with_atoms else x
        return Outputs(
            ops.EpsilonGreedy(values, jnp.zeros(x.shape[:2]), x if with_atoms else None), 0
        )

    return types.SimpleNamespace(look=look)


def dqn_terms(batch, importance=1.0, double=False, huber=False, atoms=()):
    online, target = (table(name, bool(atoms)) for name in ("online", "target"))
    switches = {"double": double, "huber": huber, "atoms": atoms}
    return dqn.loss(online, batch, importance, target=target, key=KEY, **switches)


@pytest.mark.parametrize(
    ("switches", "error", "loss"),
    [
        ({}, -5, 12.5),
        ({"double": True}, -2, 2),
        ({"huber": True}, -5, 4.5),
        ({"importance": 0.5}, -5, 6.25),
    ],
)
def test_dqn_on_paper(switches, error, loss):
    # Q is 3. The target is 4 + 8 / 2, or 4 + 2 / 2 for the action that the online network picks.
    after = {"online": [[[1.0, 0.0]]], "target": [[[2.0, 8.0]]]}
    signals = (jnp.array([[x]]) for x in (1, 4.0, 0.5))
    terms = dqn_terms(batch_of({"online": [[[9.0, 3.0]]]}, *signals, after), **switches)
    assert (terms["priority"].item(), terms["loss"].item()) == (error, loss)


@pytest.mark.parametrize("atoms", [(), tuple(ATOMS.tolist())], ids=["plain", "C51"])
@pytest.mark.parametrize("double", [False, True])
@given(seed=SEEDS)
def test_dqn_agrees_with_rlax(double, atoms, seed):
    rng = np.random.default_rng(seed)
    now, online, target = np.float32(rng.normal(size=(3, 1, 16, 3, *[5] * bool(atoms))))
    action, reward = rng.integers(3, size=(1, 16)), np.float32(rng.integers(-6, 7, (1, 16)) / 2)
    signals = tuple(map(jnp.array, (action, reward, rng.choice([0, 0.9, 1], (1, 16)))))
    batch = batch_of({"online": now}, *signals, {"online": online, "target": target})

    def theirs(now, signals, target, chooser):
        if not atoms:
            return -rlax.double_q_learning(now, *signals, target, chooser)
        values, grid = jax.nn.softmax(chooser) @ ATOMS, jnp.array(ATOMS)
        return rlax.categorical_double_q_learning(grid, now, *signals, grid, target, values)

    expected = jax.vmap(jax.vmap(theirs))(now, signals, target, online if double else target)
    assert_close(dqn_terms(batch, double=double, atoms=atoms)["priority"], expected)


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [
        (0.0, 1.0, [0.1, 0.2, 0.3, 0.4, 0]),  # Every atom lands on another.
        (0.5, 0.0, [0, 0, 0.5, 0.5, 0]),
        (0.0, 0.5, [0, 0.2, 0.6, 0.2, 0]),
        (2.0, 1.0, [0, 0, 0.1, 0.2, 0.7]),
    ],
)
def test_a_projection_on_paper(reward, discount, expected):
    arguments = (reward, discount, [0.1, 0.2, 0.3, 0.4, 0], ATOMS)
    assert_close(ops.categorical_targets(*map(jnp.array, arguments)), np.array(expected))


def test_pqns_lambda_return_on_paper():
    rewards, values = jnp.array([1.0, 2, 3, 4]), jnp.array([7.0, 2, 4, 8, 16])
    returns = ops.lambda_returns(rewards, jnp.full(4, 0.5), values, lambda_=0.5)
    assert returns.tolist() == [2.75, 5, 8, 12]


@pytest.mark.slow
def test_pqns_loss_is_that_of_rlaxs_q_lambda():
    changes = {"num_epochs": 1, "num_minibatches": 1, "rollout_length": 6, "reward_scale": 0.5}
    runner = runner_of(small(jaxrl.pqn, gamma=0.9, q_lambda=0.7, **changes, **RAW))
    state, rollout = collect(runner)
    assert rollout.valid.all()
    look = runner.policy(state.params).look
    now, after = (look(x)[0].values for x in (rollout.observation, rollout.next_observation))
    signals = (rollout.action, rollout.reward / 2, jnp.full((6, 4), 0.9))
    errors = jax.vmap(rlax.q_lambda, (1, 1, 1, 1, 1, None))(now, *signals, after, 0.7)
    assert_close(
        jax.jit(runner.algorithm.learn)(state, rollout, KEY)[1]["loss"], (errors**2).mean() / 2
    )


def continuous(algorithm, **changes):
    """An algorithm, a state whose networks all differ, and a batch of Pendulum."""
    sizes = {"critic_sizes": (8,), "warm_up_steps": 0, "batch_size": 16}
    sizes |= {"normalize_observations": False, "normalize_rewards": False}
    runner = runner_of(small(algorithm, **sizes, **changes))
    state, rng = jax.jit(runner.algorithm.init)(KEY), np.random.default_rng(0)

    def drawn(tree, stacked=False):
        # Small biases, or one critic would be the lesser on every row.
        return jax.tree.map(
            lambda x: np.float32(rng.normal(0, (x.ndim - stacked) ** 2 / 10, x.shape)), tree
        )

    critics = state.critics._replace(
        weights=drawn(state.critics.weights, True), targets=drawn(state.critics.targets, True)
    )
    state = state._replace(params=drawn(state.params), critics=critics)
    if algorithm is jaxrl.td3:
        state = state._replace(target=drawn(state.target))
    seen, after, action = drawn((np.empty((1, 16, 3)), np.empty((1, 16, 3)), np.empty((1, 16, 1))))
    signals = (np.float32(x) for x in (rng.normal(size=(1, 16)), rng.choice([0, 0.9], (1, 16))))
    judges = extend.Critics(runner.config, runner.context, runner.algorithm.actor)
    return runner, judges, state, batch_of(seen, action, *signals, after)


def each_value(judges, both, seen, action):
    alone = (jax.tree.map(lambda x, i=i: x[i : i + 1], both) for i in range(2))
    return [judges.value(extend.CriticState(x, None, None), seen, action) for x in alone]


def critic_loss(judges, state, batch, next_action, bonus=0, pessimistic=True):
    now = each_value(judges, state.critics.weights, batch.observation, batch.action / 2)
    ahead = each_value(judges, state.critics.targets, batch.next_observation, next_action)
    assert 0 < (ahead[0] < ahead[1]).mean() < 1
    ahead = [jnp.minimum(*ahead)] * 2 if pessimistic else ahead
    td = jax.vmap(jax.vmap(rlax.td_learning))
    errors = [
        td(q, batch.reward, batch.discount, v + bonus) for q, v in zip(now, ahead, strict=True)
    ]
    return sum((x**2).mean() / 2 for x in errors)


def moved(old, new, share):
    return jax.tree.map(lambda x, y: x + share * (y - x), old, new)


@pytest.mark.parametrize("pessimistic", [True, False])
def test_a_step_of_sac(pessimistic):
    changes = {"temperature": 0.3, "tau": 0.25, "pessimistic": pessimistic, "learning_rate": 0.01}
    runner, judges, state, batch = continuous(jaxrl.sac, **changes)
    after, metrics = jax.jit(runner.algorithm.learn)(state, batch, KEY)

    def act(observation, noise):
        mean, log_std, *_ = runner.policy(state.params).look(observation).distribution
        u, std = np.float64(mean + np.exp(log_std) * noise), np.exp(log_std)
        log_prob = stats.norm.logpdf(u, mean, std) + 2 * np.log(np.cosh(u))
        return np.float32(np.tanh(u)), np.float32(log_prob.sum(-1))

    noise = jax.random.normal(KEY, (2, 1, 16, 1))
    action, log_prob = act(batch.next_observation, noise[0])
    assert_close(
        metrics["loss"], critic_loss(judges, state, batch, action, -0.3 * log_prob, pessimistic)
    )
    assert_close(after.critics.targets, moved(state.critics.targets, after.critics.weights, 0.25))

    action, log_prob = act(batch.observation, noise[1])
    values = np.array(each_value(judges, after.critics.weights, batch.observation, action))
    value = values.min(0) if pessimistic else values.mean(0)
    assert_close(metrics["policy_loss"].value, (0.3 * log_prob - value).mean())
    # Adam's first step is as long as its rate. An entropy under the target raises the temperature.
    assert_close(after.log_temperature, np.log(0.3) + 0.01 * np.sign(-1 + log_prob.mean()))


def test_two_steps_of_td3():
    runner, judges, state, batch = continuous(jaxrl.td3, target_noise=1.0, tau=0.25)
    learn = jax.jit(runner.algorithm.learn)
    first, metrics = learn(state, batch, KEY)
    slow = runner.policy(extend.Params(state.target)).look(batch.next_observation)[0].mode() / 2
    action = np.clip(slow + np.clip(jax.random.normal(KEY, (1, 16, 1)), -0.5, 0.5), -1, 1)
    assert_close(metrics["loss"], critic_loss(judges, state, batch, action))
    delayed = [(x.params.weights, x.target, x.critics.targets) for x in (state, first)]
    assert_close(*delayed, 0)

    second, metrics = learn(first, batch, KEY)
    action = runner.policy(state.params).look(batch.observation)[0].mode() / 2
    value = each_value(judges, second.critics.weights, batch.observation, action)[0]
    assert_close(metrics["policy_loss"].value, -value.mean())
    seen, policy = batch.observation[:, :1], runner.policy(second.params)
    judged = judges.value(second.critics, seen, policy.look(seen)[0].mode() / 2)
    assert_close(policy.value(seen[0, 0], policy.initial_carry()), judged[0, 0])
    assert_close(second.target, moved(state.target, second.params.weights, 0.25))
    assert_close(second.critics.targets, moved(state.critics.targets, second.critics.weights, 0.25))


def squashed(mean, log_std, low, high):
    return ops.SquashedGaussian(
        *(jnp.full(1, x, jnp.float32) for x in (mean, log_std, (high + low) / 2, (high - low) / 2))
    )


@pytest.mark.parametrize(("low", "high"), [(-1, 1), (2, 10), (-0.3, 0.1)])
def test_a_squashed_density_is_the_slope_of_its_own_samples_distribution(low, high):
    policy, edges = squashed(0.4, -0.3, low, high), np.linspace(low, high, 21)
    points = np.float32(low + (high - low) * (np.arange(2000) + 0.5) / 2000)
    masses = np.exp(jax.vmap(policy.log_prob)(points[:, None])).reshape(20, -1).mean(1) * np.diff(
        edges
    )
    assert masses.sum() == pytest.approx(1, abs=1e-4)
    samples = jax.vmap(policy.sample)(jax.random.split(KEY, 100_000))
    np.testing.assert_allclose(np.histogram(samples, edges)[0] / 100_000, masses, atol=0.003)


@pytest.mark.parametrize("mean", [-40.0, -10.0, 10.0, 40.0])
def test_the_log_probability_stays_exact_where_tanh_rounds_to_a_bound(mean):
    def log_prob(mean):
        return squashed(mean, 0, 2, 10).squash(jnp.zeros(1))[1]

    # log cosh(u) is |u| - log 2 out there.
    assert_close(log_prob(mean), stats.norm.logpdf(0) + 2 * (abs(mean) - np.log(2)))
    assert jax.grad(log_prob)(mean) == pytest.approx(2 * np.sign(mean))
    policy = squashed(mean, 0, 2, 10)
    assert np.isfinite(policy.log_prob(policy.mode()))


def test_each_environment_tosses_its_own_coin_among_allowed_actions():
    values = jnp.tile(jnp.array([1.0, -jnp.inf, 5, 2]), (60_000, 1))
    actions = ops.EpsilonGreedy(values, jnp.full(1, 0.3)).sample(KEY)
    np.testing.assert_allclose(np.bincount(actions) / 60_000, [0.1, 0, 0.8, 0.1], atol=0.005)
