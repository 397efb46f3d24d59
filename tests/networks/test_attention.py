import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.core.records import Context
from jaxrl.core.spaces import Box, Discrete, MultiDiscrete, Spec
from jaxrl.networks.attention import spatial_basis
from jaxrl.networks.heads import as_features
from tests.helpers import KEY, RAW, assert_close, collect, runner_of, small

TINY = {"network": "attention", "attention_width": 8, "attention_heads": 2}
CATCH = TINY | {"env": "Catch-bsuite", "attention_strides": (1,)}


def agent_of(shape, **changes):
    config = jaxrl.a2c.Config(**{"network": "attention"} | changes)
    return config._build(Context(Spec(Box(shape, "uint8"), Discrete(18))))


@pytest.fixture(scope="module")
def policy():
    agent = agent_of((3, 21, 34), **TINY)
    return agent.actor.policy(jax.jit(agent.init)(KEY).params)


def test_the_published_size():
    agent = agent_of((210, 160, 3))
    weights = jax.tree.map(jnp.shape, jax.eval_shape(agent.init, KEY).params.weights)
    assert jax.eval_shape(agent.actor.network.initial_carry).maps.shape == (4, 27, 20)
    assert [weights[f"conv_{i}"]["kernel"] for i in (0, 1)] == [(8, 8, 3, 32), (4, 4, 32, 64)]
    assert weights["hidden_kernel"] == (3, 3, 128, 4 * 128)
    dense = [weights["core"][name]["weight"] for name in ("query_2", "answer_0", "answer_1")]
    assert dense == [(4 * 72, 4 * 72), (512, 4 * (120 + 64) + 4 * 72 + 18 + 1), (256, 512)]
    assert weights["core"]["lstm"]["hi"]["kernel"] == (256, 256)
    entry = spatial_basis(27, 20).reshape(27, 20, 8, 8)[4, 6, 1, 2]
    assert entry == pytest.approx(np.cos(np.pi * 2 * 5 / 27) * np.cos(np.pi * 3 * 7 / 20))


def test_on_a_grid_the_first_weights_show_where_an_object_is_and_not_where_it_was():
    agent = agent_of((9, 9, 3), **TINY, attention_strides=(1,))
    policy = agent.actor.policy(jax.jit(agent.init)(KEY).params)
    act, carry = jax.jit(policy.act), policy.initial_carry()
    for place in (1, 7):
        frame = np.zeros((9, 9, 3), np.uint8)
        frame[place, place] = 255
        _, carry = act(frame, carry, KEY)
    shown = np.linalg.norm(carry[0].vision[1], axis=-1)
    assert np.linalg.norm(shown[:4, :4]) < shown[7, 7] / 4


@pytest.mark.slow
def test_maps_sum_to_one_and_follow_the_policys_state_and_feedback(policy):
    frame = np.random.default_rng(0).integers(256, size=(3, 21, 34), dtype=np.uint8)
    act = jax.jit(lambda carry, reward=0.0: policy.act(frame, carry, KEY, reward=reward))
    action, (memory, kept) = act(policy.initial_carry())
    assert kept.tolist() == (np.arange(18) == action).tolist()

    maps = policy.attention(after := act((memory, kept))[1])
    assert maps.shape == (2, 3, 5)
    assert_close(maps.sum((1, 2)), np.ones(2))
    # With the same frame and the same ConvLSTM, only the queries can move a map.
    other = memory._replace(core=(memory.core[0], -memory.core[1]))
    assert abs(policy.attention(act((other, kept))[1]) - maps).max() > 1e-5
    for changed in (act((memory, kept), 1.0), act((memory, jnp.roll(kept, 1)))):
        assert abs(changed[1][0].core[1] - after[0].core[1]).max() > 1e-3


@pytest.mark.slow
def test_an_export_takes_the_reward(policy, tmp_path):
    jaxrl.export(policy, tmp_path / "policy.zip")
    archive, frame = zipfile.ZipFile(tmp_path / "policy.zip"), np.ones((3, 21, 34), np.uint8)
    start, act = (jax.export.deserialize(archive.read(x)).call for x in ("initial_carry", "act"))
    expected = jax.jit(policy.act)(frame, policy.initial_carry(), KEY, reward=2.0)
    found = act(frame, start(), jax.random.key_data(KEY), np.float32(2))
    assert_close(jax.tree.leaves(found), jax.tree.leaves(expected))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "impala"])
def test_learners_replay_the_feedback_that_their_actors_had(name):
    # MinAtar pays within an episode, where a wrong reward would show.
    changes = CATCH | {"env": "SpaceInvaders-MinAtar", "attention_strides": (2,)}
    config = small(getattr(jaxrl, name), rollout_length=40, learning_rate=0, **changes | RAW)
    state, trajectory = collect(runner := runner_of(config))
    fed, kept = (
        np.asarray(trajectory.extras.feedback[1:]),
        ~np.asarray(trajectory.first[1:, :, None]),
    )
    before = np.concatenate([np.eye(4)[trajectory.action], trajectory.reward[..., None]], -1)[:-1]
    assert_close(fed, before * kept)
    assert fed[..., -1].any()
    assert not kept.all()

    metrics = jax.jit(runner.algorithm.learn)(state, trajectory, KEY)[1]
    values = trajectory.extras.value[trajectory.valid]
    assert_close((metrics["kl"], metrics["value"]), (0, values.mean()), 1e-6)


def test_each_choice_of_an_action_is_one_hot():
    assert as_features(jnp.array([1, 0]), MultiDiscrete.of([3, 2])).tolist() == [0, 1, 0, 1, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": "CartPole-v1"}, "needs frames.* use network = 'mlp'"),
        ({"attention_strides": (4, 2)}, "at least 16x16, but they are 10x5; .* smaller strides"),
        ({"recurrent": "gru"}, "has its own LSTMs"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.a2c.make_train(CATCH | changes)
