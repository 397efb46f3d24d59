"""One update of each algorithm, beside a plain rewrite of it on rlax and distrax."""

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rlax

import jaxrl
from jaxrl.training.learning.minibatches import permutations
from tests.helpers import KEY, RAW, Constant, assert_close, collect, runner_of, small

SHARED = RAW | {
    "env_options": {"max_steps_in_episode": 14},
    "rollout_length": 32,
    "gamma": 0.9,
    "entropy_coef": 0.3,
    "value_coef": 0.6,
    "max_grad_norm": np.inf,
}


def forward(weights, x):
    def tower(torso, head):
        hidden = weights[torso]["dense_0"]
        features = jnp.tanh(x @ hidden["weight"].T + hidden["bias"])
        return features @ weights[head]["weight"].T + weights[head]["bias"]

    logits, values = tower("torsos_actor", "policy_head"), tower("torsos_critic", "value_head")
    return distrax.Categorical(logits), values[..., 0]


def advantages_and_values(weights, trajectory):
    """Each advantage as its own forward sum of TD errors, up to the episode's end."""
    observations = np.concatenate([trajectory.observation, [trajectory.next_timestep.observation]])
    values, valid = np.array(forward(weights, observations)[1]), np.array(trajectory.valid)
    errors = np.array(trajectory.reward + 0.9 * ~trajectory.terminated * values[1:] - values[:-1])
    advantages = np.zeros_like(errors)
    for t, b in np.ndindex(valid.shape):
        for later in range(t, len(valid)):
            if not valid[later, b]:
                break
            advantages[t, b] += (0.9 * 0.7) ** (later - t) * errors[later, b]
    assert 0 < trajectory.terminated.sum() < (~valid).sum()
    return advantages, values[:-1]


def sgd(weights, gradients):
    return jax.tree.map(lambda w, g: w - 0.5 * g, weights, gradients)


def test_the_return_normaliser_can_have_its_own_discount():
    options = {"terminate_at": 3, "reward": 100.0}
    config = small(jaxrl.a2c, 1, env_options=options, normalize_returns=True, return_gamma=0.5)
    state = jaxrl.a2c.make_train(config, env=Constant())(KEY).state
    assert_close(state.learner.return_statistics.variance, np.var([100, 150, 175]))


def test_a2c():
    runner = runner_of(
        small(jaxrl.a2c, policy_coef=0.4, gae_lambda=0.7, **SHARED), optimizer=optax.sgd(0.5)
    )
    state, trajectory = collect(runner)
    weights, valid = state.params.weights, np.array(trajectory.valid)
    advantages, old_values = (x[valid] for x in advantages_and_values(weights, trajectory))

    def loss(weights):
        policy, values = forward(weights, trajectory.observation[valid])
        critic = jnp.square(old_values + advantages - values).mean()
        actor = (policy.log_prob(trajectory.action[valid]) * advantages).mean()
        return 0.6 * critic - 0.4 * actor - 0.3 * policy.entropy().mean()

    expected_loss, gradients = jax.value_and_grad(loss)(weights)
    state, metrics = jax.jit(runner.algorithm.learn)(state, trajectory, KEY)
    assert_close(state.params.weights, sgd(weights, gradients))
    assert_close(metrics["loss"], expected_loss)


