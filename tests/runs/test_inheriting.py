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
def test_a_trained_sac_stays_good(tmp_path):
    config = jaxrl.load_config("sac/pendulum", total_steps=8000, batch_size=64)
    policy = jaxrl.fit(config, tmp_path / "a").policy
    assert jaxrl.evaluate(policy, config.env, jax.random.fold_in(KEY, 2)).returns.mean() > -250
    rows, config = [], dataclasses.replace(config, total_steps=2500, seed=1)
    options = {"init_from": tmp_path / "a", "eval_every_steps": 500, "callback": rows.append}
    jaxrl.fit(config, tmp_path / "b", **options)
    scores = [row["eval/episode_return"] for row in rows if "eval/episode_return" in row]
    assert len(scores) == 5 and min(scores) > -400


def test_a_gaussian_that_was_not_stretched_is_not_taken_for_one_that_is(tmp_path):
    class Heads(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2)(x), x[:, 0]

    own = {"env": toy(action_space=spaces.Box(100, 200, (2,))), "network": Heads()}
    jaxrl.fit(small(jaxrl.a2c, 1, env_reading=["unscaled_heads"]), tmp_path / "a", **own)
    with pytest.raises(jaxrl.ConfigError, match=r"env_reading = \['unscaled_heads'\]; give"):
        jaxrl.fit(small(jaxrl.a2c, 1), tmp_path / "b", init_from=tmp_path / "a", **own)
