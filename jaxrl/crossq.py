"""CrossQ: SAC with batch renormalisation in place of target networks (Bhatt et al., 2024)."""

import dataclasses
from typing import Any

import flax.linen as nn
from jaxtyping import Array

from jaxrl import extend, networks, sac
from jaxrl.extend import setting

__all__ = ["Config", "build", "make_train"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(sac.Config):
    """Settings of CrossQ. `docs/settings.md` describes each."""

    algorithm = "crossq"

    adam_beta1: float = 0.5
    policy_delay: int = 3
    activation: str = setting(
        "relu", "The nonlinearity of actor and critics.", choices=("relu", "tanh", "elu", "swish")
    )
    tau: float = setting(1.0, "It changes nothing, with no targets.", applies={"algorithm": []})


class Critic(nn.Module):
    torso: nn.Module
    size: int

    @nn.compact
    def __call__(self, observations: Any, actions: Array) -> Array:
        return nn.Dense(self.size, name="value")(self.torso((observations, actions)))


def build(config: Config, context: extend.Context) -> extend.Algorithm:
    """CrossQ's critics see a step's observation and its next one as one batch."""
    if config.network != "mlp" or config.recurrent != "none":
        raise extend.ConfigError(
            "crossq has batch renormalisation only for network = 'mlp' with no memory; pass your "
            "own network and critic that have BatchNorm, or use sac"
        )
    sizes, activation = (config.hidden_sizes, config.critic_sizes), getattr(nn, config.activation)
    torso, judge = (networks.RenormedMLP(x, activation) for x in sizes)
    critic = Critic(judge, config.num_atoms)
    context = context._replace(network=context.network or torso, critic=context.critic or critic)
    return sac.build(config, context, has_targets=False)


make_train = extend.register_algorithm(Config, build)
