"""Groups of settings. A config inherits those that its algorithm reads, and no others."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from jaxrl.core.config.run import MAX_INT32, RunConfig
from jaxrl.core.config.settings import Role, setting
from jaxrl.core.errors import ConfigError
from jaxrl.core.registry import NETWORKS

ACTIVATIONS = ("tanh", "relu", "elu", "gelu", "swish", "normed_relu", "normed_swish")

_MOST_UNITS = 2**24  # in one layer; its memory is checked later
_WITH_LAYERS = ["mlp", "minatar_cnn", "maze_cnn", "maze_mlp"]  # whose widths are settings
_SHAPE = Role.SHAPES_POLICY | Role.OF_NETWORK
_OF_ATTENTION = {"applies": {"network": ["attention"]}, "roles": _SHAPE}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TorsoConfig(RunConfig):
    """The settings that `actor` builds a network from, if it needs no memory."""

    network: str = setting(
        "mlp", "The torso, or the whole attention agent.", choices=NETWORKS, roles=_SHAPE
    )
    network_options: Mapping[str, Any] = setting(
        {},
        "Arguments for a network that you have registered.",
        applies={"network": NETWORKS.added},
        roles=_SHAPE,
    )
    hidden_sizes: tuple[int, ...] = setting(
        (64, 64),
        "Widths of the torso's dense layers.",
        at_least=1,
        at_most=_MOST_UNITS,
        applies={"network": _WITH_LAYERS},
        roles=_SHAPE,
    )
    activation: str = setting(
        "tanh",
        "The torso's nonlinearity. A normed one has LayerNorm before it, in `nature_cnn` too.",
        choices=ACTIVATIONS,
        applies={"network": ["mlp", "minatar_cnn"]},
        roles=_SHAPE,
    )
    compute_dtype: str = setting(
        "float32",
        "The torso's arithmetic. Weights, heads and losses stay float32.",
        choices=("float32", "bfloat16"),
        roles=Role.OF_NETWORK,
    )
    microbatch_size: int = setting(
        0,
        "Most rows in the network at once, which changes only rounding; 0 chooses.",
        at_least=0,
        roles=Role.MAY_CHANGE,
    )
    normalize_observations: bool = setting(
        True,
        "Standardise observations by running statistics, and clip them to ±10.",
        roles=Role.SHAPES_POLICY,
    )
    normalize_pixels: bool = setting(
        False,
        "Standardise pixels and booleans too, which is slower.",
        applies={"normalize_observations": [True]},
        roles=Role.SHAPES_POLICY,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class NetworkConfig(TorsoConfig):
    """Those of a torso, and of a recurrent core or the attention agent."""

    recurrent: str = setting(
        "none",
        "The core after the torso.",
        choices=("none", "lstm", "gru"),
        roles=Role.SHAPES_POLICY,
    )
    recurrent_size: int = setting(
        64,
        "Width of the recurrent core.",
        at_least=1,
        at_most=_MOST_UNITS,
        applies={"recurrent": ["lstm", "gru"]},
        roles=Role.SHAPES_POLICY,
    )
    attention_width: int = setting(
        128, "Channels of the attention agent.", at_least=8, at_most=2**16, **_OF_ATTENTION
    )
    attention_heads: int = setting(
        4, "Queries of the attention agent.", at_least=1, at_most=2**12, **_OF_ATTENTION
    )
    attention_strides: tuple[int, ...] = setting(
        (4, 2), "Strides of the attention agent's convolutions.", at_least=1, **_OF_ATTENTION
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig(RunConfig):
    """The settings that `descent` builds an optimiser from."""

    optimizer: str = setting(
        "adam", "The optimiser.", choices=("adam", "rmsprop", "radam"), roles=Role.OF_OPTIMIZER
    )
    optimizer_eps: float = setting(
        1e-5, "The epsilon in the optimiser's denominator.", above=0, roles=Role.OF_OPTIMIZER
    )
    adam_beta1: float = setting(
        0.9,
        "The decay of Adam's mean gradient.",
        at_least=0,
        at_most=0.9999,
        applies={"optimizer": ["adam", "radam"]},
        roles=Role.OF_OPTIMIZER,
    )
    rmsprop_form: str = setting(
        "pytorch",
        "RMSProp's epsilon is outside the square root, or inside with squares that start at 1.",
        choices=("pytorch", "tensorflow"),
        applies={"optimizer": ["rmsprop"]},
        roles=Role.OF_OPTIMIZER,
    )
    learning_rate: float = setting(1e-3, "Step size.", at_least=0, roles=Role.OF_OPTIMIZER)
    anneal_learning_rate: bool = setting(
        True, "Lower the step size linearly to 0 over the run.", roles=Role.OF_OPTIMIZER
    )
    max_grad_norm: float = setting(
        0.5, "Limit on the gradient's global norm.", above=0, inf_is_off=True
    )
    freeze: tuple[str, ...] = setting(
        (), "Parts of the policy that stay as they start, such as `torso` or `normalizer`."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewardConfig(RunConfig):
    """The settings by which `NetworkActor.rewards` scales and discounts."""

    gamma: float = setting(0.99, "Discount.", at_least=0, at_most=1)
    normalize_returns: bool = setting(
        False, "Learn from rewards in units of the discounted return's deviation."
    )
    clip_rewards: bool = setting(
        False,
        "Clip those rewards to ±10 units. Without, the unit grows to hold them.",
        applies={"normalize_returns": [True]},
    )
    return_gamma: float = setting(
        0.0,
        "The discount that `normalize_returns` uses; 0 is `gamma`.",
        at_least=0,
        at_most=1,
        applies={"normalize_returns": [True]},
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorCriticConfig(RewardConfig, OptimizerConfig, NetworkConfig):
    """The settings of the network, the optimiser and the rewards, and those of `actor_critic`."""

    shared_network: bool = setting(
        False, "One torso and core for both actor and critic.", roles=Role.SHAPES_POLICY
    )
    critic_sizes: tuple[int, ...] = setting(
        (),
        "Widths of the critic's dense layers, if they are not `hidden_sizes`.",
        at_least=1,
        at_most=_MOST_UNITS,
        applies={"network": _WITH_LAYERS, "shared_network": [False]},
        roles=Role.OF_NETWORK,
    )
    squash_actions: bool = setting(
        False,
        "Squash the Gaussian between the bounds with tanh, where it is clipped.",
        roles=Role.SHAPES_POLICY,
    )
    state_dependent_std: bool = setting(
        False,
        "Compute the squashed Gaussian's deviation from the observation, as its mean is.",
        applies={"squash_actions": [True]},
        roles=Role.SHAPES_POLICY,
    )
    entropy_coef: float = setting(0.01, "Weight of the entropy bonus.", at_least=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MinibatchConfig(RunConfig):
    """The settings by which `minibatches` cuts a rollout."""

    num_epochs: int = setting(4, "Passes over each rollout.", at_least=1)
    num_minibatches: int = setting(4, "Gradient steps per pass.", at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_minibatches(recurrent=getattr(self, "recurrent", "none") != "none")

    @property
    def num_gradient_steps(self) -> int:
        return self.num_updates * self.num_epochs * self.num_minibatches

    @property
    def minibatch_size(self) -> int:
        return self.steps_per_update // self.num_minibatches

    def _check_minibatches(self, *, recurrent: bool) -> None:
        count = (self.num_envs if recurrent else self.steps_per_update) // self.num_devices
        if count % self.num_minibatches:
            unit = "environments (a recurrent network replays whole rollouts)"
            unit = unit if recurrent else "rows (num_envs x rollout_length)"
            where = " on each device" if self.num_devices > 1 else ""
            small = [n for n in range(1, math.isqrt(count) + 1) if count % n == 0]
            divisors = small + [count // n for n in small]
            nearest = min(divisors, key=lambda n: abs(n - self.num_minibatches))
            raise ConfigError(
                f"num_minibatches = {self.num_minibatches} does not divide the {count} "
                f"{unit}{where}; try num_minibatches = {nearest}"
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpisodeConfig(RunConfig):
    """The settings of a run that learns from `feeds.Episodes`. List it first among the bases."""

    total_steps: int = setting(500_000, "End after the update that reaches this.", at_least=1)
    rollout_length: int = setting(
        10_000, "The most steps of an episode.", at_least=1, at_most=MAX_INT32
    )
    total_episodes: int = setting(
        0,
        "End after this many episodes, if before `total_steps`; 0 is no limit.",
        at_least=0,
        roles=Role.TASK | Role.MAY_CHANGE,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, other in (("policy_lag", "IMPALA"), ("resets_per_rollout", "PPO")):
            if getattr(self, name):
                raise ConfigError(
                    f"{name} is set, but {self.algorithm} plays whole episodes with the newest "
                    f"policy; leave it out, or use {other}"
                )
        if self.last_step >= 2**32:
            raise ConfigError(
                f"total_steps = {self.total_steps} and a last update of up to "
                f"{self.steps_per_update} steps are more than {self.algorithm} can count "
                f"({2**32 - 1}); lower total_steps or rollout_length"
            )

    @property
    def num_updates(self) -> int:
        episodes = min(self.total_episodes or self.total_steps, self.total_steps)
        return min(-(-episodes // self.num_envs), MAX_INT32)

    @property
    def last_step(self) -> int:
        return min(self.total_steps + self.steps_per_update, super().last_step)
