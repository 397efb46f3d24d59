"""BatchNorm, Dropout and NNX."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxrl
from jaxrl import extend
from jaxrl.core.fingerprints import fingerprint
from jaxrl.networks import modes
from jaxrl.networks.building import as_linen
from jaxrl.networks.layers import BatchRenorm
from jaxrl.ops.kernels.first_weights import light_key
from tests.algorithms.off_policy.variants import Dial, make_train, tiny
from tests.helpers import KEY, assert_close, assert_same, small


class Flagged(nn.Module):
    rate: float = 0.0

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.75, name="norm")(x)
        return nn.Dropout(self.rate, deterministic=not train)(nn.tanh(nn.Dense(8)(x)))


class Bare(nn.Module):
    rate: float = 0.0

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(momentum=0.75, name="norm")(x)
        return nn.Dropout(self.rate)(nn.tanh(nn.Dense(8)(x)))


class Nnx(nnx.Module):
    def __init__(self, rate=0.0, inputs=4, *, rngs):
        self.norm = nnx.BatchNorm(inputs, momentum=0.75, rngs=rngs)
        self.layers = nnx.Sequential(nnx.Linear(inputs, 8, rngs=rngs), nnx.tanh)
        self.drop = nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x):
        return self.drop(self.layers(self.norm(x)))


KINDS = {"flagged": Flagged, "bare": Bare, "nnx": lambda rate=0.0: partial(Nnx, rate)}
X = np.float32(np.arange(24).reshape(6, 4) ** 1.5)
VALID = np.array([[True, True, False, True, True, True]])


def statistics(weights):
    return weights[modes.RUNNING].collections["batch_stats"]


def one_step(module, weights, x, valid, axis_name=None, key=KEY):
    def loss(weights, x):
        y = modes.apply(module, weights, x[0], now=modes.mode_of(weights))
        return {"loss": jnp.square(y - 1).sum(-1)[None], "zeros": (y == 0).mean(-1)[None]}

    descent = extend.Descent(optax.adamw(0.1, weight_decay=1.0), axis_name)
    with modes.learning(key=key):
        gradients, means = descent.gradients(loss, weights, x[None], valid=valid)
    return descent.apply(gradients, descent.init(weights), weights)[0], gradients, means


@pytest.mark.parametrize("kind", KINDS)
def test_statistics_move_by_their_momentum_toward_those_of_the_valid_rows_of_all_devices(kind):
    module = as_linen(KINDS[kind](), "network")
    weights = modes.init(module, KEY, X)[1]
    new, gradients, _ = jax.jit(partial(one_step, module))(weights, X, VALID)
    rows = X[VALID[0]]
    wanted = {"mean": 0.25 * rows.mean(0), "var": 0.75 + 0.25 * rows.var(0)}
    assert_close(statistics(new)["norm"], wanted)

    halves = jax.vmap(lambda *x: one_step(module, weights, *x, "d"), axis_name="d")
    shared, by_halves, _ = jax.jit(halves)(X.reshape(2, 3, 4), VALID.reshape(2, 1, 3))
    assert_close(jax.tree.map(lambda x: x[1], statistics(shared)["norm"]), wanted)
    del gradients[modes.RUNNING], by_halves[modes.RUNNING]
    assert_close(jax.tree.map(lambda x: x[0], by_halves), gradients)


def test_the_gradient_is_that_of_flaxs_own_training_mode():
    variables = Flagged().init(light_key(KEY), X, False)

    def loss(params):
        y, _ = Flagged().apply(variables | {"params": params}, X, True, mutable=["batch_stats"])
        return jnp.square(y - 1).sum(-1).mean()

    _, gradients, _ = one_step(Flagged(), modes.init(Flagged(), KEY, X)[1], X, VALID | True)
    del gradients[modes.RUNNING]
    assert_close(gradients, jax.grad(loss)(variables["params"]), 1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_dropout_acts_only_in_learning_with_a_new_mask_for_each_key(kind):
    module = as_linen(KINDS[kind](0.5), "network")
    weights, step = modes.init(module, KEY, X)[1], jax.jit(partial(one_step, module))
    shares = [step(weights, X, VALID, key=jax.random.key(n))[2]["zeros"] for n in range(8)]
    assert 0.4 < np.mean(shares) < 0.6 and np.ptp(shares) > 0
    assert (modes.apply(module, weights, X / 100, now=None) != 0)[1:].all()


def test_warm_renormalisation_gives_the_running_statistics_outputs():
    x, layer = np.float32([[0.0], [2.0]]), BatchRenorm(warm_up=1)
    weights = modes.init(layer, KEY, x)[1]
    learning = partial(modes.apply, layer, now=modes.Learning())
    assert_close(learning(weights, x), np.float32([[-1], [1]]), 1e-3)
    statistics(weights)["steps"] += 1
    assert_close(learning(weights, x), x, 2e-3)


def test_an_nnx_instance_keeps_its_weights_and_a_function_gets_each_runs_seed():
    def first(network, seed):
        weights = modes.init(as_linen(network, "network"), jax.random.key(seed), X)[1]
        return weights["layers"]["layers"]["0"]["kernel"]

    given = Nnx(rngs=nnx.Rngs(5))
    assert_same(first(given, 1), given.layers.layers[0].kernel[...])
    assert (first(Nnx, 1) != first(Nnx, 2)).all()
    same, other = (fingerprint(Nnx(rngs=nnx.Rngs(seed))) for seed in (5, 6))
    assert fingerprint(given) == same != other


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("kind", ["flagged", "nnx"])
def test_ppo_learns_with_them_on_two_devices_and_resumes(kind, tmp_path):
    config = jaxrl.ppo.Config(total_steps=20_480, num_devices=2, learning_rate=5e-3)
    network = KINDS[kind](0.05)
    whole = jaxrl.fit(config, tmp_path / "a", network=network)
    assert whole.metrics["running_return"][-1] > 80
    assert np.ptp(statistics(whole.policy.params.weights)["torsos_actor"]["norm"]["var"]) > 0
    jaxrl.fit(config, tmp_path / "b", network=network, callback=lambda _, run: run.stop())
    jaxrl.fit(config, tmp_path / "b", network=network)
    assert_same(jaxrl.load_policy(tmp_path / "b", network=network).params, whole.policy.params)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reinforce", "a2c", "dqn"])
def test_every_way_of_descending_moves_the_statistics(name):
    config = tiny(name) if name == "dqn" else small(getattr(jaxrl, name), microbatch_size=32)
    result = make_train(config, network=Bare(0.1))(KEY)
    assert not result.state.diverged_at
    assert all(
        (x["norm"]["var"] != 1).all() for x in statistics(result.policy.params.weights).values()
    )


class Judge(nnx.Module):
    def __init__(self, rngs):
        self.body, self.last = Nnx(inputs=5, rngs=rngs), nnx.Linear(8, 1, rngs=rngs)

    def __call__(self, observations, actions):
        return self.last(self.body(jnp.concatenate([observations, actions], -1)))


class Quadratic(nn.Module):
    @nn.compact
    def __call__(self, observations, actions):
        return nn.Dense(1)(jnp.concatenate([actions, actions**2], -1))[:, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "critic"), [("td3", Quadratic()), ("sac", Judge)])
def test_a_users_critic_leads_to_the_best_action(name, critic, tmp_path):
    config = tiny(name, 300, gamma=0.0, learning_rate=0.02, buffer_size=4096, num_batches=2)
    policy = jaxrl.fit(config, tmp_path, env=Dial(), critic=critic).policy
    seen = np.float32([1, 0, 0, 0])
    assert abs(policy.act(seen, policy.initial_carry(), KEY, greedy=True)[0][0] - 8) < 0.5
    assert abs(jaxrl.load_policy(tmp_path, critic=critic).value(seen, {"shared": ()}) - 1) < 0.2
    with pytest.raises(jaxrl.ConfigError, match="pass your own to load_policy as critic="):
        jaxrl.load_policy(tmp_path).value(seen, {"shared": ()})


@pytest.mark.parametrize(
    ("config", "critic", "message"),
    [
        ({"algorithm": "sac"}, Bare(), "in critic.*TypeError"),
        ({"algorithm": "td3", "num_atoms": 5}, Quadratic(), r"must give \[N, num_atoms\]"),
        ({"algorithm": "sac", "recurrent": "gru"}, Quadratic(), "either recurrent or your own"),
        ({"algorithm": "sac", "critic_sizes": [8]}, Quadratic(), "you passed your own critic"),
        ({"algorithm": "ppo"}, Quadratic(), "critic is for SAC"),
        ({"algorithm": "sac"}, 3, "critic is 3, but must be"),
    ],
)
def test_a_critic_that_cannot_serve_is_refused(config, critic, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        extend.make_train(config, critic=critic)


@pytest.mark.slow
@pytest.mark.optimized
def test_crossq_finds_the_value_of_a_task_with_no_targets():
    sizes = {"hidden_sizes": (32,), "critic_sizes": (32, 32), "batch_size": 64}
    config = jaxrl.crossq.Config(total_steps=3000, warm_up_steps=200, gamma=0.5, **sizes)
    policy, state, _ = jaxrl.crossq.make_train(config, env=Dial())(KEY)
    seen, carry = np.float32([1, 0, 0, 0]), policy.initial_carry()
    assert state.learner.critics.targets is None
    assert abs(policy.act(seen, carry, KEY, greedy=True)[0][0] - 8) < 0.5
    assert abs(policy.value(seen, carry) - 2) < 0.3
