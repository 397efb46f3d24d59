"""Small configs of each off-policy algorithm, and environments whose Q-values are known."""

import jax.numpy as jnp
from gymnax.environments import spaces

import jaxrl
from tests.helpers import Constant, small

RAINBOW = {"double": True, "dueling": True, "noisy": True, "prioritized": True, "n_step": 2}
FAST = {"normalize_observations": True, "weight_decay": 0.001, "num_batches": 2, "tau": 0.1}
ATOMS = {"num_atoms": 29, "value_range": (-1.0, 6.0)}

VARIANTS = {
    "pqn": ("pqn", {}),
    "dqn": ("dqn", {}),
    "rainbow": ("dqn", RAINBOW | ATOMS),
    "sac": ("sac", {}),
    "fast-sac": ("sac", FAST | ATOMS | {"pessimistic": False, "policy_delay": 4}),
    "td3": ("td3", {}),
    "fast-td3": ("td3", FAST | ATOMS | {"target_actor": False, "judge_by_both": True}),
}


def is_continuous(variant):
    return VARIANTS[variant][0] in ("sac", "td3")


def tiny(variant, updates=8, **changes):
    name, own = VARIANTS[variant]
    if name != "pqn":
        own = {"rollout_length": 4, "warm_up_steps": 32, "batch_size": 32, "buffer_size": 96} | own
    own = own | ({"critic_sizes": (8,)} if is_continuous(variant) else {})
    return small(getattr(jaxrl, name), updates, **own | changes)


def make_train(config, **own):
    return getattr(jaxrl, config.algorithm).make_train(config, **own)


class Choice(Constant):
    """Action 1 pays 1, and action 0 nothing. It shows the time if it is to terminate."""

    def look(self, state, params):
        return (jnp.arange(4) == state.time * (params.terminate_at < 1000)).astype(jnp.float32)

    def pay(self, key, state, action, params):
        return action

    def observation_space(self, params):
        return spaces.Box(0, 1, (4,))


class Dial(Choice):
    """An action from 2 to 10 pays 1 at 8, and less on either side."""

    def pay(self, key, state, action, params):
        return 1 - jnp.square((action[0] - 8) / 4)

    def action_space(self, params):
        return spaces.Box(2.0, 10.0, (1,))
