"""What a network sees of each kind of space, and which actions it can send."""

import collections
import dataclasses
import json
import zipfile

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnax.environments import spaces as gymnax_spaces

import jaxrl
from jaxrl.core.records import Context
from jaxrl.envs.making import make_env
from jaxrl.networks import MLP
from jaxrl.networks.heads import _limited
from jaxrl.networks.policy import encode
from tests.envs.toys import LEARN, reward_per_step, toy, train
from tests.helpers import KEY, RAW, Constant, Target, assert_close, small


def untrained(env, network=None, reading=(), **settings):
    spec = make_env(env, {}, 0, reading).spec
    algorithm = small(jaxrl.a2c, **RAW | settings)._build(Context(spec, network))
    return algorithm.actor.policy(jax.jit(algorithm.init)(KEY).params)


def as_an_mlp_sees(space, x, reading=()):
    spec = make_env(toy(observation_space=space), {}, 0, reading).spec
    return MLP(()).apply({}, encode(spec, jnp.asarray(x)[None]))[0].tolist()


@pytest.mark.parametrize(
    ("space", "x", "seen", "seen_before"),
    [
        (spaces.Discrete(3, start=-1), -1, [1, 0, 0], [-1]),
        (spaces.MultiDiscrete([2, 3], start=[5, 0]), [6, 2], [0, 1, 0, 0, 1], [6, 2]),
        (spaces.MultiDiscrete([[2], [2]], np.uint8), [[1], [0]], [0, 1, 1, 0], [1 / 255, 0]),
        (spaces.MultiDiscrete([2], np.int8, start=[126]), [127], [0, 1], [127]),
        (spaces.MultiBinary([1, 2]), [[1, 0]], [1, 0], [1, 0]),
        (spaces.Box(0, 2, (1, 2), np.uint8), [[2, 1]], [2, 1], [2 / 255, 1 / 255]),
        (spaces.Box(0, 255, (1, 2), np.uint8), [[255, 51]], [1, 0.2], [1, 0.2]),
        (spaces.Box(0, 255, (2,), np.uint8), [255, 51], [255, 51], [255, 51]),
    ],
    ids=str,
)
def test_a_network_sees_what_a_space_means(space, x, seen, seen_before):
    assert as_an_mlp_sees(space, x) == pytest.approx(seen)
    assert as_an_mlp_sees(space, x, reading=["plain_spaces"]) == pytest.approx(seen_before)


class Largest(nn.Module):
    """Its value is the largest input that it was given."""

    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(x), jnp.abs(x).max(-1).astype(jnp.float32)


def test_whole_numbers_past_32_bits_do_not_wrap_around():
    policy = untrained(toy(observation_space=spaces.Box(0, 2**40, (1,), np.int64)), Largest())
    assert policy.value(np.array([2**35]), ()) == 2.0**35


@pytest.mark.parametrize(
    ("space", "x", "largest"),
    [
        (spaces.Box(0, 1e6, (3,)), np.float32([293.15, 4321.7, 101325.3]), 0),
        (spaces.MultiBinary(2), np.int8([1, 0]), 1),
    ],
    ids=["a constant", "bits"],
)
def test_the_normaliser_zeroes_a_constant_and_leaves_bits(space, x, largest):
    env = toy(observation_space=space, show=lambda self: x)
    policy = train(env, Largest(), 2, rollout_length=128, normalize_returns=False).policy
    assert policy.value(x, ()) == largest


@pytest.mark.slow
def test_categories_are_learned_wherever_they_start():
    env = toy(
        observation_space=spaces.Discrete(16, start=2),
        action_space=spaces.Discrete(16, start=-3),
        pay=lambda self, action: float(action == self.shown - 5),
    )
    assert reward_per_step(train(env, **LEARN).policy, env) > 0.9


@pytest.mark.parametrize(
    ("low", "high", "mean", "deviation"),
    [
        (-2, 2, 0, 1),
        (100, 200, 150, 50),
        (-1e3, 1e3, 0, 1e3),
        (0, 2e-3, 1e-3, 1e-3),
        (50, np.inf, 51, 1),
        (-3.4e38, 3.4e38, 0, 1),
    ],
)
def test_a_new_policy_spreads_over_the_bounds(low, high, mean, deviation):
    policy = untrained(toy(action_space=spaces.Box(low, high, (1,))))
    gaussian = jax.jit(policy._play)(np.zeros(2, np.float32), policy.initial_carry(), 0.0)[1][0]
    assert (gaussian.mean[0], np.exp(gaussian.log_std[0])) == pytest.approx((mean, deviation), 1e-5)


@pytest.mark.slow
def test_choices_and_far_numbers_are_learned_together():
    def pay(self, action):
        gear, (speed, doors) = action["gear"], action[7]
        return (gear == 3) + doors[1] - abs(speed[0] - 180) / 50

    parts = spaces.Tuple([spaces.Box(100, 200, (1,), np.float64), spaces.MultiBinary(2)])
    env = toy(action_space=spaces.Dict({"gear": spaces.Discrete(3, start=1), 7: parts}), pay=pay)
    assert reward_per_step(train(env, **LEARN).policy, env) > 1.85


