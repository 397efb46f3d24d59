import dataclasses

import flax.linen as nn
import jax
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from tests.algorithms.off_policy.variants import tiny
from tests.envs.toys import toy
from tests.helpers import KEY, assert_close, assert_same, small

pytestmark = pytest.mark.slow


def test_a_new_run_has_the_critics_and_the_temperature_but_counts_afresh(tmp_path):
    config = tiny("sac", 4, tau=1e-9, learning_rate=0.05)
    old = jaxrl.fit(config, tmp_path / "a").state.learner
    still = dataclasses.replace(config, learning_rate=0.0, seed=1)
    new = jaxrl.fit(still, tmp_path / "b", init_from=tmp_path / "a").state.learner
    assert_close(*((*x.critics[:2], x.log_temperature, x.params.weights) for x in (new, old)))
    assert new.steps == old.steps == new.temperature_state[0].count == 3


def test_a_target_follows_the_policy_of_another_algorithm_which_plays_the_warm_up(tmp_path):
    weights = jaxrl.fit(
        small(jaxrl.pqn, 1, activation="relu"), tmp_path / "a"
    ).policy.params.weights
    config = tiny("dqn", 2, dueling=False, learning_rate=0.0, final_epsilon=0.0)
    config = dataclasses.replace(config, exploration_share=1.0, normalize_observations=True)
    _, state, _ = jaxrl.fit(config, tmp_path / "b", init_from=tmp_path / "a")
    assert_same(state.learner.target, weights)

    rows, first = state.stored.rows, jaxrl.load_policy(tmp_path / "a")
    seen, taken = rows.observation[:, :4], rows.action[:, :4]
    np.testing.assert_array_equal(taken, first.look(seen).distribution.mode())


@pytest.mark.optimized
def test_a_trained_sac_stays_good_at_a_lower_rate(tmp_path):
    config = jaxrl.load_config("sac/pendulum", total_steps=8000, batch_size=64)
    policy = jaxrl.fit(config, tmp_path / "a").policy
    assert jaxrl.evaluate(policy, config.env, jax.random.fold_in(KEY, 2)).returns.mean() > -250
    # At the preset's rate, a third of the seeds dip while the buffer holds only a few episodes.
    rows, config = [], dataclasses.replace(config, total_steps=2500, seed=1, learning_rate=3e-4)
    options = {"init_from": tmp_path / "a", "eval_every_steps": 500, "callback": rows.append}
    jaxrl.fit(config, tmp_path / "b", **options)
    scores = [row["eval/episode_return"] for row in rows if "eval/episode_return" in row]
    assert len(scores) == 5 and min(scores) > -250  # A random policy has -1,200.


def test_a_gaussian_that_was_not_stretched_is_not_taken_for_one_that_is(tmp_path):
    class Heads(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2)(x), x[:, 0]

    own = {"env": toy(action_space=spaces.Box(100, 200, (2,))), "network": Heads()}
    jaxrl.fit(small(jaxrl.a2c, 1, env_reading=["unscaled_heads"]), tmp_path / "a", **own)
    with pytest.raises(jaxrl.ConfigError, match=r"env_reading = \['unscaled_heads'\]; give"):
        jaxrl.fit(small(jaxrl.a2c, 1), tmp_path / "b", init_from=tmp_path / "a", **own)


def weights_of(result):
    return result.policy.params.weights


def test_make_train_starts_from_a_policy_or_any_checkpoint_and_stays_pure(tmp_path):
    config = small(jaxrl.a2c, policy_lag=1)
    jaxrl.fit(config, tmp_path, checkpoint_every_steps=64, keep_checkpoints=4)
    early, still = jaxrl.load_policy(tmp_path, checkpoint=128), {"learning_rate": 0.0}
    for source in ({"init_from": early}, {"init_from": tmp_path, "init_checkpoint": 128}):
        train = jaxrl.a2c.make_train(small(jaxrl.a2c, 1, policy_lag=1, **still), **source)
        both = jax.vmap(train)(jax.random.split(KEY))
        assert_same(jax.tree.map(lambda x: x[1], weights_of(both)), early.params.weights)
    jaxrl.fit(config, tmp_path / "b", init_from=early)
    with pytest.raises(jaxrl.ConfigError, match=r"holds a different run \(init_from"):
        jaxrl.fit(config, tmp_path / "b", init_from=jaxrl.load_policy(tmp_path))


def test_named_parts_move_to_other_spaces_and_frozen_ones_stay():
    sizes = {"hidden_sizes": (8, 8), "optimizer": "adam"}
    old = jaxrl.ppo.make_train(small(jaxrl.ppo, **sizes))(KEY).policy
    config = small(jaxrl.a2c, env="Acrobot-v1", freeze=["torso.dense_1", "normaliser"], **sizes)
    for parts, message in {
        (): "name the parts that",
        ("torso",): r"dense_0.weight of shape \(8, 6",
    }.items():
        with pytest.raises(jaxrl.ConfigError, match=message):
            jaxrl.a2c.make_train(config, init_from=old, init_parts=parts)
    train = jaxrl.a2c.make_train(config, init_from=old, init_parts=["torso.dense_1"])
    new = train(KEY).policy.params
    assert_same(*(x.weights["torsos_actor"]["dense_1"] for x in (new, old.params)))
    assert new.weights["torsos_actor"]["dense_0"]["bias"].any()
    assert new.observation_statistics.num_samples == 0


def test_frozen_critics_feel_no_weight_decay():
    train = jaxrl.sac.make_train(tiny("sac", freeze=["critic"], weight_decay=0.1))
    early, late = (train(KEY, until_step=n).state.learner for n in (16, 128))
    assert_same(early.critics.weights, late.critics.weights)
    assert (
        early.params.weights["head"]["actions"]["bias"]
        != late.params.weights["head"]["actions"]["bias"]
    ).all()


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"freeze": ["body"]}, {}, "freeze has 'body', but .* policy_head, torso, critic_torso"),
        ({}, {"init_parts": ["torso"]}, "give that too"),
        ({}, {"init_checkpoint": "best"}, "give that run as init_from"),
    ],
)
def test_an_unknown_part_gets_the_list(config, options, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.ppo.make_train(config, **options)
