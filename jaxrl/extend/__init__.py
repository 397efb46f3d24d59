"""The kit that every algorithm is written with, jaxrl's own too.

`jaxrl.feeds`, `jaxrl.networks` and `jaxrl.ops` are the rest of it.
"""

from jaxrl.core.config.off_policy import (
    AtomsConfig,
    CriticConfig,
    EpsilonConfig,
    OfflineConfig,
    ReplayConfig,
)
from jaxrl.core.config.parts import (
    ActorCriticConfig,
    EpisodeConfig,
    MinibatchConfig,
    NetworkConfig,
    OptimizerConfig,
    RewardConfig,
    TorsoConfig,
)
from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.settings import Role, setting
from jaxrl.core.errors import ConfigError
from jaxrl.core.readings import Reading
from jaxrl.core.records import Context, TimeStep, Total
from jaxrl.core.spaces import Box, Codes, Discrete, Spec, flattened
from jaxrl.envs.batched import Env
from jaxrl.envs.joint import MultiEnv
from jaxrl.extend.loss_only import Config, Rollout
from jaxrl.extend.making import MakeTrain
from jaxrl.extend.registering import (
    make_train,
    register_algorithm,
    register_network,
    register_suite,
)
from jaxrl.networks.building import init_weights
from jaxrl.networks.policy import Params, Policy
from jaxrl.ops.kernels.gathers import take_rows
from jaxrl.ops.kernels.sparse import update_if, when
from jaxrl.ops.kernels.threefry import sibling_key
from jaxrl.training.learning.actors import Actor, NetworkActor, actor, actor_critic
from jaxrl.training.learning.algorithm import Algorithm, State
from jaxrl.training.learning.critics import Critics, CriticState
from jaxrl.training.learning.descent import Descent, descent
from jaxrl.training.learning.exploring import BoundedActor, q_actor
from jaxrl.training.learning.imitating import Imitator
from jaxrl.training.learning.minibatches import Minibatches, minibatches
from jaxrl.training.learning.unrolling import unroll

__all__ = [
    # Settings
    "RunConfig", "TorsoConfig", "NetworkConfig", "OptimizerConfig", "RewardConfig",
    "ActorCriticConfig", "MinibatchConfig", "EpisodeConfig", "ReplayConfig", "EpsilonConfig",
    "AtomsConfig", "CriticConfig", "OfflineConfig", "setting", "Role", "ConfigError",
    # Algorithms
    "Algorithm", "Context", "State", "Total", "register_algorithm", "make_train", "MakeTrain",
    # Acting
    "actor", "actor_critic", "q_actor", "Actor", "NetworkActor", "BoundedActor",
    "Imitator", "Params", "Policy", "init_weights",
    # Learning
    "descent", "Descent", "minibatches", "Minibatches", "unroll", "Critics", "CriticState",
    # Networks and environments
    "register_network", "register_suite", "Env", "TimeStep", "Spec", "Box", "Codes", "Discrete",
    "MultiEnv", "Reading",
    # Forms that are fast on every device
    "flattened", "sibling_key", "take_rows", "update_if", "when",
    # An actor-critic as one loss
    "Config", "Rollout",
]  # fmt: skip