@pytest.mark.parametrize(("sums", "divisor"), [(False, 4), (True, 1)])
def test_impala(sums, divisor):
    settings = SHARED | {"rho_clip": 1.2, "c_clip": 1.0, "vtrace_lambda": 0.7}
    config = small(jaxrl.impala, sum_over_envs=sums, **settings)
    runner = runner_of(config, optimizer=optax.sgd(0.5))
    state, trajectory = collect(runner)
    # The learner has moved on since the rollout.
    weights = jax.tree.map(
        lambda w: w + 0.3 * jax.random.normal(KEY, w.shape), state.params.weights
    )
    state = state._replace(params=state.params._replace(weights=weights))
    valid, after = np.array(trajectory.valid), trajectory.next_timestep.observation
    observations = np.concatenate([trajectory.observation, [after]])

    def outputs(weights):
        policy, values = forward(weights, observations)
        return policy[:-1].log_prob(trajectory.action), policy[:-1].entropy(), values

    log_probs, _, values = map(np.array, outputs(weights))
    ratios = np.exp(log_probs - trajectory.extras.log_prob)
    assert ratios.min() < 0.9 < 1.2 < ratios.max()
    rewards, discounts = np.array(trajectory.reward), 0.9 * ~np.array(trajectory.terminated)
    errors, advantages = np.zeros((33, 4)), np.zeros((32, 4))
    for t, b in reversed(np.argwhere(valid)):
        delta = rewards[t, b] + discounts[t, b] * values[t + 1, b] - values[t, b]
        ahead = discounts[t, b] * 0.7 * errors[t + 1, b]
        errors[t, b] = min(ratios[t, b], 1.2) * delta + min(ratios[t, b], 1) * ahead
        advantages[t, b] = min(ratios[t, b], 1.2) * (delta + ahead)

    def loss(weights):
        log_probs, entropy, predictions = outputs(weights)
        critic = 0.5 * jnp.square(values + errors - predictions)[:-1]
        return (-log_probs * advantages + 0.6 * critic - 0.3 * entropy)[valid].sum() / divisor

    expected_loss, gradients = jax.jit(jax.value_and_grad(loss))(weights)
    state, metrics = jax.jit(runner.algorithm.learn)(state, trajectory, KEY)
    assert_close(state.params.weights, sgd(weights, gradients), 1e-4)
    assert_close(metrics["loss"], expected_loss, 1e-4)


@pytest.mark.parametrize("standardise", [True, False])
def test_ppo(standardise):
    config = small(
        jaxrl.ppo,
        gae_lambda=0.7,
        num_epochs=3,
        num_minibatches=2,
        clip_range=0.05,
        value_clip_range=0.3,
        normalize_advantages=standardise,
        **SHARED,
    )
    runner = runner_of(config, optimizer=optax.sgd(0.5))
    state, trajectory = collect(runner)
    weights, valid = state.params.weights, np.ravel(trajectory.valid)
    advantages, old_values = map(np.ravel, advantages_and_values(weights, trajectory))
    observations, actions = trajectory.observation.reshape(-1, 4), trajectory.action.ravel()
    old_log_probs, targets = (
        forward(weights, observations)[0].log_prob(actions),
        old_values + advantages,
    )

    def loss(weights, rows):
        policy, values = forward(weights, observations[rows])
        ratios = jnp.exp(policy.log_prob(actions[rows]) - old_log_probs[rows])
        a, old = advantages[rows], old_values[rows]
        a = (a - a.mean()) / (a.std() + 1e-8) if standardise else a
        clipped = old + jnp.clip(values - old, -0.3, 0.3)
        critic = jnp.maximum(*(rlax.l2_loss(v, targets[rows]) for v in (values, clipped))).mean()
        total = rlax.clipped_surrogate_pg_loss(ratios, a, 0.05) + 0.6 * critic
        total -= 0.3 * policy.entropy().mean()
        return total, (
            total,
            (ratios - 1 - jnp.log(ratios)).mean(),
            (abs(ratios - 1) > 0.05).mean(),
        )

    logged, sizes = [], []
    for rows in np.array(permutations(KEY, 3, valid.size)).reshape(6, -1):
        gradients, terms = jax.grad(loss, has_aux=True)(weights, rows[valid[rows]])
        weights = sgd(weights, gradients)
        logged.append(terms)
        sizes.append(valid[rows].sum())

    state, metrics = jax.jit(runner.algorithm.learn)(state, trajectory, KEY)
    assert_close(state.params.weights, weights, 1e-4)
    actual = np.array([metrics[name] for name in ("loss", "kl", "clip_fraction")])
    assert_close(actual, np.average(logged, 0, sizes), 1e-4)
    assert 0 < metrics["clip_fraction"] < 1
    assert_close(metrics["explained_variance"], 1 - advantages[valid].var() / targets[valid].var())
