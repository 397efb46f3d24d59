import jax
import jax.numpy as jnp
import pytest
from gymnax.environments import spaces

import jaxrl
from tests.helpers import KEY, Memory

pytestmark = pytest.mark.slow


class Steering(Memory):
    """It pays from 0 to 1, for an action toward the cue."""

    def pay(self, key, state, action, params):
        return (state.time == 4) * (1 + action[0] * (2 * state.cue - 1)) / 2

    def action_space(self, params):
        return spaces.Box(-1.0, 1.0, (1,))


@pytest.mark.parametrize(
    ("name", "core", "changes"),
    [
        ("dqn", "lstm", {"prioritized": True}),
        ("sac", "gru", {}),
        ("td3", "gru", {}),
    ],
)
def test_a_memory_solves_what_the_feed_forward_form_fails(name, core, changes):
    def score(**memory):
        config = jaxrl.load_config(name, **sizes | changes | memory)
        policy = jaxrl.extend.make_train(config, env=env)(KEY).policy
        key = jax.random.fold_in(KEY, 1)
        return jnp.mean(jaxrl.evaluate(policy, env, key, greedy=True).returns)

    env = Memory() if name == "dqn" else Steering()
    sizes = {"total_steps": 4000, "num_envs": 4, "hidden_sizes": [16], "batch_size": 16}
    sizes |= {"learning_rate": 3e-3} | ({} if name == "dqn" else {"critic_sizes": [32]})
    assert score(recurrent=core, recurrent_size=16, sequence_length=5, burn_in=3) > 0.9
    assert score() < 0.65


def test_the_settings_of_sequences_need_a_memory():
    with pytest.raises(jaxrl.ConfigError, match="burn_in has no effect, since the network has no"):
        jaxrl.dqn.make_train({"burn_in": 3})
