import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl import ops
from jaxrl.core.records import Context
from jaxrl.core.spaces import Box, Discrete, Spec
from jaxrl.networks import MLP, Network, Outputs
from tests.helpers import KEY, Memory, Target, assert_close, member, only, runner_of, small


class Torso(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.relu(nn.Dense(8, kernel_init=nn.initializers.orthogonal())(x))


class WithHeads(nn.Module):
    actions: int = 2
    gaussian: bool = False

    @nn.compact
    def __call__(self, x):
        x = Torso()(x)
        policy = nn.Dense(self.actions)(x)
        if self.gaussian:
            policy = ops.DiagonalGaussian(policy, self.param("spread", nn.initializers.zeros, (2,)))
        return policy, nn.Dense(1)(x)


class Shaky(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x * jax.random.bernoulli(self.make_rng("dropout"), shape=x.shape)


class Accumulator(Network):
    """Remembers the sum of the episode's observations."""

    @nn.nowrap
    def initial_carry(self):
        return jnp.zeros(2)

    @nn.compact
    def __call__(self, carry, inputs):
        def step(total, row):
            total = jnp.where(row.first[:, None], 0, total) + row.observation
            return total, total

        carry, totals = jax.lax.scan(step, carry, inputs)
        return carry, Outputs(ops.Categorical(nn.Dense(2)(totals)), nn.Dense(1)(totals)[..., 0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "changes", "env", "target"),
    [
        # Once it is solved, standardised advantages are noise, on which a seed may forget it.
        (Torso(), {"recurrent": "gru", "normalize_advantages": False}, Memory(), 0.95),
        (Accumulator(), {}, Memory(), 0.95),
        (WithHeads(), {}, Target(), -0.02),
        (WithHeads(gaussian=True), {}, Target(), -0.02),
    ],
    ids=["torso", "recurrent", "heads", "distribution"],
)
def test_an_own_network_and_optimizer_learn_under_vmap(network, changes, env, target):
    config = small(jaxrl.ppo, 150, num_envs=16, **changes)
    optimizer = optax.adamw(optax.linear_schedule(0.005, 0, config.num_gradient_steps))
    train = jaxrl.ppo.make_train(config, env=env, network=network, optimizer=optimizer)
    policies = jax.vmap(train)(jax.random.split(KEY, 2)).policy
    scores = jax.vmap(lambda policy: jaxrl.evaluate(policy, env, KEY, greedy=True))(policies)
    assert (scores.returns.mean(1) > target).all()


@pytest.mark.slow
@only("a2c")
def test_an_own_optimizer_sees_the_tree_of_weights(algorithm):
    labels = {"torsos_shared": "frozen", "policy_head": "free", "value_head": "free"}
    optimizer = optax.partition({"frozen": optax.set_to_zero(), "free": optax.sgd(0.1)}, labels)
    config = small(algorithm, shared_network=True)
    weights = algorithm.make_train(config, optimizer=optimizer)(KEY).policy.params.weights
    assert not weights["torsos_shared"]["dense_0"]["bias"].any()
    assert weights["value_head"]["bias"].all()


def test_separate_torsos_have_their_own_weights():
    agent = runner_of(small(jaxrl.a2c), network=Torso()).algorithm
    weights = agent.init(KEY).params.weights
    actor, critic = (weights[f"torsos_{name}"]["Dense_0"]["kernel"] for name in ("actor", "critic"))
    assert not np.allclose(actor, critic)


def test_pixels_are_scaled_in_the_torso():
    pixels = jnp.full((1, 2, 2), 255, jnp.uint8)
    assert MLP(()).apply({}, pixels).tolist() == [[1, 1, 1, 1]]
    assert MLP(()).apply({}, pixels[:, 0]).tolist() == [[255, 255]]


@pytest.mark.slow
def test_a_policy_carries_its_normaliser_and_passes_through_jit():
    config = small(jaxrl.a2c, env="Pendulum-v1", normalize_observations=True)
    policy = jaxrl.a2c.make_train(config)(KEY).policy
    statistics, observation = policy.params.observation_statistics, jnp.array([0.6, 0.8, 3.0])
    bare = policy.replace(params=policy.params._replace(observation_statistics=None))
    act = jax.jit(lambda policy, x: policy.act(x, policy.initial_carry(), KEY, greedy=True)[0])
    assert_close(act(policy, observation), act(bare, statistics.normalize(observation)), 1e-6)
    assert act(policy, observation) != act(bare, observation)

    sample = lambda key: policy.act(observation, policy.initial_carry(), key)[0]  # noqa: E731
    assert abs(jax.vmap(sample)(jax.random.split(KEY, 1000))).max() == 2
    with pytest.raises(jaxrl.ConfigError, match=r"shape \(5, 3\).*jax.vmap"):
        policy.act(jnp.zeros((5, 3)), policy.initial_carry(), KEY)
    stacked = jax.tree.map(lambda x: jnp.stack([x, x]), policy)
    with pytest.raises(jaxrl.ConfigError, match="several runs"):
        jaxrl.evaluate(stacked, "Pendulum-v1", KEY)
    assert jaxrl.evaluate(member(stacked, 0), "Pendulum-v1", KEY).lengths.max() == 200


@pytest.mark.parametrize(
    ("fields", "objects", "message"),
    [
        ({"network": "minatar_cnn"}, {}, r"needs \[height, width, channels\].*use network = 'mlp'"),
        ({}, {"network": Torso}, "must be an instance"),
        ({}, {"network": WithHeads(3)}, "Categorical over A = 2.*resize its heads"),
        ({}, {"network": WithHeads(gaussian=True)}, "must give a Categorical"),
        ({}, {"network": Shaky()}, "an argument `train`"),
        ({}, {"network": nn.Conv(1, (3, 3, 3))}, "network fails on a batch"),
        ({"recurrent": "gru"}, {"network": WithHeads()}, "has its own heads"),
        ({}, {"optimizer": optax.adam}, "must be an Optax transformation"),
    ],
)
def test_a_bad_network_or_optimizer_is_refused(algorithm, fields, objects, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        algorithm.make_train(fields, **objects)


def test_an_own_recurrent_network_needs_minibatches_of_whole_rollouts():
    with pytest.raises(jaxrl.ConfigError, match="does not divide the 4 environments"):
        jaxrl.ppo.make_train({"num_minibatches": 8}, env=Memory(), network=Accumulator())


def test_rainbows_wide_layers_are_noisy():
    spec = Spec(Box((4, 84, 84), "uint8"), Discrete(6))
    algorithm = jaxrl.load_config("dqn/rainbow_atari")._build(Context(spec))
    weights = jax.eval_shape(algorithm.init, KEY).params.weights
    assert sorted(weights["torsos_shared"]) == ["conv_0", "conv_1", "conv_2"]
    assert {weights["head"][x]["scales"].shape for x in ("actions_0", "state_0")} == {(512, 3137)}
