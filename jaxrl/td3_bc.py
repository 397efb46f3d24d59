"""TD3 from a dataset, whose actor also stays near the data's actions (Fujimoto and Gu, 2021)."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrl import extend, feeds, ops, td3
from jaxrl.extend import setting

__all__ = ["Config", "build", "make_train"]

_UNUSED = {"at_least": 0, "applies": {"is_offline": [False]}}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(extend.OfflineConfig, td3.Config):
    """Settings of TD3+BC. `docs/settings.md` describes each."""

    algorithm = "td3_bc"

    learning_rate: float = 3e-4
    exploration_noise: float = setting(0.0, "It changes nothing, as nothing is played.", **_UNUSED)
    noise_spread: float = setting(0.0, "It changes nothing, as nothing is played.", **_UNUSED)
    value_weight: float = setting(2.5, "Weight of Q, over its size, beside cloning.", at_least=0)


def build(config: Config, context: extend.Context) -> extend.Algorithm:
    """TD3+BC is TD3 with this loss for its actor, whose actions are within ±1:

    -value_weight * Q(action) / mean |Q| + mean (action - the dataset's action)²
    """

    def loss(
        actor: Any, policy: extend.Policy, batch: feeds.Transitions, judge: Callable[..., Array]
    ) -> dict[str, Array]:
        action = td3.unit_action(policy, batch.observation)
        values = judge(policy.encode(batch.observation), action)
        size = ops.masked_mean(
            lax.stop_gradient(abs(values)), batch.valid, axis_name=context.axis_name
        )
        cloning = jnp.square(action - actor.to_unit(batch.action)).mean(-1)
        return {"loss": cloning - config.value_weight * values / (size + 1e-8)}

    return td3.build(config, context, loss)


make_train = extend.register_algorithm(Config, build)
