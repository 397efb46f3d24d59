"""Starts that are drawn before a rollout."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from tests.helpers import KEY, Constant, State, assert_close, assert_same, collect, runner_of, small


class Lottery(Constant):
    """Shows a number that it draws at each start. An episode takes one step and a reset."""

    def reset_env(self, key, params):
        state = State(time=0, cue=jax.random.randint(key, (), 0, 2**24))
        return self.look(state, params), state

    def look(self, state, params):
        return jnp.float32(state.cue)[None]

    def ends(self, state, params):
        return True


@pytest.mark.slow
@pytest.mark.parametrize(("count", "distinct"), [(0, 7), (3, 3), (16, 7)])
def test_each_environment_takes_its_own_new_starts_in_turn(count, distinct, both_forms):
    runner = runner_of(small(jaxrl.a2c, resets_per_rollout=count), Lottery())
    starts = np.array([collect(runner, n)[1].observation[2::2, :, 0] for n in (0, 1)])
    assert len(np.unique(starts)) == 2 * 4 * distinct  # rollouts x environments x starts
    assert_same(starts[:, distinct:], starts[:, : 7 - distinct])


@pytest.mark.slow
def test_drawn_starts_do_not_depend_on_devices_or_mapped_runs():
    algorithm, options = jaxrl.a2c, {"max_steps_in_episode": 5}

    def last_seen(**changes):
        config = small(algorithm, 2, learning_rate=0, env_options=options, **changes)
        return lambda key: algorithm.make_train(config)(key).state.actors.timestep.observation

    alone = last_seen(resets_per_rollout=2)
    expected = alone(KEY)
    assert_close(last_seen(resets_per_rollout=2, num_devices=2)(KEY), expected)
    assert_close(jax.vmap(alone)(jax.random.split(KEY).at[0].set(KEY))[0], expected)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"algorithm": "ppo", "resets_per_rollout": 129}, "at most rollout_length = 128"),
        ({"algorithm": "ppo", "env": "gymnasium:CartPole-v1"}, "is for compiled environments"),
        ({"algorithm": "reinforce"}, "reinforce plays whole episodes"),
    ],
)
def test_it_is_refused_where_it_cannot_act(fields, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        getattr(jaxrl, fields["algorithm"]).make_train({"resets_per_rollout": 1} | fields)