@pytest.mark.slow
def test_gymnax_takes_dicts_of_actions_too():
    class Mixed(Constant):
        def pay(self, key, state, action, params):
            assert (action["count"].dtype, action["count"].shape) == (jnp.int8, (2,))
            return action["count"].min() >= 40

        def action_space(self, params):
            count = gymnax_spaces.Box(40, 60, (2,), jnp.int8)
            return gymnax_spaces.Dict({"count": count, "way": gymnax_spaces.Discrete(2)})

    metrics = train(Mixed(), env_options={"terminate_at": 5}, recurrent="gru").metrics
    assert metrics["episode_return"][0] == 5


def test_the_mean_of_a_network_with_its_own_heads_follows_far_bounds():
    class Half(nn.Module):
        @nn.compact
        def __call__(self, x):
            return 0.5 + 0 * nn.Dense(2)(x), x[:, 0]

    env = toy(action_space=spaces.Box(100, 200, (2,)))
    policy = untrained(env, Half())
    assert policy.act(np.zeros(2), (), KEY, greedy=True)[0].tolist() == [175, 175]
    assert_close(np.exp(policy.look(np.zeros((1, 1, 2))).distribution.log_std), 50)
    stored = policy.replace(spec=dataclasses.replace(policy.spec, reading=("unscaled_heads",)))
    assert stored.act(np.zeros(2), (), KEY, greedy=True)[0].tolist() == [100, 100]


def test_evaluation_keeps_to_the_bounds_of_the_environment_being_played():
    narrow = toy(action_space=spaces.Box(-0.1, 0.1, (1,), np.float16), pay=lambda _, x: abs(x))
    policy = untrained(toy(action_space=spaces.Box(-2, 2, (1,))))
    assert 0.7 < jaxrl.evaluate(policy, narrow, KEY, num_episodes=4).returns.mean() < 0.8

    class Narrow(Target):
        def pay(self, key, state, action, params):
            return abs(action).max()

        def action_space(self, params):
            return gymnax_spaces.Box(-0.25, 0.25, (1, 2))

    assert jaxrl.evaluate(untrained(Target()), Narrow(), KEY).returns.max() == 0.25


def test_an_entropy_bonus_with_nothing_to_learn_leaves_the_policy_finite():
    class Idle(Target):
        def pay(self, key, state, action, params):
            return 0.0

    # A critic that learned at this rate would give wild advantages.
    bold = {"learning_rate": 1.0, "anneal_learning_rate": False, "value_coef": 0.0}
    config = small(jaxrl.a2c, 200, entropy_coef=1.0, **bold)
    result = jaxrl.a2c.make_train(config, env=Idle())(KEY)
    assert_close(result.metrics["entropy"][-1], 2 * (10 + 0.5 * np.log(2 * np.pi * np.e)))
    slopes = [jax.grad(lambda x, sign=sign: sign * _limited(x))(11.0) for sign in (1, -1)]
    assert slopes == [1, 0]  # so that it can come back


@pytest.mark.parametrize(
    ("network", "image", "channels"),
    [
        ("nature_cnn", spaces.Box(0, 255, (3, 36, 36), np.uint8), 3),
        ("impala_cnn", spaces.Box(0, 255, (8, 8), np.uint8), 1),
        ("impala_cnn", spaces.Box(0, 255, (2, 8, 8, 3), np.uint8), 6),
        ("minatar_cnn", spaces.MultiDiscrete(np.full((4, 4), 5)), 5),
    ],
)
def test_an_image_in_a_dict_gets_a_cnn_and_the_rest_an_mlp(network, image, channels):
    space = spaces.Dict(camera=image, joints=spaces.Box(-1, 1, (3, 2)), gear=spaces.Discrete(4))
    spec = make_env(toy(observation_space=space), {}).spec
    algorithm = small(jaxrl.a2c, network=network, shared_network=True)._build(Context(spec))
    torso = jax.eval_shape(algorithm.init, KEY).params.weights["torsos_shared"]
    assert torso["cnn_0"].get("conv_0", torso["cnn_0"].get("conv"))["kernel"].shape[2] == channels
    assert torso["mlp"]["dense_0"]["weight"].shape == (8, 6 + 4)


def test_act_takes_any_kind_of_mapping_or_sequence():
    pair = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))])
    policy = untrained(toy(observation_space=spaces.Dict({10: pair, 2: spaces.Discrete(2)})))
    value = jax.jit(lambda x: policy.value(x, policy.initial_carry()))
    plain = {2: 1, 10: (2, np.ones(2))}
    assert value(collections.OrderedDict({10: [2, np.ones(2)], 2: 1})) == value(plain) != 0
    with pytest.raises(jaxrl.ConfigError, match=r"observation lacks \[10\]"):
        value({2: 1})


def test_an_export_of_unbounded_actions_is_strict_json(tmp_path):
    jaxrl.export(untrained(toy(action_space=spaces.Box(0, np.inf, (1,)))), tmp_path / "x.zip")
    about = json.loads(zipfile.ZipFile(tmp_path / "x.zip").read("policy.json"))
    assert (about["action"]["box"]["low"], about["action"]["box"]["high"]) == ([0], [None])
