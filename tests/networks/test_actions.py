"""Action masks and multi-discrete actions."""

import math

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces

import jaxrl
from jaxrl import ops
from jaxrl.core.spaces import MultiDiscrete
from jaxrl.networks.heads import distribution_of, with_mask
from tests.helpers import KEY, Constant, assert_close, assert_same, small


class Locks(Constant):
    """Two choices, each paying its number. The cue masks the best of one, and taking it is NaN."""

    def look(self, state, params):
        mask = jnp.array([1, state.cue, 1, 1, 1 - state.cue])
        return {"action_mask": mask * (state.time < 3)}

    def pay(self, key, state, action, params):
        first, second = action
        return jnp.where(jnp.where(state.cue, second == 2, first == 1), jnp.nan, first + second)

    def ends(self, state, params):
        return (state.time >= 3) & (state.cue == 0)

    @property
    def default_params(self):
        return super().default_params.replace(max_steps_in_episode=2 + 1)

    def action_space(self, params):
        return spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])


class Doors(gymnasium.Env):
    """Pays the sum of its action, and refuses one that is outside its space or masked."""

    def __init__(self, space, size):
        self.action_space, self.size = space, size
        mask = gymnasium.spaces.MultiBinary(size)
        self.observation_space = gymnasium.spaces.Dict(action_mask=mask)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"action_mask": np.int8(np.arange(self.size) > 0)}, {}

    def step(self, action):
        assert action in self.action_space and np.ravel(action)[0] > 0
        return self.reset()[0], float(np.sum(action)), False, True, {}


def test_on_paper():
    space = MultiDiscrete.of([2, 3])
    choices = distribution_of(None, jnp.log(jnp.array([1.0, 3, 1, 1, 2])), space)
    assert choices.log_prob(jnp.array([1, 2])) == pytest.approx(math.log(3 / 4 * 2 / 4))
    assert choices.mode().tolist() == [1, 2]
    assert choices.entropy() == pytest.approx(3.5 * math.log(2) - 0.75 * math.log(3))

    masked = with_mask(choices, jnp.array([0, 0, 1, 1, 0]), space)
    assert_close(jax.nn.softmax(masked.logits), np.array([[0.25, 0.75, 0], [0.5, 0.5, 0]]))
    assert masked.kl_divergence(choices) == pytest.approx(math.log(2))
    many = ops.MultiCategorical(jnp.broadcast_to(masked.logits, (4000, 2, 3))).sample(KEY)
    assert_close(many.mean(0), np.array([0.75, 0.5]), 0.03)
    assert many.max() == 1


@pytest.mark.slow
def test_the_best_allowed_actions_are_learned_and_no_other_is_taken(algorithm, tmp_path):
    config = small(algorithm, 300, learning_rate=0.02, normalize_observations=True, gamma=0.5)
    result = jaxrl.fit(config, tmp_path, env=Locks())
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((result.policy, result.metrics)))
    assert result.metrics["episode_return"][-1] > 5.7  # Each of three steps can earn 2.

    policy = jaxrl.load_policy(tmp_path)
    assert policy.spec == result.policy.spec
    observation = {"action_mask": jnp.array([1, 0, 1, 0, 0])}
    action, _ = policy.act(observation, policy.initial_carry(), KEY, greedy=True)
    assert_same(action, np.array([0, 0]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "size"),
    [
        (gymnasium.spaces.Discrete(3), 3),
        (gymnasium.spaces.MultiDiscrete([[2, 3], [4, 1]]), 10),
        (gymnasium.spaces.MultiBinary(2), 4),
    ],
    ids=["Discrete", "MultiDiscrete", "MultiBinary"],
)
def test_gymnasium_gets_allowed_actions_of_its_own_space(space, size):
    result = jaxrl.impala.make_train(small(jaxrl.impala), env=lambda: Doors(space, size))(KEY)
    assert np.isfinite(result.metrics["loss"]).all()
    assert (result.metrics["episode_return"] > 1).all()


def test_a_mask_that_cannot_apply_is_refused():
    env = {"env": lambda: Doors(gymnasium.spaces.Discrete(3), 2)}
    with pytest.raises(jaxrl.ConfigError, match=r"mask nothing.*one flat entry for each option"):
        jaxrl.a2c.make_train({}, **env)
    jaxrl.a2c.make_train({"env_options": {"raw_action_mask": True}}, **env)
